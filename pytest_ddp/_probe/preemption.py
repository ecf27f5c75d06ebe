"""A rank's part in `assert_survives_preemption`: storing its weights, and interrupting it."""

import errno
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from inspect import currentframe

import psutil
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp._common.process_trees import is_cleanup_helper
from pytest_ddp._common.stacks import positions_from, trainer_of
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._compat import file_operations
from pytest_ddp._probe import steps
from pytest_ddp._probe.iterations import IterationRecorder
from pytest_ddp._probe.recorders import Subscription
from pytest_ddp._protocol.jobs import PreemptionPlan, StoredShard, StoredWeights
from pytest_ddp._protocol.resumes import JobFact
from pytest_ddp._sandbox.inside import is_temporary
from pytest_ddp._state import shards
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now

#: The seconds that a child gets to die of SIGTERM. One that ignores it uses them up.
_TIME_TO_DIE = 1.0


class PreemptionRecorder(IterationRecorder):
    """Holds on to parameters, but to no optimizer past a step, since a job may make many."""

    def __init__(self, journal: JournalWriter, plan: PreemptionPlan, rank: int) -> None:
        super().__init__(journal, plan, rank)
        self._size_of_file = 0
        #: The optimizers made since the last update.
        self._new: list[Optimizer] = []
        #: By its id and in the order of the optimizers, each parameter; and their first values.
        self._parameters: dict[int, Tensor] = {}
        self._first: list[StoredShard] = []
        self._updated: set[int] = set()
        self._facts: list[JobFact] = []

    def subscriptions(self) -> Iterator[Subscription]:
        yield from super().subscriptions()
        yield _listening_first(self._refuse_move_across_mounts)
        yield steps.before_update, self._note_wandb_run
        if self.plan.folder:
            yield steps.optimizer_made, self._note_optimizer
            yield steps.before_update, self._before_update
        if self.plan.kill_step:
            yield steps.before_update, self._kill
        if self.plan.sigterm_steps:  # Not guarded: what the handler raises is the job's own error.
            yield steps.step_ended.subscribed(self._after_step)

    def finish(self, *, is_complete: bool) -> None:
        """A job that took no step, as one that finds itself done, may still have loaded weights."""
        super().finish(is_complete=is_complete)
        if is_complete and self.plan.folder:
            trained = [tensor for key, tensor in self._parameters.items() if key in self._updated]
            last = _with_values(trained) or _parameters_of(self._new)
            self.journal.record(StoredWeights(self._first, list(map(self._store, last))))

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self._new.append(optimizer)

    def _before_update(self, update: steps.Update) -> None:
        for parameter in _parameters_of([*self._new, update.optimizer]):
            if id(parameter) not in self._parameters:
                self._parameters[id(parameter)] = parameter
                if self.plan.is_whole:
                    self._first.append(self._store(parameter))
        self._new.clear()
        self._updated.update(map(id, update.parameters))

    def _store(self, parameter: Tensor) -> StoredShard:
        path = f"{self.plan.folder}/{self.rank}"
        shard = shards.store_shard(parameter, path, self._size_of_file)
        self._size_of_file += shards.stored_at(shard).nbytes
        return shard

    def _tell(self, fact: JobFact) -> None:
        if fact not in self._facts:
            self._facts.append(fact)
            self.journal.write(events.Recorded(now(), fact))

    def _note_wandb_run(self, _: steps.Update) -> None:
        run = getattr(sys.modules.get("wandb"), "run", None)
        if isinstance(name := getattr(run, "id", None), str) and not getattr(run, "disabled", True):
            self._tell(JobFact("wandb run", name))

    def _refuse_move_across_mounts(self, operation: file_operations.Operation) -> None:
        """Let `shutil.move` copy, as it must where the temporary folder is a mount of its own."""
        if operation.kind != "rename" or is_temporary(operation.path):
            return
        callers = (frame.f_code for frame, *_ in positions_from(currentframe()))
        is_move = any((c.co_filename, c.co_name) == (shutil.__file__, "move") for c in callers)
        if is_move and is_temporary(operation.source):
            self._tell(JobFact("copied", operation.path))
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    def _kill(self, update: steps.Update) -> None:
        if update.step == self.plan.kill_step:
            self.journal.write(events.FaultInjected(now(), "SIGKILL"))
            signal.raise_signal(signal.SIGKILL)

    def _after_step(self, number: int) -> None:
        if number == self.plan.sigterm_steps[self.rank]:
            children = _children_in_group()
            for child in children[:1]:
                self._tell(JobFact("child", str(child.pid)))
            module = sys.modules.get(getattr(signal.getsignal(signal.SIGTERM), "__module__", ""))
            if trainer := trainer_of(getattr(module, "__file__", None) or ""):
                self._tell(JobFact("handler", trainer))
            self.journal.write(events.FaultInjected(now(), "SIGTERM"))
            with _terminated(children if self.plan.signals_children else []):
                signal.raise_signal(signal.SIGTERM)
                self.journal.write(events.SignalHandled(now()))


@contextmanager
def _listening_first(listener: file_operations.Listener) -> Iterator[None]:
    """If it raises, the other listeners do not hear of the operation."""
    file_operations.listeners.insert(0, listener)
    try:
        yield
    finally:
        file_operations.listeners.remove(listener)


def _children_in_group() -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(ProcessLookupError):
            if os.getpgid(child.pid) == os.getpgrp() and not is_cleanup_helper(child.pid):
                found.append(child)
    return found


@contextmanager
def _terminated(children: list[psutil.Process]) -> Iterator[None]:
    """Send them SIGTERM. The rank hears of their deaths when the block uses a file, or ends.

    That is the order on a cluster, where a handler begins at once and a save takes seconds.
    """
    if not children or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending = [signal.SIGCHLD]

    def tell_of_deaths(*_: object) -> None:
        if pending:
            signal.raise_signal(pending.pop())

    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A loader's worker exits quietly if the signal is from its parent, so another process sends it.
    command = ["sh", "-c", f"kill -TERM {' '.join(str(child.pid) for child in children)}"]
    os.waitpid(os.posix_spawn("/bin/sh", command, {}), 0)
    deadline = time.monotonic() + _TIME_TO_DIE
    for child in children:
        with suppress(psutil.Error):
            while not _has_ended(child) and time.monotonic() < deadline:
                time.sleep(0.005)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
    with _listening_first(tell_of_deaths):
        yield
    tell_of_deaths()


def _has_ended(child: psutil.Process) -> bool:
    return child.status() == psutil.STATUS_ZOMBIE and child.num_threads() <= 1


def _parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return each once. An optimizer whose constructor has raised may have no groups."""
    groups = (group for made in optimizers for group in vars(made).get("param_groups", ()))
    return _with_values({id(p): p for group in groups for p in group["params"]}.values())


def _with_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p for p in parameters if not (nn.parameter.is_lazy(p) or p.is_meta)]
