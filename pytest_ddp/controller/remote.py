"""A test that runs on ranks: the controller's phases ask the ranks, and wait."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from pytest_ddp.compat import pytest as compat
from pytest_ddp.controller import reports
from pytest_ddp.controller.group import Group, StepResult
from pytest_ddp.controller.pool import StartFailed, shared_depth
from pytest_ddp.controller.services import Services
from pytest_ddp.controller.watchdog import Deadline
from pytest_ddp.core.messages import Call, Message, Phase, Setup, Teardown, XfailMark
from pytest_ddp.core.verdict import Verdict
from pytest_ddp.keys import FIXTURES_MODULE, SETTINGS, item_key

#: The ranks' verdict on the phase that is about to be reported.
VERDICT = pytest.StashKey[Verdict]()


class RemoteTest:
    def __init__(self, item: pytest.Item, services: Services) -> None:
        self._item = item
        self._services = services
        self._group: Group | None = None
        self._deadline = Deadline.after(0)
        self._xfail: XfailMark | None = None
        self._resources = ExitStack()

    def setup(self) -> None:
        __tracebackhide__ = True
        item, services = self._item, self._services
        settings = item.stash[SETTINGS]
        try:
            self._group = services.acquire(item, settings, driven=False)
        except StartFailed as failure:
            absorb(item, "setup", failure.group, failure.result, services)
            services.pool.release(failure.group)
            conclude(item, failure.result.verdict)
            return
        self._group.held = item.listchain()
        limit = services.time_limit(item, settings)
        self._deadline = Deadline.after(limit.seconds if limit.covers_fixtures else limit.fixtures)
        folder = str(services.new_shared_folder(item))
        self._run("setup", Setup(item_key(item), folder, self._host_wandb_server()))
        if not limit.covers_fixtures:
            self._deadline = Deadline.after(limit.seconds)

    def call(self) -> None:
        __tracebackhide__ = True
        self._run("call", Call())

    def teardown(self, nextitem: pytest.Item | None) -> Verdict | None:
        group, self._group = self._group, None
        if group is None:
            return None
        last = nextitem is None or group.spoiled or group.single_use
        request = Teardown(0)
        if nextitem is not None and not last:
            keep = shared_depth(group.held[:-1], nextitem.listchain())
            request = Teardown(keep, item_key(nextitem) if nextitem is not self._item else None)
        with self._resources:
            return tear_down(self._item, group, request, self._services)

    def _host_wandb_server(self) -> str:
        """Here and not in a rank, so that it outlives a rank's crash."""
        if not compat.uses_fixture(self._item, "wandb_server", FIXTURES_MODULE):
            return ""
        from pytest_ddp.wandb_server.hosting import hosted

        return self._resources.enter_context(hosted(self._item))

    def _run(self, when: Phase, request: Message) -> None:
        __tracebackhide__ = True
        item, group, output = self._item, self._group, self._services.output
        assert group is not None
        result = group.step(request, self._deadline, lambda: output.follow(group.ranks))
        absorb(item, when, group, result, self._services)
        for report in reports.subtest_reports(item, result):
            with self._services.output.uncaptured():
                item.ihook.pytest_runtest_logreport(report=report)
        verdict = result.verdict
        if self._xfail and not self._xfail.selective and verdict.status == "failed":
            verdict = replace(verdict, xfail=self._xfail)  # Ranks that died could not send it.
        self._xfail = verdict.xfail
        conclude(item, verdict)


def tear_down(item: pytest.Item, group: Group, request: Teardown, services: Services) -> Verdict:
    """Tear fixtures down as part of `item`'s teardown, and give the group back."""
    seconds = services.time_limit(item, item.stash.get(SETTINGS, None)).fixtures
    result = group.tear_down(request, seconds, lambda: services.output.follow(group.ranks))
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
    for outcome in result.outcomes:
        for name, value in outcome.properties:
            if (name, value) not in item.user_properties:
                item.user_properties.append((name, value))
    for warning in reports.distinct_warnings(result.outcomes):
        compat.record_warning(item, warning)
