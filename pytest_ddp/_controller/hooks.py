"""The controller's hooks. Pytest's own protocol runs every test, so other plugins see no change."""

from collections.abc import Generator
from typing import Any

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import ON_RANKS, SETTINGS
from pytest_ddp._controller import remote, reports
from pytest_ddp._controller.driver import Driver
from pytest_ddp._controller.remote import VERDICT, RemoteTest
from pytest_ddp._controller.services import PYTEST_TIMEOUT, Services, TimeLimit
from pytest_ddp._gpu.placement import Placement
from pytest_ddp._multinode.cluster import Cluster
from pytest_ddp._protocol.messages import Teardown
from pytest_ddp._protocol.verdict import Verdict


class Controller:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._services = Services(session)
        self.driver = Driver(self._services)
        self.sources = self._services.starter.sources
        self._running: RemoteTest | None = None
        self._header: list[str] = []

    def start(self, cluster: Cluster | None) -> None:
        """Once the template runs."""
        config, services = self._session.config, self._services
        services.starter.cluster = cluster
        sizes: dict[str, set[int]] = {}
        tests = [item for item in self._session.items if SETTINGS in item.stash]
        for settings, on_ranks in dict.fromkeys(
            (t.stash[SETTINGS], t.stash[ON_RANKS]) for t in tests
        ):
            where = _describe(services.place(settings, driven=not on_ranks))
            sizes.setdefault(where, set()).add(settings.world_size)
        self._header = [f"ddp: {cluster.description}"] if cluster else []
        self._header += [
            f"ddp: world size {', '.join(map(str, sorted(own)))}, {where}, "
            f"ranks {self.sources.description}"
            for where, own in sizes.items()
        ]
        if config.getoption("usepdb", False) or config.getoption("trace", False):
            self._header.append("ddp: the debugger cannot enter ranks; it serves other tests only")
        getattr(config, "workeroutput", {})["ddp_header"] = self._header

    def pytest_report_collectionfinish(self, config: pytest.Config) -> list[str]:
        return self._header if config.get_verbosity() >= 0 else []

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """The watchdog keeps the time instead: it can show the ranks' stacks."""
        item.stash[PYTEST_TIMEOUT] = TimeLimit(settings.timeout, not settings.func_only)
        return True if item.stash.get(ON_RANKS, False) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if SETTINGS in item.stash and item.get_closest_marker("skipif"):
            self._services.require_any_gpu(item.stash[SETTINGS], driven=not item.stash[ON_RANKS])
        if item.stash.get(ON_RANKS, False):
            self._running = RemoteTest(item, self._services)
            compat.replace_phases(item, self._running.setup, self._running.call)
        else:
            self._services.pool.await_exits()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        __tracebackhide__ = True
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException:
            self._tear_down_ranks(item, nextitem)
            raise
        verdicts = self._tear_down_ranks(item, nextitem)
        for status in ("failed", "xfailed", "skipped"):
            for verdict in (v for v in verdicts if v.status == status):
                remote.conclude(item, verdict)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> pytest.TestReport | None:
        verdict = item.stash.get(VERDICT, None)
        if verdict is None:
            return None
        del item.stash[VERDICT]
        if verdict.status == "passed" and call.excinfo is not None:
            return None  # Another plugin failed the phase.
        return reports.make_report(item, call, verdict)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_without_pdb(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, object, object]:
        report = yield
        if item.stash.get(ON_RANKS, False) and item.config.getoption("usepdb", False):
            call.excinfo = None  # The debugger would stop in the controller's frames.
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            # Ranks write their coverage as they exit, and pytest-cov reads it right after this.
            self._services.pool.close()

    def pytest_unconfigure(self) -> None:
        self._services.pool.close()

    def _tear_down_ranks(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[Verdict]:
        """Any test may be the last of a scope whose fixtures some idle group still holds."""
        running, self._running = self._running, None
        own = running.teardown(nextitem) if running else None
        self.driver.end_test()
        if (cluster := self._services.starter.cluster) and (losses := cluster.losses()):
            self._session.shouldfail = losses
        return ([own] if own else []) + [
            remote.tear_down(item, group, Teardown(keep), self._services)
            for group, keep in self._services.pool.to_unwind(
                nextitem.listchain() if nextitem else []
            )
        ]


def _describe(placement: Placement) -> str:
    if placement.obstacle:
        return f"cannot run ({placement.obstacle})"
    return f"{placement.backend} on {'GPU' if placement.gpus else 'CPU'} ({placement.reason})"
