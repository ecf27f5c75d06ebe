"""The options, the marker and the fixture of regression cases.

Every pytest run loads this module, so it imports the rest of the package only when a run needs it.
"""

import argparse
import importlib.util
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ddp._common import cautions
from pytest_ddp._compat.pytest import skip_of_the_test
from pytest_ddp._config.keys import IS_RANK, MISSING_PACKAGE
from pytest_ddp._config.options import refuse

if TYPE_CHECKING:
    from pytest_ddp._cases.handle import RegressionCase
    from pytest_ddp._cases.table import CaseRow

_SHIPPED_CASES = Path(__file__).parents[1] / "regressions"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ddp")
    text = "run on the matching old releases and nothing else: 'wandb==0.8.25', 'wandb*' or '*'"
    group.addoption("--ddp-only-release", metavar="PATTERN", action="append", default=[], help=text)
    # For internal use: it marks the inner pytest that runs on an old release.
    group.addoption("--ddp-release-job", type=Path, help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ddp_case(report=, package=, affected=, fixed=, name=, releases=): "
        "the test replays a reported bug, or shows its remedy",
    )
    config.pluginmanager.register(_CaseSummary())
    if (job := config.getoption("ddp_release_job")) and IS_RANK not in config.stash:
        from pytest_ddp._cases.releases.item import InnerSession

        config.pluginmanager.register(InnerSession(config, job))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Check the selected cases and add their old releases, or end the run with a usage error."""
    has_cases = any(item.get_closest_marker("ddp_case") for item in items)
    if IS_RANK in config.stash or not (has_cases or config.getoption("ddp_only_release")):
        return
    from pytest_ddp._cases import table
    from pytest_ddp._cases.collection import prepare_cases

    if not config.pluginmanager.is_registered(table):
        config.pluginmanager.register(table)
    if problems := "\n".join(prepare_cases(config, items)):
        items.clear()
        refuse(config, "ddp_case", problems)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Skip the shipped cases that import wandb if it is missing, so that the others still run."""
    report = yield
    is_shipped = report.failed and collector.path.parent == _SHIPPED_CASES
    if is_shipped and importlib.util.find_spec("wandb") is None and "wandb" in report.longreprtext:
        reason = "Skipped: wandb is not installed"
        return pytest.CollectReport(report.nodeid, "skipped", (str(collector.path), 1, reason), [])
    return report


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Skip a case whose package is missing, with a warning: its name may be misspelt."""
    __tracebackhide__ = True
    if package := item.stash.get(MISSING_PACKAGE, ""):
        cautions.issue(
            f"no package is installed under the name {package!r}, so its regression case does not "
            "run; install it, or give package= the name that pip knows it by"
        )
        raise skip_of_the_test(f"{package} is not installed")


@pytest.fixture(scope="session")
def ddp_case(pytestconfig: pytest.Config) -> "RegressionCase":
    """The test's regression case: .reproduces(error, match=...), .version_is(range)."""
    from pytest_ddp._cases.handle import RegressionCase

    return RegressionCase(pytestconfig)


class _CaseSummary:
    """A pytest plugin that prints the closing table, if any report has rows for it.

    xdist's controller collects nothing, so it learns of cases from the reports alone.
    """

    def __init__(self) -> None:
        self._rows: list[CaseRow] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "ddp_case_rows"):
            from pytest_ddp._cases.table import rows_of

            self._rows += rows_of(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: "pytest.TerminalReporter"
    ) -> Generator[None]:
        """Print the table after all other summaries. An inner pytest leaves it to the outer."""
        yield
        if self._rows and not terminalreporter.config.getoption("ddp_release_job"):
            from pytest_ddp._cases.table import render

            terminalreporter.write_sep("=", "regression cases")
            for line in render(self._rows, links=terminalreporter.verbosity > 0):
                terminalreporter.write_line(line)
