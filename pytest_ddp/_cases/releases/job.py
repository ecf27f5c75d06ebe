"""In the inner pytest, this module runs the tests of a `Job`, and writes down their rows.

The two pytests talk through two JSON files: the job, and the findings beside it.
"""

import json
import os
from collections.abc import Generator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest
from packaging.version import Version

from pytest_ddp._cases import table
from pytest_ddp._cases.declaration import installed_version
from pytest_ddp._cases.releases.supervisor import IN_NAMESPACE
from pytest_ddp._common.text import first_line
from pytest_ddp._config.keys import item_key

_NO_NAMESPACE_NOTE = (
    "This system grants no network namespace: old releases were kept to loopback only by a guard "
    "on Python's sockets and by proxy variables, both of which native code can ignore."
)


@dataclass(frozen=True)
class Job:
    """The tests that the outer pytest wants run, and the release that they must run on."""

    package: str
    version: str
    file: str
    #: The `item_key` of each test to run.
    tests: list[str]


@dataclass(frozen=True)
class Findings:
    """The results that the inner pytest hands back."""

    rows: list[table.Row] = field(default_factory=list)
    #: One line for each test that failed.
    failures: list[str] = field(default_factory=list)


def write_job(path: Path, job: Job) -> None:
    path.write_text(json.dumps(asdict(job)))


def read_findings(job_path: Path) -> Findings:
    """Return the findings of a job, which are empty if the inner pytest wrote none."""
    try:
        data = json.loads(job_path.with_suffix(".findings").read_text())
    except (OSError, ValueError):
        return Findings()
    return Findings(**data | {"rows": [table.Row(**row) for row in data["rows"]]})


class JobPlugin:
    """A pytest plugin that limits the inner pytest to one job, and records its findings."""

    def __init__(self, config: pytest.Config, path: Path) -> None:
        self._path = path
        self._job = job = Job(**json.loads(path.read_text()))
        self._findings = Findings()
        if (found := installed_version(job.package)) != Version(job.version):
            raise pytest.UsageError(
                f"{job.package} {found} hides the wanted release {job.version}, by coming earlier "
                "on sys.path; take its folder out of pytest's pythonpath"
            )
        config.args[:] = [job.file]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Keep exactly the job's tests, after every other plugin has changed the list."""
        yield
        found = {item_key(item): item for item in items}
        if missing := [test for test in self._job.tests if test not in found]:
            self._findings.failures.append(
                f"{missing[0]} was not collected on this release; a test needs the same name and "
                "parameters on every release"
            )
        items[:] = [found[test] for test in self._job.tests if test in found]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for row in table.rows_of(report):
            row.notes = [] if IN_NAMESPACE in os.environ else [_NO_NAMESPACE_NOTE]
            self._findings.rows.append(row)
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = first_line(crash.message if crash else report.longreprtext)
            self._findings.failures.append(f"{report.nodeid.partition('::')[2]}: {message}")

    def pytest_sessionfinish(self) -> None:
        self._path.with_suffix(".findings").write_text(json.dumps(asdict(self._findings)))
