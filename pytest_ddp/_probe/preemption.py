"""A rank's part in `assert_survives_preemption`: storing its weights, and sending it SIGTERM."""

import signal
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp._probe import steps
from pytest_ddp._probe.recorders import Recorder, Subscription
from pytest_ddp._protocol.jobs import PREEMPTION, PreemptionPlan, StoredShard, StoredWeights
from pytest_ddp._state import shards
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now


class PreemptionRecorder(Recorder):
    """Holds on to parameters, but to no optimizer past a step, since a job may make many."""

    def __init__(self, journal: JournalWriter, plan: PreemptionPlan, rank: int) -> None:
        super().__init__(journal, [PREEMPTION])
        self._plan, self.rank = plan, rank
        self._size_of_file = 0
        #: The optimizers made since the last update.
        self._new: list[Optimizer] = []
        #: By its id and in the order of the optimizers, each parameter with its first values.
        self._first: dict[int, tuple[Tensor, StoredShard]] = {}
        self._updated: set[int] = set()

    def subscriptions(self) -> Iterator[Subscription]:
        if self._plan.folder:
            yield steps.optimizer_made, self._note_optimizer
            yield steps.before_update, self._before_update
        if self._plan.sigterm_steps:  # Not guarded: what the handler raises is the job's own error.
            yield steps.step_ended.subscribed(self._after_step)

    def finish(self, *, is_complete: bool) -> None:
        """A job that took no step, as one that finds itself done, may still have loaded weights."""
        if is_complete and self._plan.folder:
            trained = [tensor for key, (tensor, _) in self._first.items() if key in self._updated]
            last = _with_values(trained) or _parameters_of(self._new)
            first = [shard for _, shard in self._first.values()]
            self.journal.record(StoredWeights(first, list(map(self._store, last))))

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self._new.append(optimizer)

    def _before_update(self, update: steps.Update) -> None:
        for parameter in _parameters_of([*self._new, update.optimizer]):
            if id(parameter) not in self._first:
                self._first[id(parameter)] = parameter, self._store(parameter)
        self._new.clear()
        self._updated.update(map(id, update.parameters))

    def _after_step(self, number: int) -> None:
        if number == self._plan.sigterm_steps[self.rank]:
            self.journal.write(events.FaultInjected(now(), "SIGTERM"))
            signal.raise_signal(signal.SIGTERM)
            self.journal.write(events.SignalHandled(now()))

    def _store(self, parameter: Tensor) -> StoredShard:
        path = f"{self._plan.folder}/{self.rank}"
        shard = shards.store_shard(parameter, path, self._size_of_file)
        self._size_of_file += shards.stored_at(shard).nbytes
        return shard


def _parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return each once. An optimizer whose constructor has raised may have no groups."""
    groups = (group for made in optimizers for group in vars(made).get("param_groups", ()))
    return _with_values({id(p): p for group in groups for p in group["params"]}.values())


def _with_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p for p in parameters if not (nn.parameter.is_lazy(p) or p.is_meta)]
