"""Running all of a test again, fixtures included, before its call is reported.

The repeats go through pytest's real hooks, and their reports are not logged. So other plugins see
one test, whose call fails if a repeat does.
"""

import copy
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_ddp._common import cautions
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import (
    IS_PLACEHOLDER,
    IS_REPEAT,
    LAUNCH,
    ON_RANKS,
    OPTIONS,
    SETTINGS,
    STEERING,
)
from pytest_ddp._config.settings import Settings
from pytest_ddp._controller.progress import Progress
from pytest_ddp._controller.steering import Steering
from pytest_ddp._explore import tally, wording
from pytest_ddp._explore.calls import DEFERRED, Deferred
from pytest_ddp._explore.forcing import ForcedRun
from pytest_ddp._explore.leftovers import Leftovers, made_by
from pytest_ddp._explore.planning import pairs_in, plan_orders
from pytest_ddp._explore.search import Finding, Outcome, Search
from pytest_ddp._protocol.orders import Order, SeparateInterpreters
from pytest_ddp._protocol.replies import NOT_COLLECTED, Phase
from pytest_ddp._protocol.watch import Watch

#: For a replay, which has no earlier run to go by.
_USUAL_SECONDS = 3.0
#: The test's own settings, while a replay has changed them.
_OWN_SETTINGS = pytest.StashKey[Settings]()
#: The report of a teardown that has failed ahead of its turn.
_EARLY_TEARDOWN = pytest.StashKey[pytest.TestReport]()


class Explorer:
    """The plugin that watches the first run of a test, and then repeats it."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        settings, order = item.stash.get(SETTINGS, None), item.config.stash[OPTIONS].replay_order
        if settings is not None and IS_REPEAT not in item.stash:
            if order is not None:
                run = item.stash[STEERING] = ForcedRun(order, _USUAL_SECONDS)
                item.stash[_OWN_SETTINGS], item.stash[SETTINGS] = settings, run.adapt(settings)
            elif settings.explore:
                item.stash[STEERING] = Steering(Watch())
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if IS_REPEAT in item.stash:
            return report
        if call.when == "teardown":
            early = item.stash.get(_EARLY_TEARDOWN, None)
            _forget(item)
            return early or report
        run = item.stash.get(STEERING, None)
        if call.excinfo is not None:
            _explain_failure(item, report, run)
        elif call.when == "call" and isinstance(run, ForcedRun):
            if not run.has_had_effect:
                text = "the order to replay never came up; the code may have changed since"
                report = _cautioned(item, report, [text])
        elif call.when == "call" and ((run and run.steps) or item.stash.get(DEFERRED, None)):
            report = _Repeats(item).explore(report)
        tally.move_to_report(item, report)
        return report


class _Repeats:
    """The runs of one test after its first, which has come to the end of its call."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._settings = item, item.stash[SETTINGS]
        self._leftovers = Leftovers(item.config)
        self._progress = Progress(item)
        self._cautions: list[str] = []

    def explore(self, first: pytest.TestReport) -> pytest.TestReport:
        """Return the report that stands for the test's call."""
        item, began = self._item, time.monotonic()
        item.stash[IS_REPEAT] = True
        try:
            self._progress.begin_run("tearing down")
            failed_teardown = self._phase("teardown")
            with compat.records_kept(item):
                outcome = None if failed_teardown else self._search()
                self._set_up_nothing()
        finally:
            del item.stash[IS_REPEAT]
        if failed_teardown:
            item.stash[_EARLY_TEARDOWN] = failed_teardown
        first.duration += time.monotonic() - began
        return first if outcome is None else self._conclude(first, outcome)

    def _search(self) -> Outcome[pytest.TestReport]:
        item = self._item
        deferred = item.stash.get(DEFERRED, None) or Deferred(self._settings.explore_limit)
        orders, runs = deferred.orders, deferred.runs
        if run := item.stash.get(STEERING, None):
            orders, runs = self._plan(run), [run]
        search = Search(self._attempt, max(run.longest_step for run in runs), self._progress)
        with self._leftovers.set_aside(*runs):
            return search.try_orders(orders, deferred.limit)

    def _plan(self, run: Steering) -> list[Order]:
        orders, size = plan_orders(run), max(len(step.journals) for step in run.steps)
        if size == 1 and not self._item.config.stash[OPTIONS].explore:
            self._cautions.append("explore could find no race between ranks, since there is one")
        if not self._settings.check_collectives:
            self._cautions.append(
                "explore saw no file and no async call, with check_collectives=False"
            )
        if stale := self._stale_paths(run):
            self._cautions.append(
                f"explore may have missed a race, since each repeat finds {stale} from the first "
                "run; let the test write below ddp_tmp_path"
            )
        is_launched = LAUNCH in self._item.config.stash and self._item.stash[ON_RANKS]
        return orders if size == 1 or is_launched else [*orders, SeparateInterpreters()]

    def _stale_paths(self, run: Steering) -> str:
        raced = {Path(access.event.path) for pair in pairs_in(run) for access in pair[:2]}
        covered = {folder for path in raced for folder in (path, *path.parents)}
        stale = covered.intersection(self._leftovers.out_of_reach(made_by(run)))
        return abbreviate_list(sorted(map(str, stale)))

    def _attempt(self, run: ForcedRun) -> pytest.TestReport | None:
        """Run the test once more. Return the report of the first phase that fails, if any."""
        item = self._item
        item.stash[SETTINGS], item.stash[STEERING] = run.adapt(self._settings), run
        compat.renew_item(item)
        try:
            setup = self._phase("setup")
            failure = setup or self._phase("call")
            teardown = self._phase("teardown")
        finally:
            item.stash[SETTINGS] = self._settings
            self._leftovers.clear_after(run)
        if setup and NOT_COLLECTED in setup.longreprtext:
            self._cautions.append(
                f"explore could not use separate interpreters: one {NOT_COLLECTED}"
            )
            return None
        failure = failure or teardown
        return failure if failure and (failure.failed or hasattr(failure, "wasxfail")) else None

    def _phase(self, when: Phase) -> pytest.TestReport | None:
        """Run a phase, and return its report unless it has gone well."""
        # A next test of the same parent makes pytest keep all but the function's own fixtures.
        extra = {"nextitem": copy.copy(self._item)} if when == "teardown" else {}
        call, report = compat.run_phase(self._item, when, **extra)
        return None if call.excinfo is None else report

    def _set_up_nothing(self) -> None:
        """Give pytest's own teardown, which is still to come, the setup that plugins expect."""
        item = self._item
        compat.renew_item(item)
        compat.replace_phases(item, lambda: None, lambda: None)
        item.stash[IS_PLACEHOLDER] = True
        try:
            self._phase("setup")
        finally:
            del item.stash[IS_PLACEHOLDER]

    def _conclude(
        self, first: pytest.TestReport, outcome: Outcome[pytest.TestReport]
    ) -> pytest.TestReport:
        item = self._item
        tally.count(item, tried=outcome.tried, left=outcome.left, missed=outcome.missed)
        if outcome.finding is not None:
            report = outcome.finding.failure
            _add_explanation(item, report, outcome.finding)
            report.when, report.duration = "call", first.duration
            return report
        if outcome.unrepeatable is not None:
            self._cautions.append(wording.describe_unrepeatable(compat.gist(outcome.unrepeatable)))
        return _cautioned(item, first, self._cautions)


