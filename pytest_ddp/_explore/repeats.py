"""Giving each repeat of a test, or of a call, a sandbox that starts from the right files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._config.settings import Settings
from pytest_ddp._explore import leftovers
from pytest_ddp._explore.forcing import ForcedRun
from pytest_ddp._explore.planning import plan_orders
from pytest_ddp._explore.search import Outcome, Search
from pytest_ddp._protocol.watch import FileOrder, Order
from pytest_ddp._pytest import sandboxes
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._pytest.output import Progress
from pytest_ddp._run.steering import Steering

F = TypeVar("F")


class Repeats(Generic[F]):
    """Tries orders after the `first` runs, which have kept the files' `originals` in that folder.

    `attempt` makes one run with the settings that it is given, and returns its failure if it has
    one. `describe` returns the whole text of a failure.
    """

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        first: Sequence[Steering],
        originals: Path,
        attempt: Callable[[ForcedRun, Settings], F | None],
        describe: Callable[[F], str],
    ) -> None:
        self._driver, self._item, self._settings = driver, driver.item, settings
        self._first, self._originals = first, originals
        self._attempt, self._describe = attempt, describe
        self._usual_seconds = max(run.longest_request for run in first)
        self._progress = Progress(self._item)
        #: What the sandboxes have refused, and how that has kept the repeats from trying all.
        self.refused: list[str] = []
        self.shortfall = ""

    def try_orders(self, orders: Sequence[Order], limit: int, *, only: bool = False) -> Outcome[F]:
        """Try at most `limit` orders. With `only`, plan no others for files that are hidden."""
        __tracebackhide__ = True
        leftovers.remember(self._item, self._first)
        outcome = self._search(self._originals).try_orders(orders, limit)
        if outcome.unrepeatable is not None and self.refused and self._originals.exists():
            # As a rule the test downloads a file unless it is there, and the first run has done so.
            refused, outcome = self.refused[:], self._search(None).try_orders(orders, limit)
            self.shortfall = (
                "explore may have missed a race: its repeats found the first run's files in place, "
                f"since without those they failed, and were refused {abbreviate_list(refused)}"
            )
        elif outcome.finding is None and outcome.unrepeatable is None:
            for paths in leftovers.candidates(self._item, self._first, self._originals):
                more = self._try_without(paths, orders if only else None, limit)
                if more is not None:
                    outcome.add(more)
                    break
        return outcome

    def _try_without(
        self, paths: list[str], orders: Sequence[Order] | None, limit: int
    ) -> Outcome[F] | None:
        """Explore with these paths hidden. Return None if the test needs one of them."""
        __tracebackhide__ = True
        start, refused = sandboxes.new_folder_name(self._item.config, "start"), self.refused[:]
        try:
            with sandboxes.naming_full_disk(start):
                view = sandboxes.copy_view(self._originals, start)
                for path in paths:
                    view.hide(path)
            self._progress.begin_run("running without the files of earlier sessions")
            failure = self._run(start, paths, unforced := ForcedRun(None, self._usual_seconds))
            if orders is None:
                orders = [one for one in plan_orders(unforced) if isinstance(one, FileOrder)]
            outcome = self._search(start, paths).try_orders(orders, limit)
        finally:
            sandboxes.remove_folder(start)
            self.refused = refused  # It may have tried to download what was hidden.
        has_run = outcome.finding or (failure is None and outcome.unrepeatable is None)
        return outcome if has_run else None

    def _search(self, start: Path | None, hidden: Sequence[str] = ()) -> Search[F]:
        return Search(partial(self._run, start, hidden), self._usual_seconds, self._progress)

    def _run(self, start: Path | None, hidden: Sequence[str], run: ForcedRun) -> F | None:
        """Make one run on a copy of the view in `start`, and remove all that it has written."""
        __tracebackhide__ = True
        config = self._item.config
        folder = sandboxes.new_folder_name(config, "repeat")
        try:
            with sandboxes.open_sandbox(config, self._settings, folder, start=start) as sandbox:
                settings = run.adapt(self._settings, sandbox)
                try:
                    failure = self._attempt(run, settings)
                finally:
                    self._driver.discard_ranks(settings)
                sandboxes.require_room(sandbox, "" if failure is None else self._describe(failure))
                run.hidden, run.refused = hidden, sandboxes.refusals(sandbox)
                self.refused = list(dict.fromkeys([*self.refused, *run.refused]))
                return failure
        finally:
            sandboxes.remove_folder(folder)
