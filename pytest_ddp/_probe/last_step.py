"""Ending a job after its last step, which is counted from the job's first start.

The job ends as the update after that step is about to begin. By then it has saved, logged and
evaluated all that belongs to the last step, and no rank needs another any more.

A resumed job does not tell where it goes on from, but its weights do. The first run leaves a *mark*
of them at the start of each step, and a resumed run looks for the mark nearest to its own first.
The ranks must agree on that, so they read each other's marks, from files: a collective of ours
could meet one of the job's.
"""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from pytest_ddp._common.unpatched import time
from pytest_ddp._probe import steps
from pytest_ddp._protocol.jobs import JobStart
from pytest_ddp._state import tensors

#: The seconds for which a rank waits for the others to come to their first update.
_PATIENCE = 30.0


class Mark(NamedTuple):
    """One rank's state as a step begins."""

    #: The sums of its weights, of their sizes and of their squares. Those of shards add up.
    sums: Sequence[float]
    #: The learning rates and the optimizer's own count, for steps that leave the weights alone.
    counts: Sequence[float]

    @classmethod
    def of(cls, update: steps.Update) -> "Mark":
        sums = torch.zeros(3, dtype=torch.float64, device="cpu")
        for parameter in update.parameters:
            if not (torch.nn.parameter.is_lazy(parameter) or parameter.is_meta):
                for chunk in tensors.chunks(parameter):
                    values = chunk.real.double().nan_to_num(0.0, 0.0, 0.0)
                    sums += torch.stack([values.sum(), values.abs().sum(), values.square().sum()])
        optimizer = update.optimizer
        state = next(iter(optimizer.state.values()), None)
        count = state.get("step", 1) if isinstance(state, dict) and state else 0
        rate = optimizer.param_groups[0].get("lr") or 0
        return cls(sums.tolist(), [float(rate), float(count)])


def steps_before(resumed: Sequence[Mark], first_run: Sequence[Sequence[Mark]]) -> int:
    """Say after how many steps the first run's ranks were most as the resumed run's ranks begin."""

    def distance(done: int) -> tuple[float, ...]:
        marks = first_run[done]
        of_all = math.dist(_total(resumed), _total(marks))
        # Rank 0 alone tells, if another has failed to load its weights.
        nearest = min(of_all, math.dist(resumed[0].sums, marks[0].sums))
        return nearest, of_all, math.dist(resumed[0].counts, marks[0].counts)

    return min(range(len(first_run)), key=distance, default=0)


def _total(marks: Sequence[Mark]) -> list[float]:
    """Count replicas once, so that it is the same on any number of ranks."""
    return [math.fsum(column) for column in zip(*{tuple(m.sums) for m in marks}, strict=True)]


class LastStep:
    """Calls `end` in place of the first update that is beyond the job's last step."""

    def __init__(self, start: JobStart, world_size: int, end: Callable[[], NoReturn]) -> None:
        self._start, self._world_size, self._end = start, world_size, end
        self._step = self._done_before = 0

    def before_update(self, rank: int, update: steps.Update) -> None:
        __tracebackhide__ = True
        start, is_first = self._start, not self._step
        if update.step > self._step and (is_first or not start.first_marks):
            with Path(start.marks, str(rank)).open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps(Mark.of(update))}\n")
        self._step = update.step
        if is_first and start.first_marks:
            self._done_before = steps_before(self._await_marks(), _read_marks(start.first_marks))
        if self._done_before + update.step > start.last_step:
            self._end()

    def _await_marks(self) -> Sequence[Mark]:
        deadline = time.monotonic() + _PATIENCE
        while True:
            marks = _read_marks(self._start.marks)[0]
            if len(marks) == self._world_size or time.monotonic() > deadline:
                return marks
            time.sleep(0.002)


def _read_marks(folder: str) -> list[tuple[Mark, ...]]:
    """Return the ranks' marks for each step. A line that is still being written is left out."""
    files = sorted(Path(folder).iterdir(), key=lambda file: int(file.name))
    by_rank = (file.read_text(encoding="utf-8").split("\n")[:-1] for file in files)
    marks = ([Mark(*json.loads(line)) for line in lines] for lines in by_rank if lines)
    return list(zip(*marks, strict=False))
