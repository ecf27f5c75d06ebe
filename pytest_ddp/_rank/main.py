"""The ways into a rank that runs tests: a fork of a template, or a process that collects again.

Either holds a whole pytest, which is made quiet here, since the controller writes the reports.
"""

import atexit
import faulthandler
import importlib
import sys
import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from io import FileIO, TextIOWrapper
from typing import TYPE_CHECKING, NoReturn

import pytest

from pytest_ddp import _virtual
from pytest_ddp._common.environment import changes_since, update_environ
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._compat import coverage, exiting, notices
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import CONTROLLER_NAME
from pytest_ddp._process import fork_server
from pytest_ddp._process.fork_server import ForkServer
from pytest_ddp._protocol.channel import (
    STACK_SIGNAL,
    Channel,
    RankFds,
    take_descriptors,
)
from pytest_ddp._protocol.processes import BeTemplate, ForkServerReady
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import Join
from pytest_ddp._rank.collection import CollectedTests, collect_again
from pytest_ddp._sandbox import inside, wandb_account
from pytest_ddp._sandbox.originals import trying_out

if TYPE_CHECKING:
    from pytest_ddp._rank.worker import Worker

_TESTS = pytest.StashKey[CollectedTests]()
#: Plugins whose work the controller does for the whole test.
_CONTROLLERS_PLUGINS = (
    CONTROLLER_NAME, "timeout", "rerunfailures", "faulthandler", "pdbinvoke",
    "ddp-explorer", "ddp-launched", "_cov", "_cov_contexts",
)  # fmt: skip
#: Hooks by which plugins write reports, or talk to xdist.
_REPORTING_HOOKS = (
    "pytest_runtest_logreport",
    "pytest_runtest_logstart",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_exception_interact",
)


def prepare_template(session: pytest.Session, tests: CollectedTests | None = None) -> None:
    """Do once, in a template, what each forked rank would otherwise repeat."""
    from pytest_ddp._probe.observer import prepare_for_forks

    importlib.import_module("pytest_ddp._rank.worker")
    prepare_for_forks()
    silence_reporting(session.config)
    session.config.stash[_TESTS] = tests or CollectedTests(session.items)
    if any("wandb_server" in getattr(item, "fixturenames", ()) for item in session.items):
        with suppress(ImportError):  # The fixture says so, for the tests that need it.
            importlib.import_module("wandb")


def run_forked(session: pytest.Session) -> NoReturn:
    """Be a rank in a fork of a template."""
    exiting.forget_inherited()
    _virtual.start()
    fds, channel = take_descriptors()
    _NewRank(fds, channel, channel.receive()).work(session, session.config.stash[_TESTS])


def main() -> NoReturn:
    """Collect again, and then be a rank or the template of one."""
    exiting.forget_inherited()
    coverage.stop_inherited()
    _virtual.start()
    fds, channel = take_descriptors()
    request = channel.receive()
    if isinstance(request, BeTemplate):
        _RankTemplate(channel, request).run()
    new_rank = _NewRank(fds, channel, request)
    recollect = new_rank.join.recollect
    assert recollect is not None
    if recollect.start is not None:  # Code that reads its rank on import may also connect then.
        new_rank.worker()

    def take_over(session: pytest.Session, tests: CollectedTests) -> NoReturn:
        silence_reporting(session.config)
        new_rank.work(session, tests)

    problem = collect_again(recollect, take_over)
    channel.send(RankOutcome(new_rank.join.rank, "failed", problem, at=time.time(), fatal=True))
    os._exit(1)


class _NewRank:
    """A process that has just become a rank, with its descriptors and its `Join`."""

    def __init__(self, fds: list[int], channel: Channel, join: object) -> None:
        if not isinstance(join, Join):
            os._exit(1)
        store = join.store if isinstance(join.store, str) else ""
        inside.enter_for_good(join.sandbox, store, join.basetemp)
        wandb_account.follow_client()
        self.join, self._fds, self._channel = join, RankFds(*fds), channel
        self._out, self._err = os.dup(1), os.dup(2)
        self._worker: Worker | None = None
        enable_stack_dumps(self._fds)

    def worker(self) -> "Worker":
        """Return the worker, which observes the process from the moment that it is made."""
        from pytest_ddp._rank.worker import Worker

        self._worker = self._worker or Worker(self.join, self._channel, self._fds)
        return self._worker

    def work(self, session: pytest.Session, tests: CollectedTests) -> NoReturn:
        """Take over the output of this copy of pytest, and answer requests until told to exit."""
        from pytest_ddp._rank.worker import run_and_exit

        redirect(session.config, self._fds, self._out, self._err)
        run_and_exit(
            lambda: self.worker().work(session.config, tests), self.join.rank, self._channel
        )


