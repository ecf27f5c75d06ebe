"""Collecting the controller's tests again, in a process that has imported none of them."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_ddp._common import modules
from pytest_ddp._common.environment import update_environ
from pytest_ddp._common.unpatched import os
from pytest_ddp._config.keys import COLLECTED, IS_RANK
from pytest_ddp._protocol.requests import Recollect
from pytest_ddp._rank.collected import CollectedTests

#: Options that would make this pytest write the controller's files, or leave tests out.
_OVERRIDES = {
    "numprocesses": 0, "dist": "no", "distload": False, "tx": [], "looponfail": False,
    "xmlpath": None, "report_log": None, "htmlpath": None, "pastebin": None, "debug": None,
    "log_file_mode": "a", "cacheclear": False, "lf": False, "stepwise": False,
    "stepwise_skip": False, "stepwise_reset": False, "usepdb": False,
    "maxfail": 0,
}  # fmt: skip

TakeOver = Callable[[pytest.Session, CollectedTests], NoReturn]


def collect_again(request: Recollect, take_over: TakeOver) -> str:
    """Run pytest, and call `take_over` in place of its tests. Return why that did not happen."""
    if request.start is not None:
        update_environ(request.start.variables)
        modules.apply_seeds(request.start.seeds)
    # Pytest's header and its count of tests are of no use in a test's captured output.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    code = pytest.main(request.args, plugins=[_Recollection(request, take_over)])
    return f"pytest ended with exit code {int(code)} before it ran a test"


class _Recollection:
    """A plugin that steers pytest through collection."""

    def __init__(self, request: Recollect, take_over: TakeOver) -> None:
        self._request = request
        self._take_over = take_over
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self._errors: dict[str, str] = {}
        self._skips: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        # pytest-cov starts here, and would erase the data that other ranks have written.
        early_config.known_args_namespace.cov_source = []
        early_config.stash[IS_RANK] = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        overrides = _OVERRIDES | self._request.options
        vars(config.option).update({k: v for k, v in overrides.items() if k in config.option})
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        self._files = {session.config.rootpath / file for file in self._request.files}
        self._folders = {folder for file in self._files for folder in file.parents}
        if self._request.workerinput is not None:
            vars(session.config).update(workerinput=self._request.workerinput, workeroutput={})

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        wanted = collection_path in self._files or collection_path in self._folders
        return None if wanted or collection_path.name == "__init__.py" else True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors[report.fspath] = report.longreprtext
        elif isinstance(report.longrepr, tuple):
            self._skips[report.fspath] = report.longrepr[2].removeprefix("Skipped: ")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        items = [item for item in session.config.stash[COLLECTED] if item.path in self._files]
        tests = CollectedTests(items, own_collection=True)
        tests.errors, tests.skips = self._errors, self._skips
        if self._request.start is not None:
            tests.pair_with(self._request.start.tests)
        self._take_over(session, tests)
