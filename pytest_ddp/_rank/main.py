"""The two ways into a rank: a fork of the template, or a new interpreter that collects again."""

import importlib
import os
from collections.abc import Generator
from pathlib import Path
from time import time
from typing import NoReturn

import pytest

from pytest_ddp._compat import coverage, stdlib
from pytest_ddp._config.keys import IS_RANK
from pytest_ddp._process.fork_server import FDS_VARIABLE
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import Join
from pytest_ddp._protocol.streams import RankFds
from pytest_ddp._rank import takeover

_ITEMS = pytest.StashKey[dict[str, pytest.Item]]()

#: Options that would make a spawned rank write the controller's files, or leave tests out.
_OVERRIDES = {
    "numprocesses": 0, "dist": "no", "distload": False, "tx": [], "looponfail": False,
    "xmlpath": None, "report_log": None, "htmlpath": None, "pastebin": None, "debug": None,
    "log_file_mode": "a", "cacheclear": False, "lf": False, "stepwise": False,
    "stepwise_skip": False, "stepwise_reset": False, "usepdb": False, "trace": False,
    "maxfail": 0,
}  # fmt: skip


class _NewRank:
    """A process that has just become a rank, with its descriptors and its `Join`."""

    def __init__(self) -> None:
        self.fds = RankFds(*map(int, os.environ.pop(FDS_VARIABLE).split()))
        for fd in self.fds:
            os.set_inheritable(fd, False)
        self._out, self._err = os.dup(1), os.dup(2)
        takeover.enable_stack_dumps(self.fds)
        self.channel = Channel.from_fd(self.fds.requests)
        join = self.channel.receive()
        if not isinstance(join, Join):
            os._exit(1)
        self.join = join

    def work(self, config: pytest.Config, items: dict[str, pytest.Item]) -> NoReturn:
        """Take over the output of this copy of pytest, and answer requests until told to exit."""
        from pytest_ddp._rank import worker

        takeover.redirect(config, self.fds, self._out, self._err)
        worker.work(config, items, self.join, self.channel, self.fds)


def prepare_template(session: pytest.Session) -> None:
    """Do once, in the template, what each forked rank would otherwise repeat."""
    from pytest_ddp._observe.observer import prepare_for_forks
    from pytest_ddp._rank import worker

    prepare_for_forks()
    takeover.silence_reporting(session.config)
    session.config.stash[_ITEMS] = worker.index(session.items)
    if any("wandb_server" in getattr(item, "fixturenames", ()) for item in session.items):
        importlib.import_module("wandb")


def run_forked(session: pytest.Session) -> NoReturn:
    """Be a rank in a fork of the template."""
    stdlib.forget_exit_handlers()
    _NewRank().work(session.config, session.config.stash[_ITEMS])


class _Recollection:
    """A plugin that steers a spawned rank's pytest through collection, then takes over."""

    def __init__(self, new_rank: _NewRank) -> None:
        assert new_rank.join.recollect is not None
        self._new_rank = new_rank
        self._request = new_rank.join.recollect
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self._items: list[pytest.Item] = []
        self._errors: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        # pytest-cov starts here, and would erase the data that other ranks have written.
        early_config.known_args_namespace.cov_source = []
        early_config.stash[IS_RANK] = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update({k: v for k, v in _OVERRIDES.items() if k in config.option})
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

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        """Be a rank, in place of running the tests."""
        from pytest_ddp._rank import worker

        missing = self._files - {item.path for item in self._items}
        if self._errors and missing:
            self.give_up("could not collect the tests again", "\n".join(self._errors))
        takeover.silence_reporting(session.config)
        self._new_rank.work(session.config, worker.index([*self._items, *session.items]))

    def give_up(self, summary: str, details: str = "") -> NoReturn:
        """Tell the controller why this process cannot be a rank, and exit."""
        rank = self._new_rank.join.rank
        self._new_rank.channel.send(
            RankOutcome(rank, "failed", summary, details=details, at=time(), fatal=True)
        )
        os._exit(1)


def main() -> NoReturn:
    """Be a rank that collects again."""
    stdlib.forget_exit_handlers()
    coverage.stop_inherited()
    new_rank = _NewRank()
    recollection = _Recollection(new_rank)
    assert new_rank.join.recollect is not None
    # Pytest's header and its count of tests are of no use in a test's captured output.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    code = pytest.main(new_rank.join.recollect.args, plugins=[recollection])
    recollection.give_up(f"pytest ended with exit code {int(code)} before it ran a test")
