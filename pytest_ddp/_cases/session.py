"""The plugin of a run that has regression cases."""

from collections.abc import Generator
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from pytest_ddp._cases import table
from pytest_ddp._cases.declaration import declared, installed
from pytest_ddp._cases.releases.release import requirements, shim_sources
from pytest_ddp._config.settings import SettingError


def settle(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    """Check the declarations, and add the runs on old releases. Returns the problems."""
    problems: dict[str, str] = {}
    known: dict[tuple[Path, str], object] = {}
    for item in items:
        try:
            _settle(item, known)
        except SettingError as error:
            problems.setdefault(str(error), f"{item.nodeid}: ddp_case marker: {error}")
    if problems or config.getoption("ddp_release_job"):
        return list(problems.values())
    return _add_releases(config, items)


def _settle(item: pytest.Item, known: dict[tuple[Path, str], object]) -> None:
    case = declared(item)
    if case is None:
        return
    if known.setdefault((item.path, f"case {case.name}"), case) != case:
        raise SettingError(f"two cases in this file are called {case.name!r}; give each a name=")
    for release in case.releases:
        pin = f"{case.package}=={release.version}"
        if (item.path, pin) not in known:
            requirements(release)
            shim_sources(release)
        if known.setdefault((item.path, pin), release) != release:
            raise SettingError(f"this file names {pin} with different needs or shims; share one")
    if installed(case.package) is None:
        item.add_marker(pytest.mark.skip(reason=f"{case.package} is not installed"))


def _add_releases(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    only = config.getoption("ddp_only_release")
    if not (only or config.getoption("ddp_releases") or config.getini("ddp_releases")):
        return []
    from pytest_ddp._cases.releases.item import release_items

    named = release_items(items)
    for pattern in only:
        if not any(fnmatchcase(item.name, pattern) for item in named):
            listed = ", ".join(dict.fromkeys(item.name for item in named)) or "none"
            return [f"--ddp-only-release={pattern} matches no release; the tests name {listed}"]
    if only:
        config.hook.pytest_deselected(items=list(items))
        items[:] = [item for item in named if any(fnmatchcase(item.name, p) for p in only)]
    else:
        items.extend(named)
    return []


class CaseSession:
    def __init__(self) -> None:
        self._rows: list[table.Row] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (case := declared(item)) is not None:
            table.attach(report, [table.row_for(item, case)])
        elif table.FOUND in item.stash and report.when == "call":
            table.attach(report, item.stash[table.FOUND])
        return report

    def record(self, report: pytest.TestReport) -> None:
        self._rows.extend(table.rows_of(report))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        yield
        if self._rows and not terminalreporter.config.getoption("ddp_release_job"):
            terminalreporter.write_sep("=", "regression cases")
            for line in table.render(self._rows, links=terminalreporter.verbosity > 0):
                terminalreporter.write_line(line)
