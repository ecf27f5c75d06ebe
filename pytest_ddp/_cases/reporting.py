"""This module carries the cases' results in their test reports, and prints the closing table."""

from collections.abc import Generator

import pytest

from pytest_ddp._cases import table
from pytest_ddp._cases.declaration import declaration_of


class CaseReporter:
    """A pytest plugin that is registered only in a run that has regression cases."""

    def __init__(self) -> None:
        self._rows: list[table.Row] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Attach the table's rows to the report of a case, or of an old release."""
        report = yield
        if (case := declaration_of(item)) is not None:
            table.attach(report, [table.row_for(item, case)])
        elif table.RELEASE_ROWS in item.stash and report.when == "call":
            table.attach(report, item.stash[table.RELEASE_ROWS])
        return report

    def record(self, report: pytest.TestReport) -> None:
        """Keep a report's rows for the table."""
        self._rows.extend(table.rows_of(report))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: "pytest.TerminalReporter"
    ) -> Generator[None]:
        """Print the table after all other summaries. An inner pytest leaves it to the outer."""
        yield
        if self._rows and not terminalreporter.config.getoption("ddp_release_job"):
            terminalreporter.write_sep("=", "regression cases")
            for line in table.render(self._rows, links=terminalreporter.verbosity > 0):
                terminalreporter.write_line(line)
