"""Running a test inside a rank, a phase at a time, with pytest's real hooks."""

import sys
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_ddp._common.environment import with_port
from pytest_ddp._common.errors import text_of, users_line
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import notices, plugins
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat.coverage import RankCoverage
from pytest_ddp._config.keys import CURRENT_ITEM, SHARED_TMP, WANDB_URL
from pytest_ddp._protocol.replies import Phase, RankOutcome, RankWarning, Subtest, XfailMark
from pytest_ddp._protocol.requests import Resume, RunBody, Setup, Teardown
from pytest_ddp._rank import outcomes
from pytest_ddp._rank.collection import CollectedTests
from pytest_ddp._rank.isolation import Isolation
from pytest_ddp._rank.link import FixtureWatch, Link, run_body
from pytest_ddp._rank.membership import Membership

_UNKNOWN_HYPOTHESIS = (
    "@given cannot run on ranks with this release of Hypothesis, which has no {}; "
    "upgrade pytest-ddp, or drive the ranks through ddp_group"
)
_UNITTEST_MARK = XfailMark("unittest.expectedFailure", strict=True)


class Runner(compat.HooksOnly):
    """The plugin that takes the place of pytest's protocol in a rank."""

    def __init__(
        self,
        tests: CollectedTests,
        link: Link,
        membership: Membership,
        coverage: RankCoverage | None,
        relay_port: int,
    ) -> None:
        self._tests = tests
        self._link = link
        self._membership = membership
        self._coverage = coverage
        self._relay_port = relay_port
        self.isolation = Isolation(membership, link.probe.observer)
        self._item: pytest.Item | None = None
        self._watch = FixtureWatch(link.probe, {})
        self._last_outcome = RankOutcome(link.rank, "passed")
        self._last_error: BaseException | None = None
        self._failed_subtests: list[RankOutcome] = []
        #: The first of their errors, for a post-mortem.
        self._subtest_error: BaseException | None = None
        self._warnings: list[RankWarning] = []
        self._properties_sent = 0

    def run_test(self, request: Setup) -> None:
        """Run one test, from this request up to and including its teardown."""
        item = self._tests.get(request.test)
        if item is None:
            self._link.answer(self._tests.explain_missing(self._link.rank, request.test))
            return
        if warning := self._tests.take_warning(request.test):
            notices.warn_once(warning)
        self._item = item.config.stash[CURRENT_ITEM] = item
        item.stash[SHARED_TMP] = Path(request.shared_tmp) if request.shared_tmp else None
        item.stash[WANDB_URL] = with_port(request.wandb_url, self._relay_port)
        self._failed_subtests, self._properties_sent = [], 0
        self._watch = FixtureWatch(self._link.probe, request.checks)
        compat.prepare_item(item)
        self.isolation.generators.seed(item.nodeid, request.seed)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        compat.release_item(item)
        item.stash[SHARED_TMP] = None  # Ranks keep every item, and a path takes half a kilobyte.
        # Only now, because pytest reports warnings when the protocol has returned.
        self._finish(self._last_outcome)

    def tear_down_scopes(self, request: Teardown) -> None:
        """Tear down wider scopes that ended while other tests ran elsewhere."""
        item = self._item
        if item is None:
            self._finish(RankOutcome(self._link.rank, "passed"))
            return
        kept = self._kept_node(item, request)
        outcome = self._phase(item, "teardown", lambda: compat.tear_down_to(item.session, kept))
        self._finish(replace(outcome, health=self._membership.health(scope_ended=True)))

    def report_late_errors(self, config: pytest.Config, cut_off: RankOutcome | None) -> None:
        """Answer an `Exit` with pytest's errors in garbage and threads, or else with `cut_off`."""
        outcome = cut_off or RankOutcome(self._link.rank, "passed")
        try:
            compat.raise_late_errors(config)
        except Exception as error:
            path, line = users_line(error.__cause__) or ("", 0)
            outcome = replace(outcomes.failure(self._link.rank, error), path=path, line=line)
        self._finish(outcome)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Run each phase when the controller asks for it."""
        hook = item.ihook
        outcome = self._phase(item, "setup", lambda: hook.pytest_runtest_setup(item=item))
        self._link.answer(replace(outcome, parameters=self._tests.describe_parameters(item)))
        request = self._link.next_request()
        if isinstance(request, RunBody):
            self.isolation.enter_function_scope(item)
            self._link.answer(self._with_subtests(self._call(item, request)))
            request = self._link.next_request()
        self._watch.abandon()
        if isinstance(request, Resume):  # Other ranks had reached a property.
            self._link.answer(RankOutcome(self._link.rank, "passed"))
            request = self._link.next_request()
        teardown = request if isinstance(request, Teardown) else Teardown(0)
        following = self._tests.get(teardown.next_test) or self._kept_node(item, teardown)

        def tear_down() -> None:
            __tracebackhide__ = True
            try:
                hook.pytest_runtest_teardown(item=item, nextitem=following)
            finally:
                plugins.end_test_in_rank(item.config)

        outcome = self._phase(item, "teardown", tear_down)
        scope_ended = teardown.keep < len(item.listchain()) - 1
        self._last_outcome = replace(
            outcome, health=self._membership.health(scope_ended=scope_ended)
        )
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> None:
        """Watch from here on. A wider fixture would count only for the test that sets it up."""
        if request.scope == "function":
            self._watch.start()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        # Read afterwards: for a unittest class, pytest's own hook fills it in.
        self._last_error = call.excinfo.value if call.excinfo else None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Send a subtest's report at once, so that a later crash loses none. No other gets here."""
        context = compat.subtest_context(report)
        if context is None or self._item is None or self._link.interrupted():
            return
        outcome = _from_report(self._link.rank, self._item, report, self._last_error, time.time())
        if outcome.status == "failed" and not outcome.expected:
            self._failed_subtests.append(outcome)
            if self._item.config.option.usepdb:
                self._subtest_error = self._subtest_error or self._last_error
        sections = [[title, text] for title, text in report.sections]
        self._link.tell(Subtest(context, replace(outcome, sections=sections)))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._warnings.append(outcomes.describe_warning(warning_message))

    def _call(self, item: pytest.Item, request: RunBody) -> RankOutcome:
        """Run the test's body."""
        device = self._membership.context.device

        def run_as_call(action: Callable[[], object]) -> RankOutcome:
            checks = self._watch.left_to_body(request.checks) if action is call else request.checks
            body = partial(run_body, action, self._link.probe, device, checks)
            return self._phase(item, "call", body, is_example=action is not call)

        def call() -> None:
            __tracebackhide__ = True
            with self._watch.running, self._pausing_at_properties(item, run_as_call):
                item.ihook.pytest_runtest_call(item=item)

        with self._link.injecting(request.faults):
            return run_as_call(call)

    def _pausing_at_properties(
        self, item: pytest.Item, run_as_call: Callable[[Callable[[], object]], RankOutcome]
    ) -> AbstractContextManager[object]:
        """Make each call of a `@given` function pause the test and serve the controller."""
        __tracebackhide__ = True
        if "hypothesis" not in sys.modules:
            return nullcontext()
        from pytest_ddp._compat import hypothesis
        from pytest_ddp._rank.properties import PausedTest

        if not (missing := hypothesis.missing_parts()):
            link, membership = self._link, self._membership
            return hypothesis.intercepting(
                lambda call: PausedTest(call, link, membership, run_as_call).serve()
            )
        if getattr(getattr(item, "obj", None), "is_hypothesis_test", False):
            pytest.fail(_UNKNOWN_HYPOTHESIS.format(", ".join(missing)), pytrace=False)
        return nullcontext()

    def _phase(
        self,
        item: pytest.Item,
        when: Phase,
        action: Callable[[], object],
        *,
        is_example: bool = False,
    ) -> RankOutcome:
        """Run `action` as a phase of the test, and describe it by pytest's own report."""
        if self._coverage is not None:
            self._coverage.enter(item.nodeid, when)
        self._membership.hide_barrier_warning()
        call: pytest.CallInfo[Any] = pytest.CallInfo.from_call(
            partial(self._link.run, action), when
        )
        outcome = self._link.interrupted()
        if outcome is None:
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
            outcome = _from_report(
                self._link.rank,
                item,
                report,
                self._last_error,
                self._link.ended_at,
                is_example=is_example,
            )
        else:
            outcome = replace(outcome, xfail=compat.xfail_mark(item))
        self._link.debugger.keep(self._last_error or (call.excinfo.value if call.excinfo else None))
        self._last_error = None
        sections = compat.take_sections(item)
        if outcome.peer_lost or outcome.status == "stopped":
            sections = [[key, _without_torchs_echo(text)] for key, text in sections]
        properties = [list(pair) for pair in item.user_properties[self._properties_sent :]]
        self._properties_sent = len(item.user_properties)
        if of_suite := plugins.take_suite_properties(item.config):
            outcome = replace(outcome, suite_properties=of_suite)
        if sections or properties:
            return replace(outcome, sections=sections, properties=properties)
        return outcome

    def _with_subtests(self, outcome: RankOutcome) -> RankOutcome:
        """Fail a body that passed although subtests in it failed."""
        failed = self._failed_subtests
        self._link.debugger.keep(self._subtest_error)
        self._subtest_error = None
        if not failed or outcome.status == "failed":
            return outcome
        return replace(
            outcome,
            status="failed",
            summary=f"contains {len(failed)} failed {'subtests' if failed[1:] else 'subtest'}",
            at=failed[0].at,
            peer_lost=all(subtest.peer_lost for subtest in failed),
        )

    def _kept_node(self, item: pytest.Item, request: Teardown) -> Any:
        """Return the innermost node whose fixtures the request keeps, if any."""
        return item.listchain()[request.keep - 1] if request.keep else None

    def _finish(self, outcome: RankOutcome) -> None:
        """Answer a teardown, with the warnings that the whole test has issued."""
        found, self._warnings = self._warnings, []
        self._link.answer(replace(outcome, warnings=found) if found else outcome)


