"""Storing the state that a job of `assert_same_training` ends with, and evidence on its numbers."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import mkstemp
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from pytest_ddp._common.containers import walk_leaves
from pytest_ddp._common.modules import after_import
from pytest_ddp._common.stacks import users_place
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import wandb as wandb_compat
from pytest_ddp._compat.torch import passes
from pytest_ddp._probe import hooks, steps
from pytest_ddp._probe.job_state import JobState
from pytest_ddp._probe.recorders import Recorder, Subscription
from pytest_ddp._probe.skew import skewed_readings
from pytest_ddp._protocol.jobs import SAME_TRAINING, TrainingPlan
from pytest_ddp._protocol.outputs import (
    DroppedRow,
    Evaluation,
    OwnLoss,
    RankOutputs,
    SmallReduction,
)
from pytest_ddp._state import tensors
from pytest_ddp.trace.journal import JournalWriter

#: Totals have few numbers, and the first calls from a line show how they are reduced.
_MOST_NUMBERS, _MOST_CALLS = 16, 32
_MOST_LOSSES = 100_000
_NUMBER = re.compile(r"(?:^|[=,:\[ ])(-?\d+\.?\d*(?:e-?\d+)?)(?=$|[,\] ])")


class OutputRecorder(Recorder):
    """Runs beside the recorder of the training. With no plan it stores no state, for the audit."""

    def __init__(self, journal: JournalWriter, plan: TrainingPlan | None) -> None:
        super().__init__(journal, [SAME_TRAINING if plan else "survey"])
        self._plan, self._state, self._result = plan, JobState(), RankOutputs()
        #: The length of the batch that awaits its backward pass, and the factor on its loss.
        self._rows, self._scale, self._last_scale = 0, 1.0, 0.0
        #: The sampler that began last, until a model shows what its samples are for.
        self._undecided: Evaluation | None = None
        self._calls: Counter[str] = Counter()
        self._wandb_steps = self._result.wandb_steps

    def subscriptions(self) -> Iterator[Subscription]:
        if self._plan is not None:
            yield from self._state.subscriptions()
        yield hooks.before_module, self._note_module
        yield hooks.before_backward, self._note_loss
        yield hooks.before_collective, self._note_collective
        yield passes.before_each(torch.amp.GradScaler, "scale", self.guarded(self._note_scale))
        yield passes.before_each(DistributedSampler, "__iter__", self.guarded(self._note_sampler))
        yield self._following_wandb()
        if self._plan is not None and self._plan.skews_clock:
            yield skewed_readings()

    def finish(self, *, is_complete: bool) -> None:
        if is_complete and self._plan is not None:
            result, (descriptor, path) = self._result, mkstemp(dir=self._plan.folder)
            os.close(descriptor)
            result.held = self._state.store(path, with_trained=False)
            result.arguments = [float(n) for word in sys.argv[1:] for n in _NUMBER.findall(word)]
            result.settings = self._state.settings
            scales = (h for h in result.held if h.kind == "loss scale" and h.name[-6:] == ".scale")
            result.has_overflowed |= any(held.number < self._last_scale for held in scales)
        if is_complete:
            self.journal.record(self._result)
        self._state.release()

    def _note_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        is_training = module.training and torch.is_grad_enabled()
        if self._undecided is not None and next(module.parameters(), None) is not None:
            evaluation, self._undecided = self._undecided, None
            evaluation.place, known = users_place(), self._result.evaluations
            if not is_training and evaluation.place not in (other.place for other in known):
                known.append(evaluation)
        if is_training and not self._rows and not passes.is_in_backward():
            inputs = (leaf for _, leaf in walk_leaves(args) if type(leaf) is Tensor and leaf.ndim)
            self._rows = next((leaf.size(0) for leaf in inputs), 0)

    def _note_scale(self, scaler: torch.amp.GradScaler, *_: object) -> None:
        if scaler.is_enabled():
            self._scale = scaler.get_scale()
            self._result.has_overflowed |= self._scale < self._last_scale
            self._last_scale = self._scale

    def _note_loss(self, losses: Any) -> None:
        given, known = [leaf for _, leaf in walk_leaves(losses)], self._result.losses
        if all(_is_small(loss, 1) for loss in given) and len(known) < _MOST_LOSSES:
            value = sum(tensors.dense_view(loss).sum().item() for loss in given) / self._scale
            known.append(OwnLoss(steps.in_progress(), value, self._rows or 1))
        self._rows, self._scale = 0, 1.0

    def _note_sampler(self, sampler: Any) -> None:
        """A subclass may have set none of the attributes."""
        dataset, dealt = getattr(sampler, "dataset", None), getattr(sampler, "total_size", None)
        if isinstance(dealt, int) and dataset is not None and hasattr(dataset, "__len__"):
            self._undecided = Evaluation("", len(dataset), dealt)

    def _note_collective(self, kind: str, ranks: tuple[int, ...], sent: list[Tensor]) -> None:
        if passes.is_in_backward() or not ("reduce" in kind or "gather" in kind):
            return
        for evaluation in self._result.evaluations:
            evaluation.is_reduced = True
        is_global = dist.is_initialized() and len(ranks) == dist.get_world_size() > 1
        if kind == "all_reduce" and is_global and sent and _is_small(sent[0], _MOST_NUMBERS):
            self._calls[place := users_place()] += 1
            if self._calls[place] <= _MOST_CALLS:
                values = list(map(float, sent[0].detach().flatten().tolist()))
                self._result.reductions.append(SmallReduction(place, values))

    @contextmanager
    def _following_wandb(self) -> Iterator[None]:
        with ExitStack() as patches:
            waiting = [wandb_compat.before_each_row(self.guarded(self._note_row))]
            after_import("wandb", lambda: waiting and patches.enter_context(waiting.pop()))
            patches.callback(waiting.clear)
            yield

    def _note_row(self, run: Any, row: Any, step: int | None, commit: bool | None) -> None:
        """Count steps as the client's service does, which drops a row and only warns."""
        reached = self._wandb_steps.get(run.id, 0)
        if step is None:
            self._wandb_steps[run.id] = reached + (commit is not False)
        elif isinstance(step, int) and step >= reached:
            self._wandb_steps[run.id] = step + bool(commit)
        elif isinstance(step, int) and isinstance(row, dict):
            for key in row:
                self._result.dropped.setdefault(str(key), DroppedRow(users_place(), step, reached))


def _is_small(value: object, most: int) -> bool:
    if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided:
        return False
    return value.numel() <= most and passes.has_values(value)