class _RankTemplate:
    """A process that collects with one rank's variables, and then serves forks of itself."""

    def __init__(self, channel: Channel, request: BeTemplate) -> None:
        self._channel, self._request = channel, request
        self._environ, self._threads = dict(os.environ), threading.enumerate()
        self._is_collecting = True
        self._sandbox = ExitStack()
        self._changed_files: list[str] = []

    def run(self) -> NoReturn:
        from pytest_ddp._compat.torch import groups

        # A connection cannot be shared by forks, and torch's own would listen on every interface.
        with notices.best_effort("the guard against connecting in a template"):
            groups.around_group_creation(lambda new: self._refuse_to_connect())
            port = int(os.environ["MASTER_PORT"])
            groups.serve_rendezvous(port, lambda seat: self._refuse_to_connect())  # type: ignore[arg-type, return-value]
        if folder := self._request.sandbox_folder:
            self._changed_files = self._sandbox.enter_context(trying_out(folder))
        self._give_up(collect_again(self._request.recollect, self._serve))

    def _refuse_to_connect(self) -> AbstractContextManager[None]:
        if self._is_collecting:
            self._give_up("collection makes a process group")
        return nullcontext()

    def _give_up(self, problem: str) -> NoReturn:
        self._channel.send(ForkServerReady(problem))
        exiting.clean_up()
        os._exit(0)

    def _serve(self, session: pytest.Session, tests: CollectedTests) -> NoReturn:
        self._is_collecting = False
        self._sandbox.close()
        if self._changed_files:  # Each repeat must then make those changes in its own view.
            self._give_up(f"collection changes {self._changed_files[0]}")
        set_by_collection = changes_since(self._environ, to=os.environ)
        # The objects are listed now, because the template is about to hide them from `gc`.
        atexit.register(exiting.finalize, exiting.objects_with_finalizers())

        def become_rank() -> NoReturn:
            update_environ(set_by_collection)
            run_forked(session)

        def prepare() -> str:
            fork_server.stop_openmp_threads()
            return (
                fork_server.lost_threads(self._threads)
                or fork_server.warm_up(lambda: prepare_template(session, tests))
                or fork_server.probe_fork(cuda=self._request.cuda)
            )

        ForkServer(self._channel, os.getppid(), become_rank).serve("", prepare)


def silence_reporting(config: pytest.Config) -> None:
    """Take out the plugins and the hooks whose work the controller does."""
    manager = config.pluginmanager
    for name, plugin in manager.list_name_plugin():
        if plugin is not None and (
            name in _CONTROLLERS_PLUGINS or type(plugin).__name__ == "WorkerInteractor"
        ):
            manager.unregister(plugin)
    compat.silence_hooks(config, _REPORTING_HOOKS)
    config.option.usepdb = False


def redirect(config: pytest.Config, fds: RankFds, out: int, err: int) -> None:
    """Send all output to the files that the controller reads. `out` and `err` are those files."""
    os.dup2(out, 1)
    os.dup2(err, 2)
    sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
    # Copies of the descriptors, which `capfd` does not move.
    compat.hand_over_capture(config, _unbuffered(out), _unbuffered(err))
    compat.redirect_terminal(config, _unbuffered(fds.terminal))
    enable_stack_dumps(fds)


def enable_stack_dumps(fds: RankFds) -> None:
    """Have the stacks written to their file on a crash, and on the controller's signal."""
    faulthandler.enable(fds.stacks)
    faulthandler.register(STACK_SIGNAL, fds.stacks)


def _unbuffered(fd: int) -> TextIOWrapper:
    raw = FileIO(fd, "w", closefd=False)
    return TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
