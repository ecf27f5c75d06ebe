"""Running a test's mock server in the pytest process, and adding what it saw to the report."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from warnings import WarningMessage

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import WANDB_URL
from pytest_ddp._wandb.handle import WandbServer, runs_table
from pytest_ddp._wandb.server.transport import MockServer


@contextmanager
def hosted(item: pytest.Item) -> Iterator[str]:
    """Run a new mock server for `item` during the block, and yield its URL."""
    server, reporter = MockServer(), _ServerReporter()
    item.stash[WANDB_URL] = server.url
    item.config.pluginmanager.register(reporter)
    try:
        yield server.url
    finally:
        item.config.pluginmanager.unregister(reporter)
        del item.stash[WANDB_URL]
        server.stop()


class _ServerReporter:
    """A pytest plugin that lists lost and unanswered requests, and a failed test's runs."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if WANDB_URL not in item.stash or not (report.when == "call" or report.failed):
            return report
        server = WandbServer(item.stash[WANDB_URL])
        lines, unanswered = [runs_table(server.runs)] if report.failed else [], server.unanswered
        lines += [f"lost: {entry}" for entry in server.lost_requests]
        lines += [f"unanswered: {entry}" for entry in unanswered]
        if lines:
            report.sections.append(("wandb_server", "\n".join(lines)))
        if unanswered and report.passed:  # A pass shows no sections.
            text = "wandb_server did not answer " + "; ".join(unanswered[:5])
            path, line = str(item.path), (item.location[1] or 0) + 1
            compat.record_warning(item, WarningMessage(text, pytest.PytestWarning, path, line))
        return report
