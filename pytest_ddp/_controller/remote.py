"""A test that runs on ranks: the controller's phases ask the ranks, and wait."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import FIXTURES_MODULE, SETTINGS, item_key
from pytest_ddp._controller import reports
from pytest_ddp._controller.group import Group, StepResult
from pytest_ddp._controller.pool import StartFailed, shared_depth
from pytest_ddp._controller.services import Services
from pytest_ddp._controller.waiter import Deadline
from pytest_ddp._protocol.messages import (
    Call,
    Example,
    Message,
    Outcome,
    Phase,
    Property,
    Resume,
    Setup,
    Teardown,
    XfailMark,
)
from pytest_ddp._protocol.verdict import DIAGNOSIS, Cause, Verdict

if TYPE_CHECKING:
    from pytest_ddp._hypothesis.choices import Dealer

#: The ranks' verdict on the phase that is about to be reported.
VERDICT = pytest.StashKey[Verdict]()


class RemoteTest:
    def __init__(self, item: pytest.Item, services: Services) -> None:
        self.item = item
        self.deadline = Deadline.after(0)
        self._services = services
        self._group: Group | None = None
        self._xfail: XfailMark | None = None
        self._resources = ExitStack()
        self._setup: Setup | None = None
        #: The requests that took the ranks from their setup to the property that they are at.
        self._path: list[Message] = []
        self._last_example: StepResult | None = None

    def setup(self) -> None:
        __tracebackhide__ = True
        limit = self._services.time_limit(self.item, self.item.stash[SETTINGS])
        verdict = self._set_up(limit.fixtures)
        if not limit.covers_fixtures:
            self.deadline = Deadline.after(limit.seconds)
        self._conclude(verdict)

    def call(self) -> None:
        __tracebackhide__ = True
        request: Message = Call(self.item.stash[SETTINGS].check_sync)
        while True:
            self._path.append(request)
            result = self._step("call", request)
            verdict = self._run_property(result) if result.said(Property) else result.verdict
            if verdict is not None:
                self._conclude(verdict)
                return
            request = Resume()

    def play(
        self, example: Example, deadline: Deadline, dealer: "Dealer | None", *, hurried: bool
    ) -> StepResult:
        group = self._group
        assert group is not None
        attendance = replace(self._services.attending(group), hurried=hurried)
        if dealer is not None:
            attendance = replace(attendance, deal=dealer.deal)
        self._last_example = result = group.step(example, deadline, attendance)
        _absorb_records(self.item, result)
        self._log_subtests(result)
        return result

    def restore(self) -> Verdict | None:
        last, self._last_example = self._last_example, None
        assert self._group is not None
        if last is None or self._group.mend(last):
            return None
        group, self._group = self._group, None
        absorb(self.item, "call", group, group.abandon(), self._services)
        verdict = tear_down(self.item, group, Teardown(0), self._services)
        outcomes = (cause.outcome for cause in verdict.causes)
        if any(o.status == "failed" and not (o.peer_lost or o.fatal) for o in outcomes):
            return verdict
        verdict = self._set_up(None)
        for request in self._path:
            if verdict.status == "passed":
                result = self._step("call", request)
                verdict = _unless_all_paused(result) or result.verdict
        return None if verdict.status == "passed" else verdict

    def teardown(self, nextitem: pytest.Item | None) -> Verdict | None:
        group, self._group = self._group, None
        if group is None:
            return None
        last = nextitem is None or group.spoiled or group.single_use
        request = Teardown(0)
        if nextitem is not None and not last:
            keep = shared_depth(group.held[:-1], nextitem.listchain())
            request = Teardown(keep, item_key(nextitem) if nextitem is not self.item else None)
        with self._resources:
            return tear_down(self.item, group, request, self._services)

    def _set_up(self, seconds: float | None) -> Verdict:
        """Get ranks, and set the fixtures up in them. `seconds` starts the test's clock."""
        __tracebackhide__ = True
        item, services = self.item, self._services
        try:
            self._group = services.acquire(item, item.stash[SETTINGS], driven=False)
        except StartFailed as failure:
            absorb(item, "setup", failure.group, failure.result, services)
            services.pool.release(failure.group)
            return failure.result.verdict
        self._group.held = item.listchain()
        if seconds is not None:
            self.deadline = Deadline.after(seconds)
        if self._setup is None:
            folder = services.new_shared_folder(item, self._group.kind)
            self._setup = Setup(item_key(item), folder, self._host_wandb_server())
        return self._step("setup", self._setup).verdict

    def _run_property(self, result: StepResult) -> Verdict | None:
        __tracebackhide__ = True
        from pytest_ddp._controller.properties import PropertyRun

        identity = f"{self.item.nodeid} {len(self._path)}"
        run = PropertyRun(self, result.said(Property)[0], identity)
        verdict = _unless_all_paused(result) or run.run()
        if verdict is not None and self._group is not None and self._group.paused:
            absorb(self.item, "call", self._group, self._group.abandon(), self._services)
        return verdict

    def _host_wandb_server(self) -> str:
        """Here and not in a rank, so that it outlives a rank's crash."""
        if not compat.uses_fixture(self.item, "wandb_server", FIXTURES_MODULE):
            return ""
        from pytest_ddp._wandb.hosting import hosted

        url = self._resources.enter_context(hosted(self.item))
        if cluster := self._services.starter.cluster:
            cluster.forward(urlsplit(url).port or 0)
        return url

    def _step(self, when: Phase, request: Message) -> StepResult:
        group = self._group
        assert group is not None
        result = group.step(request, self.deadline, self._services.attending(group))
        absorb(self.item, when, group, result, self._services)
        self._log_subtests(result)
        return result

    def _log_subtests(self, result: StepResult) -> None:
        for report in reports.subtest_reports(self.item, result):
            with self._services.output.uncaptured():
                self.item.ihook.pytest_runtest_logreport(report=report)

    def _conclude(self, verdict: Verdict) -> None:
        __tracebackhide__ = True
        if self._xfail and not self._xfail.selective and verdict.status == "failed":
            verdict = replace(verdict, xfail=self._xfail)  # Ranks that died could not send it.
        self._xfail = verdict.xfail
        conclude(self.item, verdict)


