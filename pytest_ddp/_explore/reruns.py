"""Running all of a test again, fixtures included, before its call is reported.

The repeats go through pytest's real hooks, and their reports are not logged. So other plugins see
one test, whose call fails if a repeat does.
"""

import copy
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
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
from pytest_ddp._explore import tally, wording
from pytest_ddp._explore.calls import DEFERRED, Deferred, drop_originals, originals_of
from pytest_ddp._explore.forcing import ForcedRun
from pytest_ddp._explore.leftovers import hide_what_wide_fixtures_made, made_by
from pytest_ddp._explore.own_process import OwnProcess, repeating
from pytest_ddp._explore.planning import pairs_in, plan_orders
from pytest_ddp._explore.repeats import Repeats
from pytest_ddp._explore.search import Finding
from pytest_ddp._protocol.replies import NOT_COLLECTED, Phase
from pytest_ddp._protocol.watch import Order, SeparateInterpreters, Watch
from pytest_ddp._pytest import sandboxes
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._pytest.output import Progress
from pytest_ddp._run.steering import Steering
from pytest_ddp._sandbox import caches
from pytest_ddp._sandbox.view import is_below

#: The report of a teardown that has failed ahead of its turn.
_EARLY_TEARDOWN = pytest.StashKey[pytest.TestReport]()
_NO_CALL = (
    "explore tried no order, since the test ran nothing on ranks that it could repeat; pass "
    "explore=False for this test"
)


