"""Driving the repeats of a test or a call, each in a sandbox that starts from the right files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pytest_ddp._common import cautions
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._config.keys import RECORDING
from pytest_ddp._config.settings import Settings
from pytest_ddp._explore import leftovers, tally
from pytest_ddp._explore.search import Failure, ForcedRun, Plan, Search, SearchOutcome, plan_orders
from pytest_ddp._protocol.watch import FileOrder, Order
from pytest_ddp._pytest import sandboxes
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._pytest.output import Progress
from pytest_ddp._run.steering import Steering


class Repeats:
    """Tries orders after the `first` runs, which have kept the files' `originals` in that folder.

    `run_once` makes one run with the settings that it is given, and returns its failure if any.
    """

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        first: Sequence[Steering],
        originals: Path,
        run_once: Callable[[ForcedRun, Settings], Failure | None],
    ) -> None:
        self._driver, self._item, self._settings = driver, driver.item, settings
        self._first, self._originals, self._run_once = first, originals, run_once
        self._usual_seconds = max(run.longest_request for run in first)
        self._progress = Progress(self._item)
        self._search = Search(settings.accept, settings.budget)
        self.culprits = self._search.culprits
        #: What the sandboxes have refused.
        self.refused: list[str] = []

    def explore(self, plan: Plan, *, is_replay: bool = False) -> SearchOutcome:
        """Try the plan, and count its orders. A replay plans no others, and is not counted."""
        __tracebackhide__ = True
        item, limit, shortfall = self._item, self._settings.explore_limit, ""
        first_recording = item.stash.get(RECORDING, None)
        leftovers.remember(item, self._first)
        outcome = self._search.try_orders(partial(self._attempt, self._originals, ()), plan, limit)
        if outcome.unrepeatable is None:
            if not (self._search.is_over or (is_replay and self.culprits)):
                self._try_without_leftovers(outcome, plan if is_replay else None)
        elif self.refused and self._originals.exists() and not self.culprits:
            # As a rule the test downloads a file unless it is there, and the first run has done so.
            shortfall = (
                "explore may have missed a race: its repeats found the first run's files in place, "
                f"since without those they failed, and were refused {abbreviate_list(self.refused)}"
            )
            outcome = self._search.try_orders(partial(self._attempt, None, ()), plan, limit)
        if self.culprits:
            outcome.unrepeatable = None
        shown = self.culprits[0].failure if self.culprits else outcome.unrepeatable
        if recording := shown.recording if shown else first_recording:
            item.stash[RECORDING] = recording
        if outcome.unrepeatable is None and not is_replay:
            tally.count(item, tried=outcome.tried, left=outcome.left, missed=outcome.missed)
        if shown is None:
            sandboxes.remark_on(self.refused)
            if shortfall:
                cautions.issue(shortfall)
        return outcome

    def _try_without_leftovers(self, outcome: SearchOutcome, plan: Plan | None) -> None:
        """Explore without the files of earlier sessions, or as many as the test can do without."""
        __tracebackhide__ = True
        for paths in leftovers.candidates(self._item, self._first, self._originals):
            if more := self._try_without(paths, plan):
                outcome.tried += more.tried
                outcome.left += more.left
                outcome.missed += more.missed
                return

    def _try_without(self, paths: list[str], plan: Plan | None) -> SearchOutcome | None:
        """Explore with these paths hidden. Return None if the test needs one of them."""
        __tracebackhide__ = True
        start, refused = sandboxes.new_folder_name(self._item.config, "start"), self.refused[:]
        attempt, known = partial(self._attempt, start, paths), len(self.culprits)
        try:
            with sandboxes.naming_full_disk(start):
                view = sandboxes.copy_view(self._originals, start)
                for path in paths:
                    view.hide(path)
            unforced, failure = attempt(None, "running without the files of earlier sessions")
            if plan is None:
                planned = plan_orders(unforced).items()
                plan = {order: about for order, about in planned if isinstance(order, FileOrder)}
            outcome = self._search.try_orders(attempt, plan, self._settings.explore_limit)
        finally:
            sandboxes.remove_folder(start)
            self.refused = refused  # It may have tried to download what was hidden.
        has_run = len(self.culprits) > known or not (failure or outcome.unrepeatable)
        return outcome if has_run else None

    def _attempt(
        self, start: Path | None, hidden: Sequence[str], order: Order | None, purpose: str
    ) -> tuple[ForcedRun, Failure | None]:
        """Make one run on a copy of the view in `start`, and remove all that it has written."""
        __tracebackhide__ = True
        run, config, stash = (
            ForcedRun(order, self._usual_seconds),
            self._item.config,
            self._item.stash,
        )
        self._progress.begin_run(purpose, run.extra_seconds)
        if RECORDING in stash:  # That of an earlier failure would stand for this run.
            del stash[RECORDING]
        folder = sandboxes.new_folder_name(config, "repeat")
        try:
            with sandboxes.open_sandbox(config, self._settings, folder, start=start) as sandbox:
                settings = run.adapt(self._settings, sandbox)
                try:
                    failure = self._run_once(run, settings)
                finally:
                    self._driver.discard_ranks(settings)
                sandboxes.require_room(sandbox, failure.whole_text if failure else "")
                run.hidden, run.refused = hidden, sandboxes.refusals(sandbox)
        finally:
            sandboxes.remove_folder(folder)
        self.refused = list(dict.fromkeys([*self.refused, *run.refused]))
        if failure:
            failure.recording = stash.get(RECORDING, None)
        return run, failure
