"""The hooks for regression cases. Every pytest run loads this module; few need the others."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ddp._config.keys import IS_RANK
from pytest_ddp._config.options import refuse

if TYPE_CHECKING:
    from pytest_ddp._cases.handle import RegressionCase
    from pytest_ddp._cases.session import CaseSession

_SESSION = "ddp-cases"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ddp")
    text = "also run each regression case on the old releases that it names, installing them"
    group.addoption("--ddp-releases", action="store_true", help=text)
    parser.addini("ddp_releases", text, type="bool", default=False)
    text = "run on the matching old releases and nothing else: 'wandb==0.8.25', 'wandb*' or '*'"
    group.addoption("--ddp-only-release", metavar="PATTERN", action="append", default=[], help=text)
    text = "where old releases are installed (default: in pytest's cache)"
    group.addoption("--ddp-release-cache", metavar="FOLDER", help=text)
    parser.addini("ddp_release_cache", text)
    group.addoption("--ddp-release-job", type=Path, help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ddp_case(report=, package=, affected=, fixed=, name=, releases=): "
        "the test replays a reported bug, or shows its remedy",
    )
    config.pluginmanager.register(_Listener(config))
    if (job := config.getoption("ddp_release_job")) and IS_RANK not in config.stash:
        from pytest_ddp._cases.releases.job import JobRunner

        config.pluginmanager.register(JobRunner(config, job))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases = any(item.get_closest_marker("ddp_case") for item in items)
    if IS_RANK in config.stash or not (cases or config.getoption("ddp_only_release")):
        return
    from pytest_ddp._cases.session import settle

    _session(config)
    if problems := "\n".join(settle(config, items)):
        items.clear()
        refuse(config, "ddp_case", problems)


@pytest.fixture(scope="session")
def ddp_case(pytestconfig: pytest.Config) -> "RegressionCase":
    """The test's regression case: .reproduces(error, match=...), .version_is(range)."""
    from pytest_ddp._cases.handle import RegressionCase

    return RegressionCase(pytestconfig)


class _Listener:
    """xdist's controller collects nothing, and learns of cases from the reports alone."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "ddp_case_rows"):
            _session(self._config).record(report)


def _session(config: pytest.Config) -> "CaseSession":
    from pytest_ddp._cases.session import CaseSession

    session: CaseSession | None = config.pluginmanager.get_plugin(_SESSION)
    if session is None:
        config.pluginmanager.register(session := CaseSession(), _SESSION)
    return session