class Explorer:
    """The plugin that watches the first run of a test, and then repeats it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._own_process = OwnProcess()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        settings, order = item.stash.get(SETTINGS, None), item.config.stash[OPTIONS].replay_order
        if settings and IS_REPEAT not in item.stash and (settings.explore or order is not None):
            item.stash[STEERING] = Steering(Watch(originals=[str(originals_of(item))]))
        with self._own_process.following(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._own_process.following(item), self._own_process.watching_databases(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if IS_REPEAT not in item.stash:  # No repeat follows pytest's own teardown.
            return (yield)
        with self._own_process.following(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        with self._own_process.setting_up(request.scope):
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
            if report.failed and run and (suspects := wording.describe_suspects(run)):
                compat.add_to_failure(report, "pytest-ddp", suspects)
        elif call.when == "call" and ((run and run.traces) or item.stash.get(DEFERRED, None)):
            report = _TestRepeats(item, self._driver, self._own_process).explore(report)
        elif call.when == "call" and run and _has_marker(item):
            with _failing(report):
                cautions.nothing_compared(_NO_CALL)
        tally.move_to_report(item, report)
        return report


class _TestRepeats:
    """The runs of one test after its first, which has come to the end of its call."""

    def __init__(self, item: pytest.Item, driver: Driver, own_process: OwnProcess) -> None:
        self._item, self._driver, self._settings = item, driver, item.stash[SETTINGS]
        self._own_process = own_process
        self._replayed = item.config.stash[OPTIONS].replay_order
        #: The ways in which less was tried than was asked for, and the reasons for trying nothing.
        self._shortfalls: list[str] = []
        self._obstacles: list[str] = []

    def explore(self, first: pytest.TestReport) -> pytest.TestReport:
        """Return the report that stands for the test's call."""
        item, report, began = self._item, first, time.monotonic()
        item.stash[IS_REPEAT] = True
        try:
            Progress(item).begin_run("tearing down")
            failed_teardown = self._phase("teardown")
            with compat.records_kept(item):
                with _failing(first):
                    report = first if failed_teardown else self._search(first)
                self._set_up_nothing()
        finally:
            del item.stash[IS_REPEAT]
        if failed_teardown:
            item.stash[_EARLY_TEARDOWN] = failed_teardown
        report.when, report.duration = "call", first.duration + time.monotonic() - began
        return report

    def _search(self, first: pytest.TestReport) -> pytest.TestReport:
        """Return the report of a repeat that shows a race, or else the first one."""
        item = self._item
        deferred = item.stash.get(DEFERRED, None) or Deferred(self._settings.explore_limit)
        orders, runs = deferred.orders, deferred.runs
        if run := item.stash.get(STEERING, None):
            orders, runs = [self._replayed] if self._replayed else self._plan(run), [run]
        if not item.stash[ON_RANKS] and (obstacle := self._own_process.obstacle()):
            self._obstacles.append(obstacle)
        elif finding := self._try_orders(orders, runs, deferred.limit):
            return _explained(item, finding)
        if self._obstacles:
            tally.count(item, unexplored=1)
        is_asked_by_name = DEFERRED in item.stash or _has_marker(item) or self._replayed
        for text in self._obstacles:
            (cautions.nothing_compared if is_asked_by_name else cautions.issue)(text)
        for text in filter(None, dict.fromkeys(self._shortfalls)):
            cautions.issue(text)
        return first

    def _try_orders(
        self, orders: list[Order], runs: list[Steering], limit: int
    ) -> Finding[pytest.TestReport] | None:
        item, originals = self._item, originals_of(self._item)
        if item.stash[ON_RANKS]:
            hide_what_wide_fixtures_made(item, runs, originals)
        repeats = Repeats(self._driver, self._settings, runs, originals, self._attempt, _whole_text)
        outcome = repeats.try_orders(orders, limit, only=bool(self._replayed))
        if (failure := outcome.unrepeatable) is not None:
            gist, text = compat.gist(failure), _whole_text(failure)
            self._obstacles.append(wording.describe_unrepeatable(gist, text, repeats.refused))
            return None
        if not self._replayed:
            tally.count(item, tried=outcome.tried, left=outcome.left, missed=outcome.missed)
        elif outcome.missed == outcome.tried:
            self._shortfalls.append("the order to replay never came up; the code may have changed")
        if outcome.finding is None:
            self._shortfalls.append(repeats.shortfall)
            sandboxes.remark_on(repeats.refused)
        return outcome.finding

    def _plan(self, run: Steering) -> list[Order]:
        orders, size = plan_orders(run), max(len(trace.ranks) for trace in run.traces)
        if size == 1 and not self._item.config.stash[OPTIONS].explore:
            cautions.issue_at_size_one(
                "explore could find no race between ranks, since there is one"
            )
        if not self._settings.check_collectives:
            self._obstacles.append(
                "explore saw no file and no async call, with check_collectives=False; turn that "
                "on, or pass explore=False"
            )
        if stale := self._raced_in_caches(run):
            self._shortfalls.append(
                f"explore may have missed a race, since each repeat finds {stale} from the first "
                "run; let the test write below ddp_tmp_path"
            )
        is_launched = LAUNCH in self._item.config.stash and self._item.stash[ON_RANKS]
        return orders if size == 1 or is_launched else [*orders, SeparateInterpreters()]

    def _raced_in_caches(self, run: Steering) -> str:
        raced = [access.event.path for pair in pairs_in(run) for access in pair[:2]]
        folders = caches.cache_folders(str(self._item.config.rootpath)) if raced else []
        cached = (path for path in made_by(run) if is_below(path, folders))
        return abbreviate_list([one for one in cached if any(is_below(r, [one]) for r in raced)])

    def _attempt(self, run: ForcedRun, settings: Settings) -> pytest.TestReport | None:
        """Run the test once more. Return the report of the first phase that fails, if any."""
        item = self._item
        item.stash[SETTINGS], item.stash[STEERING] = settings, run
        compat.renew_item(item)
        try:
            with nullcontext() if item.stash[ON_RANKS] else repeating(self._driver, settings):
                setup = self._phase("setup")
                failure = setup or self._phase("call")
                teardown = self._phase("teardown")
        finally:
            item.stash[SETTINGS] = self._settings
        if setup and NOT_COLLECTED in setup.longreprtext:
            self._shortfalls.append(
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


def _has_marker(item: pytest.Item) -> bool:
    """Say whether a marker asks for exploring, and not just an option."""
    return item.stash[SETTINGS].explore and "explore" in item.stash[SETTINGS].named


def _whole_text(report: pytest.TestReport) -> str:
    return f"{report.longreprtext}\n{report.capstderr}"


def _explained(item: pytest.Item, finding: Finding[pytest.TestReport]) -> pytest.TestReport:
    report = finding.failure
    if report.failed:  # An expected failure stays as it is.
        headline, opening, closing = wording.explain(finding, item)
        parts = [opening, compat.serialize_longrepr(report), closing]
        line = (item.location[1] or 0) + 1
        report.longrepr = compat.join_longreprs(parts, str(item.path), line, headline)
    return report


@contextmanager
def _failing(report: pytest.TestReport) -> Iterator[None]:
    """Fail the report if the block fails the test, also by a warning that is made an error."""
    try:
        yield
    except (pytest.fail.Exception, Warning) as error:
        report.outcome, report.longrepr = "failed", str(error)


def _forget(item: pytest.Item) -> None:
    """Let the item, which pytest keeps, hold nothing of its runs."""
    drop_originals(item)
    keys: list[pytest.StashKey[Any]] = [STEERING, DEFERRED, _EARLY_TEARDOWN]
    for key in keys:
        if key in item.stash:
            del item.stash[key]
    if SETTINGS in item.stash:
        compat.restore_phases(item)
