"""Running a test's service in the pytest process, and adding what it saw to the report."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from warnings import WarningMessage

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import WANDB_URL
from pytest_ddp._wandb.handle import WandbServer, control
from pytest_ddp._wandb.records import runs_table
from pytest_ddp._wandb.server.transport import MockServer


@contextmanager
def hosted(item: pytest.Item) -> Iterator[str]:
    service, reporter = MockServer(), _Reporter(item)
    item.stash[WANDB_URL] = service.url
    item.config.pluginmanager.register(reporter)
    try:
        yield service.url
    finally:
        item.config.pluginmanager.unregister(reporter)
        del item.stash[WANDB_URL]
        service.stop()


class _Reporter:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" or report.failed:
            self._add_to(report)
        return report

    def _add_to(self, report: pytest.TestReport) -> None:
        url = self._item.stash[WANDB_URL]
        problems = control(url, "GET", "problems")
        lines = [runs_table(WandbServer(url).runs)] if report.failed else []
        lines += [f"lost: {entry}" for entry in problems["lost"]]
        lines += [f"unanswered: {entry}" for entry in problems["unanswered"] + problems["nulls"]]
        if lines:
            report.sections.append(("wandb_server", "\n".join(lines)))
        if problems["unanswered"] and report.passed:
            text = "wandb_server did not answer " + "; ".join(problems["unanswered"][:5])
            path, line = str(self._item.path), (self._item.location[1] or 0) + 1
            compat.record_warning(
                self._item, WarningMessage(text, pytest.PytestWarning, path, line)
            )
