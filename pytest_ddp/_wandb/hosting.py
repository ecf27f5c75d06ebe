"""This module runs a test's server in the pytest process, and adds what it saw to the report."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from warnings import WarningMessage

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import WANDB_URL
from pytest_ddp._wandb.handle import WandbServer, send_command
from pytest_ddp._wandb.records import runs_table
from pytest_ddp._wandb.server.transport import MockServer


@contextmanager
def hosted(item: pytest.Item) -> Iterator[str]:
    """Run a new mock server for `item` during the block, and yield its URL."""
    server, reporter = MockServer(), _ReportPlugin(item)
    item.stash[WANDB_URL] = server.url
    item.config.pluginmanager.register(reporter)
    try:
        yield server.url
    finally:
        item.config.pluginmanager.unregister(reporter)
        del item.stash[WANDB_URL]
        server.stop()


class _ReportPlugin:
    """A pytest plugin that adds a section on the server to the reports of one test."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" or report.failed:
            self._add_to(report)
        return report

    def _add_to(self, report: pytest.TestReport) -> None:
        """List the lost and unanswered requests and, if the test failed, the runs."""
        url = self._item.stash[WANDB_URL]
        problems = send_command(url, "GET", "problems")
        lines = [runs_table(WandbServer(url).runs)] if report.failed else []
        lines += [f"lost: {entry}" for entry in problems["lost"]]
        lines += [f"unanswered: {entry}" for entry in problems["unanswered"]]
        if lines:
            report.sections.append(("wandb_server", "\n".join(lines)))
        if problems["unanswered"] and report.passed:
            self._warn(problems["unanswered"])

    def _warn(self, unanswered: list[str]) -> None:
        """Name the first unanswered requests in a warning, since a pass shows no sections."""
        text = "wandb_server did not answer " + "; ".join(unanswered[:5])
        path, line = str(self._item.path), (self._item.location[1] or 0) + 1
        compat.record_warning(self._item, WarningMessage(text, pytest.PytestWarning, path, line))
