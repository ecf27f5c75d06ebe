"""Reporting what goes wrong in ranks when no test is running on them.

Plain pytest would die with such a process, or fail as it ends. Here it becomes one more error in
the teardown of the last test that ran on those ranks.
"""

from dataclasses import replace

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._pytest import reports
from pytest_ddp._pytest.output import Output
from pytest_ddp._run.group import RankGroup, RequestResult

_NOTE = "This happened after the test had ended. It was the last one to run on these ranks."


class LateFailures:
    """Keeps the reports until no test is in progress."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._reports: list[tuple[pytest.Item, pytest.TestReport]] = []

    def add(self, group: RankGroup, result: RequestResult) -> None:
        """Take note of a step that belongs to no test's phase."""
        item = group.history.latest
        if item is None:
            return
        out, err = self._output.collect(group.ranks)
        for warning in reports.distinct_warnings(result.outcomes):
            compat.record_warning(item, warning)
        if result.verdict.status == "failed":
            verdict = replace(result.verdict, notes=[*result.verdict.notes, _NOTE])
            report = reports.standalone_report(item, "teardown", verdict)
            texts = {"stdout": out, "stderr": err}
            report.sections += [(f"Captured {key} teardown", t) for key, t in texts.items() if t]
            self._reports.append((item, report))

    def log(self) -> None:
        """Hand the reports to pytest. Call it between tests."""
        while self._reports:
            item, report = self._reports.pop(0)
            if hasattr(item.config, "workerinput"):
                # xdist takes a test's reports only while that test is running.
                failure = pytest.CollectReport(item.nodeid, "failed", report.longreprtext, [])
                item.config.hook.pytest_collectreport(report=failure)
            else:
                item.ihook.pytest_runtest_logreport(report=report)