def _without_torchs_echo(text: str) -> str:
    """Drop the lines in which torch logs a failed collective, as well as raising for it."""
    return "".join(line for line in text.splitlines(True) if "c10d_logger.py" not in line)


def _from_report(
    rank: int,
    item: pytest.Item,
    report: pytest.TestReport,
    error: BaseException | None,
    at: float,
    *,
    is_example: bool = False,
) -> RankOutcome:
    """Turn pytest's report into an outcome.

    The effect of an xfail marker is undone, since that is judged on the merged result.
    """
    mark = compat.xfail_mark(item)
    if report.when == "call" and _expects_failure(item):
        if isinstance(error, pytest.xfail.Exception):
            return RankOutcome(
                rank, "failed", "failed as expected", xfail=_UNITTEST_MARK, expected=True
            )
        if isinstance(error, pytest.fail.Exception) and text_of(error) == "Unexpected success":
            return RankOutcome(rank, "passed", xfail=_UNITTEST_MARK)
        if report.failed and is_example:
            return replace(
                _failure(rank, report, error), at=at, xfail=_UNITTEST_MARK, expected=True
            )
    if report.passed or (error is None and str(report.longrepr).startswith("[XPASS(strict)]")):
        # A fixture may have added a marker, which pytest itself looks for only later.
        mark = mark or (compat.pending_xfail_mark(item) if report.when == "setup" else None)
        return RankOutcome(rank, "passed", xfail=mark)
    if isinstance(error, pytest.xfail.Exception):
        return RankOutcome(rank, "xfailed", error.msg or "")
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        return RankOutcome(rank, "skipped", reason.removeprefix("Skipped: "), path, line)
    failure = _failure(rank, report, error)
    return replace(failure, at=at, xfail=mark, expected=report.skipped)


def _expects_failure(item: pytest.Item) -> bool:
    owners = (getattr(item, "cls", None), getattr(item, "obj", None))
    return compat.is_unittest(item) and any(
        getattr(owner, "__unittest_expecting_failure__", False) for owner in owners
    )


def _failure(rank: int, report: pytest.TestReport, error: BaseException | None) -> RankOutcome:
    """Describe a failure in the words of pytest's own report."""
    outcome = outcomes.failure(rank, error, with_traceback=False)
    if (crash := getattr(report.longrepr, "reprcrash", None)) is not None:
        path, line = users_line(error) or (crash.path, crash.lineno)
        outcome = replace(outcome, summary=crash.message, path=path, line=line)
    elif isinstance(error, pytest.FixtureLookupError):
        outcome = replace(outcome, summary=f"fixture {error.argname!r} not found")
    return replace(
        outcome,
        summary=outcome.summary or str(report.longrepr),
        details=compat.serialize_longrepr(report),
        origin="exit" if isinstance(error, pytest.exit.Exception) else "",
    )
