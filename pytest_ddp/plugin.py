"""The entry point: the hooks of every pytest run. It imports no torch, wandb or Hypothesis."""

import sys
import threading
from collections.abc import Generator
from typing import Any

import pytest

from pytest_ddp import _roles
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config import markers, options
from pytest_ddp._config.keys import CONTEXT, CURRENT_ITEM, EARLY_THREADS, IS_RANK, LAUNCH, SETTINGS

pytest_plugins = ["pytest_ddp.fixtures", "pytest_ddp._cases.hooks"]

_HEADERS = pytest.StashKey[list[str]]()
_LAUNCHED = "ddp-launched"
_XDIST_LAUNCHED = (
    "{} has started this pytest several times, and xdist would start more in each; leave -n out, "
    "or pass --ddp-launcher=none"
)
_EARLY_THREADS = threading.enumerate()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ddp(world_size=, backend=, device=, timeout=, fresh=, init=, env=, check_sync=, "
        "check_collectives=): run the test on several torch.distributed ranks",
    )
    options.read(config)
    config.stash[EARLY_THREADS] = _EARLY_THREADS
    under_xdist = hasattr(config, "workerinput") or config.getoption("dist", "no") != "no"
    if LAUNCH in config.stash and not under_xdist:
        from pytest_ddp._multinode.plugin import LaunchedSession

        config.pluginmanager.register(LaunchedSession(config, config.stash[LAUNCH]), _LAUNCHED)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Copy each test for every world size and backend, before `-k` and node ids select."""
    report = yield
    if report.passed:
        report.result[:] = markers.expand(report.result)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    """Give each test its settings, after other plugins have added their markers."""
    yield
    items[:] = markers.expand(items)
    problems = "\n".join(markers.settle(items))
    launched_worker = LAUNCH in config.stash and hasattr(config, "workerinput")
    if launched_worker and any(SETTINGS in item.stash for item in items):
        problems = _XDIST_LAUNCHED.format(config.stash[LAUNCH].launcher)
    if "hypothesis" in sys.modules:
        from pytest_ddp._hypothesis.tuning import tune_properties

        tune_properties(items)
    if problems and IS_RANK not in config.stash:
        items.clear()
        options.refuse(config, "ddp", problems)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Become the controller, if any test that will run needs ranks."""
    config = session.config
    launched = config.pluginmanager.get_plugin(_LAUNCHED)
    if launched is not None and launched.take_role(session):
        return
    will_run = not config.option.collectonly and (
        not session.testsfailed or config.option.continue_on_collection_errors
    )
    listing = config.option.showfixtures or config.option.show_fixtures_per_test
    wanted = any(SETTINGS in item.stash for item in session.items)
    if wanted and will_run and not listing and IS_RANK not in config.stash:
        _roles.start_controller(session)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> None:
    item.config.stash[CURRENT_ITEM] = item


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Add a hint to a test that failed in this process. A rank's comes with its outcome."""
    report = yield
    libraries = "torch" in sys.modules or "wandb" in sys.modules or SETTINGS in item.stash
    if report.failed and call.excinfo and libraries and CONTEXT not in item.config.stash:
        from pytest_ddp._analyze.hints import hint_for

        if hint := hint_for(call.excinfo.value):
            compat.add_to_failure(report, "pytest-ddp", hint)
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Fetch the header's lines from an xdist worker, since only the workers know them."""
    lines = node.config.stash.setdefault(_HEADERS, [])
    lines.extend(getattr(node, "workeroutput", {}).get("ddp_header", []))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if terminalreporter.verbosity >= 0:
        for line in dict.fromkeys(terminalreporter.config.stash.get(_HEADERS, [])):
            terminalreporter.write_line(line)
