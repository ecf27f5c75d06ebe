"""The closing table, which has a row for each case on each release.

A test's rows travel in its reports, so that they also come home from xdist's workers. `hooks`
registers this module as a plugin in a run that has cases.
"""

from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass, field, replace

import pytest
from packaging.version import Version

from pytest_ddp._cases.declaration import Declaration, declaration_of, installed_version
from pytest_ddp._cases.handle import NOT_REPRODUCED, OBSERVATION_PROPERTY, REPRODUCED
from pytest_ddp._common.text import first_line, table

#: The attribute of a report that holds its rows. They are plain data, which xdist carries.
_ROWS_ATTRIBUTE = "ddp_case_rows"
#: A `ReleaseItem` keeps the rows of its inner pytest under this key.
RELEASE_ROWS = pytest.StashKey[list["CaseRow"]]()
#: The result of a case whose bug did not show, by the status of the release.
_RESULTS_WITHOUT_THE_BUG = {
    "fixed": "fixed",
    "older": "not affected",
    "newer": "fixed (not yet declared so)",
}


@dataclass
class CaseRow:
    """What is known of one case on one release. Each report has a part, and those are merged."""

    name: str
    report: str
    package: str
    #: Empty if the package is absent.
    version: str
    #: The declaration's `Status` for this version; empty if the package is absent.
    status: str
    #: What the case's blocks saw: `REPRODUCED`, `NOT_REPRODUCED`, or both.
    observations: list[str] = field(default_factory=list)
    #: The names of the tests that failed.
    failed: list[str] = field(default_factory=list)
    #: The reasons for which tests were skipped.
    skipped: list[str] = field(default_factory=list)
    #: Lines to print below the table.
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        """The text of the "result" column."""
        if self.failed:
            if self.status == "fixed" and REPRODUCED in self.observations:
                return "FAILED: the bug is back"
            if self.status == "affected" and NOT_REPRODUCED in self.observations:
                return "FAILED: did not reproduce"
            more = f" and {len(self.failed) - 1} more" if len(self.failed) > 1 else ""
            return f"FAILED: {self.failed[0]}{more}"
        if REPRODUCED in self.observations:
            return "reproduces"
        if self.observations and self.status in _RESULTS_WITHOUT_THE_BUG:
            return _RESULTS_WITHOUT_THE_BUG[self.status]
        return f"skipped: {self.skipped[0] if self.skipped else 'no test replayed the bug'}"

    def merge_in(self, other: "CaseRow") -> None:
        """Add the entries of another row for the same case and release, without repeats."""
        for name in ("observations", "failed", "skipped", "notes"):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(other, name))))


def blank_row(case: Declaration, version: Version | None) -> CaseRow:
    """Return the row of a case on a release, before any test has run."""
    status = case.status(version) if version else ""
    return CaseRow(case.name, case.report, case.package, str(version or ""), status)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attach the table's rows to the report of a case, or of an old release."""
    report = yield
    rows = item.stash.get(RELEASE_ROWS, []) if report.when == "call" else []
    if (case := declaration_of(item)) is not None:
        seen = [str(value) for key, value in item.user_properties if key == OBSERVATION_PROPERTY]
        rows = [replace(blank_row(case, installed_version(case.package)), observations=seen)]
    if rows:
        setattr(report, _ROWS_ATTRIBUTE, [asdict(row) for row in rows])
    return report


def rows_of(report: pytest.TestReport) -> list[CaseRow]:
    """Return a report's rows, with its failure or its skip filled in.

    The outcome is not final when the rows are attached, since other plugins may still change it. An
    attempt that pytest-rerunfailures is going to repeat has no rows.
    """
    if str(report.outcome) == "rerun":
        return []
    rows = [CaseRow(**data) for data in getattr(report, _ROWS_ATTRIBUTE, ())]
    # The rows of an old release already name their failed tests, unless those never ran.
    blame_this_test = report.failed and not any(row.failed for row in rows)
    for row in rows:
        if blame_this_test:
            row.failed = [report.nodeid.partition("::")[2]]
        elif report.skipped and not row.skipped:
            row.skipped = [first_line(_skip_reason(report))]
    return rows


def merged(rows: Iterable[CaseRow]) -> list[CaseRow]:
    """Combine the rows of each case and release into one, and sort them by case and version."""
    found: dict[tuple[str, str, str, Version], CaseRow] = {}
    for row in rows:
        key = row.name, row.report, row.package, Version(row.version or "0")
        found.setdefault(key, replace(row)).merge_in(row)
    return [found[key] for key in sorted(found)]


def render(rows: Iterable[CaseRow], *, links: bool) -> list[str]:
    """Return the lines of the table, and then its notes. `links` adds the bug reports' URLs."""
    rows = merged(rows)
    columns = 4 if links else 3
    cells = [
        (row.name, f"{row.package} {row.version or '-'}", row.result, row.report)[:columns]
        for row in rows
    ]
    lines = table(("case", "version", "result", "report")[:columns], cells).splitlines()
    return lines + list(dict.fromkeys(note for row in rows for note in row.notes))


def _skip_reason(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return f"xfail {getattr(report, 'wasxfail', '')}"
