"""The closing table: a row for each case on each release."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

import pytest
from packaging.version import Version

from pytest_ddp._cases.declaration import Declaration, installed
from pytest_ddp._cases.handle import NOT_SEEN, PROPERTY, SEEN
from pytest_ddp._common.text import first_line, table

#: The attribute of a report that holds its rows. They are plain data, which xdist carries.
ROWS = "ddp_case_rows"
#: On a test that stands for an old release.
FOUND = pytest.StashKey[list["Row"]]()
_WITHOUT_THE_BUG = {
    "fixed": "fixed",
    "older": "not affected",
    "newer": "fixed (not yet declared so)",
}


@dataclass
class Row:
    name: str
    report: str
    package: str
    #: Empty if the package is absent.
    version: str
    status: str
    seen: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    #: Lines for below the table.
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        if self.failed:
            if self.status == "fixed" and SEEN in self.seen:
                return "FAILED: the bug is back"
            if self.status == "affected" and NOT_SEEN in self.seen:
                return "FAILED: did not reproduce"
            more = f" and {len(self.failed) - 1} more" * (len(self.failed) > 1)
            return f"FAILED: {self.failed[0]}{more}"
        if SEEN in self.seen:
            return "reproduces"
        if self.seen and self.status in _WITHOUT_THE_BUG:
            return _WITHOUT_THE_BUG[self.status]
        return f"skipped: {self.skipped[0] if self.skipped else 'no test replayed the bug'}"

    def absorb(self, other: "Row") -> None:
        for name in ("seen", "failed", "skipped", "notes"):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(other, name))))


def blank_row(case: Declaration, version: Version | None) -> Row:
    status = case.status(version) if version else ""
    return Row(case.name, case.report, case.package, str(version or ""), status)


def row_for(item: pytest.Item, case: Declaration) -> Row:
    row = blank_row(case, installed(case.package))
    row.seen = [str(value) for name, value in item.user_properties if name == PROPERTY]
    return row


def attach(report: pytest.TestReport, rows: Iterable[Row]) -> None:
    setattr(report, ROWS, [asdict(row) for row in rows])


def rows_of(report: pytest.TestReport) -> list[Row]:
    """The report's rows with its outcome, which is final only now."""
    if str(report.outcome) == "rerun":
        return []
    rows = [Row(**data) for data in getattr(report, ROWS, ())]
    # The rows from an old release know which of them failed, if its tests ran at all.
    blame = report.failed and not any(row.failed for row in rows)
    for row in rows:
        if blame:
            row.failed = [report.nodeid.partition("::")[2]]
        elif report.skipped and not row.skipped:
            row.skipped = [first_line(_reason(report))]
    return rows


def merged(rows: Iterable[Row]) -> list[Row]:
    found: dict[tuple[str, str, str, Version], Row] = {}
    for row in rows:
        key = row.name, row.report, row.package, Version(row.version or "0")
        found.setdefault(key, replace(row)).absorb(row)
    return [found[key] for key in sorted(found)]


def render(rows: Iterable[Row], *, links: bool) -> list[str]:
    rows, columns = merged(rows), 4 if links else 3
    cells = [
        (row.name, f"{row.package} {row.version or '-'}", row.result, row.report)[:columns]
        for row in rows
    ]
    lines = table(("case", "version", "result", "report")[:columns], cells).splitlines()
    return lines + list(dict.fromkeys(note for row in rows for note in row.notes))


def _reason(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return f"xfail {getattr(report, 'wasxfail', '')}"
