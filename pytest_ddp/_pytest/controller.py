"""The controller's hooks. Pytest's own protocol runs every test, so other plugins see no change."""

import re
from collections.abc import Generator
from typing import Any

import pytest

from pytest_ddp._compat import plugins
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import (
    CURRENT_ITEM,
    IS_PLACEHOLDER,
    NODES,
    ON_RANKS,
    OPTIONS,
    SETTINGS,
    SUMMARY_LINES,
)
from pytest_ddp._config.settings import Settings
from pytest_ddp._gpu.placement import Placement
from pytest_ddp._multinode.cluster import Cluster
from pytest_ddp._protocol.requests import Teardown
from pytest_ddp._protocol.verdict import Verdict
from pytest_ddp._pytest import remote, reports
from pytest_ddp._pytest.check_log import CheckLog
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._pytest.pool import Pool
from pytest_ddp._pytest.prompts import HAD_POST_MORTEM
from pytest_ddp._pytest.remote import VERDICT, RemoteTest

_ABOUT_GPUS = re.compile("gpu|cuda|nccl|accelerator", re.IGNORECASE)


class Controller:
    """The plugin of the pytest process. It hands the phases of a ddp test over to ranks."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._pool = Pool(session)
        self._hosts = self._pool.hosts
        self.sources = self._hosts.sources
        self.driver = Driver(session.config, self._pool)
        self._running: RemoteTest | None = None
        self._next_settings: Settings | None = None
        self._header: list[str] = []

    def start(self, cluster: Cluster | None) -> None:
        """Take the launcher's processes into use, and write the header. The template must run."""
        config = self._session.config
        self._hosts.cluster = cluster
        config.stash[NODES] = cluster.hosts if cluster else ()
        self._header = [f"ddp: {cluster.description}"] if cluster else []
        self._header += [
            f"ddp: world size {', '.join(map(str, sorted(sizes)))}, {where}"
            for where, sizes in self._sizes_by_placement().items()
        ]
        getattr(config, "workeroutput", {})["ddp_header"] = self._header

    def pytest_report_collectionfinish(self, config: pytest.Config) -> list[str]:
        return self._header if config.get_verbosity() >= 0 else []

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Keep the time of a ddp test in pytest-timeout's place, to show the ranks' stacks."""
        return True if item.stash.get(ON_RANKS, False) else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        on_ranks = nextitem is not None and nextitem.stash.get(ON_RANKS, False)
        self._next_settings = nextitem.stash[SETTINGS] if nextitem and on_ranks else None
        try:
            return (yield)
        finally:
            if item.stash.get(ON_RANKS, False):
                compat.restore_phases(item)
                plugins.keep_snapshots(item)
            CheckLog.forget(item)
            self._pool.log_late_failures()

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_unforked(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        """Keep pytest-forked from forking the controller. The test gets new ranks instead."""
        if SETTINGS in item.stash and plugins.is_forked(item):
            item.config.stash[CURRENT_ITEM] = item
            return compat.run_plain_protocol(item, nextitem)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if IS_PLACEHOLDER in item.stash:
            return
        CheckLog.forget(item)  # A test may be run again.
        if SETTINGS in item.stash and item.get_closest_marker("skipif"):
            self._hosts.require_any_gpu(item.stash[SETTINGS], driven=not item.stash[ON_RANKS])
        if item.stash.get(ON_RANKS, False):
            if self._hosts.ranks_apply_marks(item.stash[SETTINGS]):
                compat.hide_marks(item, ("skip", "skipif", "xfail"))
            alike = self._next_settings == item.stash[SETTINGS]
            self._running = RemoteTest(item, self._pool, next_is_alike=alike)
            compat.replace_phases(item, self._running.setup, self._running.call)
        else:
            self._pool.await_exits()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Keep what a wider fixture's calls have checked for all the tests that take it."""
        __tracebackhide__ = True
        item = request.config.stash.get(CURRENT_ITEM, None)
        # One that `getfixturevalue` asks for has no known tests but this one.
        is_declared = fixturedef.argname in getattr(item, "fixturenames", ())
        if item is None or request.scope == "function" or not is_declared:
            return (yield)
        with CheckLog.of_fixture(item, fixturedef, request):
            return (yield)

    def pytest_fixture_post_finalizer(self, fixturedef: "pytest.FixtureDef[Any]") -> None:
        CheckLog.forget_fixture(self._session.config, fixturedef)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """Fail a test that has passed without a check or a feature that it asked for."""
        __tracebackhide__ = True
        log = CheckLog.of(item)
        log.absorb_fixtures()
        yield
        log.judge()
        log.has_passed = True

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_with_checks(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Count the test for the summary, and let no failure hide a bug of the plugin's."""
        report, log = (yield), CheckLog.of(item)
        if call.when == "call":
            log.count_in(report)
        if (
            report.skipped
            and SETTINGS in item.stash
            and item.config.stash[OPTIONS].device != "virtual"
        ):
            _name_virtual_gpus(report)
        if report.failed and (bugs := log.take_bugs()):
            compat.add_to_failure(report, "pytest-ddp", bugs)
        return report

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
            for verdict in (verdict for verdict in verdicts if verdict.status == status):
                remote.conclude(item, verdict)
        if (log := CheckLog.of(item)).has_passed:
            log.judge()  # Again, for the calls that fixtures have made since.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> pytest.TestReport | None:
        """Write the report of a phase that ran on ranks from their verdict."""
        verdict = item.stash.get(VERDICT, None)
        if verdict is None:
            return None
        del item.stash[VERDICT]
        if verdict.status == "passed" and call.excinfo is not None:
            # The phase failed here and not on the ranks, which alone know the marker's `raises=`.
            if verdict.xfail and not verdict.xfail.covers_pytest_fail:
                compat.set_xfail_mark(item, None)
            return None
        return reports.make_report(item, call, verdict)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_without_pdb(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, object, object]:
        """Keep pytest's own post-mortem from a rank's failure: it has the controller's frames."""
        report = yield
        is_done = item.stash.get(ON_RANKS, False) or item.stash.get(HAD_POST_MORTEM, False)
        if is_done and item.config.getoption("usepdb", False):
            call.excinfo, item.stash[HAD_POST_MORTEM] = None, False
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except (KeyboardInterrupt, pytest.exit.Exception):
            self._pool.hurry()
            raise
        finally:
            # Ranks write their coverage as they exit, and pytest-cov reads it right after this.
            self._pool.close()
            self._pool.log_late_failures()
            if problem := self.sources.template_problem:
                line = f"ddp: ranks collected again each time ({problem})"
                self._header.append(line)  # An xdist worker sends this list on.
                self._session.config.stash.setdefault(SUMMARY_LINES, []).append(line)

    def pytest_unconfigure(self) -> None:
        self._pool.close()

    def _sizes_by_placement(self) -> dict[str, set[int]]:
        """Map each description of a backend and devices to the world sizes that will use it."""
        tests = [item.stash for item in self._session.items if SETTINGS in item.stash]
        sizes: dict[str, set[int]] = {}
        for settings, on_ranks in dict.fromkeys((test[SETTINGS], test[ON_RANKS]) for test in tests):
            where = _describe(self._hosts.place(settings, driven=not on_ranks), settings)
            where += f", ranks {self._hosts.describe_start(settings)}"
            sizes.setdefault(where, set()).add(settings.world_size)
        return sizes

    def _tear_down_ranks(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[Verdict]:
        """Tear down the test's own ranks, and the scopes of idle groups that end here."""
        running, self._running = self._running, None
        own = running.teardown(nextitem) if running else None
        verdicts = [*([own] if own else []), *self.driver.end_test()]
        if (cluster := self._hosts.cluster) and (losses := cluster.losses()):
            self._session.shouldfail = losses
        for group, keep in self._pool.lend_for_teardown(nextitem):
            verdicts.append(remote.tear_down(item, group, Teardown(keep), self._pool))
        if self._hosts.disks.in_use:
            self._pool.await_exits()
            self._hosts.disks.close()
        return verdicts


def _describe(placement: Placement, settings: Settings) -> str:
    if placement.obstacle:
        return f"cannot run ({placement.obstacle})"
    device = "virtual GPUs" if settings.device == "virtual" else "GPU" if placement.gpus else "CPU"
    text, layout = f"{placement.backend} on {device} ({placement.reason})", settings.layout
    if names := layout.node_names:
        nodes = zip(names, layout.ranks_per_node, strict=True)
        text += f", {len(names)} virtual nodes ({', '.join(f'{n} on {name}' for name, n in nodes)})"
        text += "" if layout.shared_disk else " with no shared disk"
    return text


def _name_virtual_gpus(report: pytest.TestReport) -> None:
    """Tell a test that has skipped for want of GPUs how it could run."""
    if isinstance(report.longrepr, tuple) and _ABOUT_GPUS.search(reason := report.longrepr[2]):
        report.longrepr = *report.longrepr[:2], f"{reason}; --ddp-device=virtual imitates GPUs"
