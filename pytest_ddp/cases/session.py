"""The plugin of a run that has regression cases."""

from collections.abc import Generator, Iterable
from pathlib import Path

import pytest

from pytest_ddp.cases import table
from pytest_ddp.cases.declaration import Declaration, declared, installed
from pytest_ddp.core.settings import SettingError


def settle(items: Iterable[pytest.Item]) -> list[str]:
    """Check the declarations, and skip the cases whose package is absent. Returns the problems."""
    problems: dict[str, str] = {}
    named: dict[tuple[Path, str], Declaration] = {}
    for item in items:
        try:
            _settle(item, named)
        except SettingError as error:
            problems.setdefault(str(error), f"{item.nodeid}: ddp_case marker: {error}")
    return list(problems.values())


def _settle(item: pytest.Item, named: dict[tuple[Path, str], Declaration]) -> None:
    case = declared(item)
    if case is None:
        return
    if named.setdefault((item.path, case.name), case) != case:
        raise SettingError(f"two cases in this file are called {case.name!r}; give each a name=")
    if installed(case.package) is None:
        item.add_marker(pytest.mark.skip(reason=f"{case.package} is not installed"))


class CaseSession:
    def __init__(self) -> None:
        self._rows: list[table.Row] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (case := declared(item)) is not None:
            table.attach(report, item, case)
        return report

    def record(self, report: pytest.TestReport) -> None:
        self._rows.extend(table.rows_of(report))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        yield
        if self._rows:
            terminalreporter.write_sep("=", "regression cases")
            for line in table.render(self._rows, links=terminalreporter.verbosity > 0):
                terminalreporter.write_line(line)