def _unless_all_paused(result: StepResult) -> Verdict | None:
    """The verdict on a step after which the ranks cannot run a property together."""
    verdict, names = result.verdict, [wanted.name for wanted in result.said(Property)]
    if len(names) == len(result.outcomes) and len(set(names)) == 1:
        return None if verdict.status == "passed" else verdict
    if verdict.causes and verdict.causes[0].outcome.exception_name != DIAGNOSIS:
        return verdict
    ranks = [r for r, said in result.asides.items() if any(isinstance(m, Property) for m in said)]
    summary = (
        "called a @given function that other ranks did not; the ranks run its examples "
        "together, so call the same one on every rank"
    )
    return Verdict("failed", [Cause(ranks or [0], Outcome(0, "failed", summary))])


def tear_down(item: pytest.Item, group: Group, request: Teardown, services: Services) -> Verdict:
    """Tear fixtures down as part of `item`'s teardown, and give the group back."""
    seconds = services.time_limit(item, item.stash.get(SETTINGS, None)).fixtures
    result = group.tear_down(request, seconds, services.attending(group))
    absorb(item, "teardown", group, result, services)
    if group.spoiled and group.held:
        # Only now is it known that these ranks will be replaced.
        rest = tear_down(item, group, Teardown(0), services)
        return result.verdict if result.verdict.status == "failed" else rest
    services.pool.release(group)
    return result.verdict


def conclude(item: pytest.Item, verdict: Verdict) -> None:
    __tracebackhide__ = True
    item.stash[VERDICT] = verdict
    if verdict.causes and verdict.causes[0].outcome.exception_name == "Exit":
        item.session.shouldstop = verdict.causes[0].headline
    reports.raise_for(verdict)


def absorb(
    item: pytest.Item, when: Phase, group: Group, result: StepResult, services: Services
) -> None:
    """Make the ranks' output, logs, properties and warnings the test's own."""
    out, err = services.output.collect(group.ranks)
    sections = {"stdout": out, "stderr": err} | reports.labelled_sections(result.outcomes)
    for key, text in sections.items():
        item.add_report_section(when, key, text)
    _absorb_records(item, result)


def _absorb_records(item: pytest.Item, result: StepResult) -> None:
    for outcome in result.outcomes:
        for name, value in outcome.properties:
            if (name, value) not in item.user_properties:
                item.user_properties.append((name, value))
    for warning in reports.distinct_warnings(result.outcomes):
        compat.record_warning(item, warning)