def _explain_failure(item: pytest.Item, report: pytest.TestReport, run: Steering | None) -> None:
    """Add what is known to the report of a first run that has failed."""
    if not report.failed or run is None:
        return
    if isinstance(run, ForcedRun):
        _add_explanation(item, report, Finding(run, report, None))
    elif suspects := wording.describe_suspects(run):
        compat.add_to_failure(report, "pytest-ddp", suspects)


def _add_explanation(
    item: pytest.Item, report: pytest.TestReport, finding: Finding[pytest.TestReport]
) -> None:
    if report.failed:  # An expected failure stays as it is.
        headline, opening, closing = wording.explain(finding, item)
        parts = [opening, compat.serialize_longrepr(report), closing]
        line = (item.location[1] or 0) + 1
        report.longrepr = compat.join_longreprs(parts, str(item.path), line, headline)


def _cautioned(
    item: pytest.Item, report: pytest.TestReport, texts: Sequence[str]
) -> pytest.TestReport:
    """Issue the warnings, and fail the report if `--ddp-strict` or a filter makes one raise."""
    for text in dict.fromkeys(texts):
        try:
            cautions.issue(text)
        except (pytest.fail.Exception, Warning) as error:
            report.outcome, report.longrepr = "failed", str(error)
    return report


def _forget(item: pytest.Item) -> None:
    """Let the item, which pytest keeps, hold nothing of its runs."""
    if _OWN_SETTINGS in item.stash:
        item.stash[SETTINGS] = item.stash[_OWN_SETTINGS]
    keys: list[pytest.StashKey[Any]] = [STEERING, DEFERRED, _OWN_SETTINGS, _EARLY_TEARDOWN]
    for key in keys:
        if key in item.stash:
            del item.stash[key]
    if SETTINGS in item.stash:
        compat.restore_phases(item)
