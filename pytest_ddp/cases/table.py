"""The closing table: a row for each case on each release."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

import pytest

from pytest_ddp.cases.declaration import Declaration, installed
from pytest_ddp.cases.handle import NOT_SEEN, PROPERTY, SEEN
from pytest_ddp.core.text import first_line, table

#: The attribute of a report that holds its rows. They are plain data, which xdist carries.
ROWS = "ddp_case_rows"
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
        self.seen = list(dict.fromkeys(self.seen + other.seen))
        self.failed = list(dict.fromkeys(self.failed + other.failed))
        self.skipped = list(dict.fromkeys(self.skipped + other.skipped))


def attach(report: pytest.TestReport, item: pytest.Item, case: Declaration) -> None:
    version = installed(case.package)
    status = case.status(version) if version else ""
    row = Row(case.name, case.report, case.package, str(version or ""), status)
    row.seen = [str(value) for name, value in item.user_properties if name == PROPERTY]
    setattr(report, ROWS, [asdict(row)])


def rows_of(report: pytest.TestReport) -> list[Row]:
    """The report's rows with its outcome, which is final only now."""
    rows = [Row(**data) for data in getattr(report, ROWS, ())]
    for row in rows:
        if report.failed:
            row.failed = [report.nodeid.rpartition("::")[2]]
        elif report.skipped:
            row.skipped = [first_line(_reason(report))]
    return rows


def merged(rows: Iterable[Row]) -> list[Row]:
    found: dict[tuple[str, ...], Row] = {}
    for row in rows:
        found.setdefault((row.name, row.report, row.package, row.version), row).absorb(row)
    return [found[key] for key in sorted(found)]


def render(rows: Iterable[Row], *, links: bool) -> list[str]:
    columns = 4 if links else 3
    cells = [
        (row.name, f"{row.package} {row.version or '-'}", row.result, row.report)[:columns]
        for row in merged(rows)
    ]
    return table(("case", "version", "result", "report")[:columns], cells).splitlines()


def _reason(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return f"xfail {getattr(report, 'wasxfail', '')}"
