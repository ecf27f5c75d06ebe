"""Following a job's optimizer steps inside one of its ranks."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import passes
from pytest_ddp._probe import steps
from pytest_ddp._probe.forwards import Forward, ForwardWatcher
from pytest_ddp._probe.parallelism import Parallelism, name_parameters
from pytest_ddp._probe.recorders import Subscription
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import least_precise
from pytest_ddp.checks.training import messages
from pytest_ddp.checks.training.follower import Follower
from pytest_ddp.checks.training.leader import Leader
from pytest_ddp.checks.training.messages import RankTraining, StepSamples, TrainingPlan
from pytest_ddp.checks.training.updates import Role, Tracked
from pytest_ddp.trace.journal import JournalWriter

_MOST_NAMES = 8


def rank_file(folder: Path, pid: int | str) -> Path:
    """Name the file with one process's `StepSamples`, which ends with its `RankTraining`."""
    return folder / f"rank-{pid}.jsonl"


def recording_training(journal: JournalWriter, plan_path: str) -> AbstractContextManager[None]:
    """Do, for the job that runs in the block, what the plan in this file says."""
    (plan,) = messages.read(Path(plan_path), TrainingPlan)
    return _TrainingRecorder(journal, plan).running()


class _TrainingRecorder(ForwardWatcher):
    """Passes each step on to its `Role`, and notes what may explain a difference."""

    def __init__(self, journal: JournalWriter, plan: TrainingPlan) -> None:
        super().__init__(journal, ["assert_same_training"])
        folder = Path(plan.folder)
        self._file, self._result = rank_file(folder, os.getpid()), RankTraining()
        self._role: Role = Leader(folder) if plan.baseline is None else Follower(plan)
        self._tracked: dict[int, Tracked] = {}
        self._stepped: list[Tracked] = []
        self._samples = StepSamples(0)
        self._seen_models: set[str] = set()
        self.precision = torch.float64

    def note_dtype(self, dtype: torch.dtype) -> None:
        if dtype != self.precision and (dtype.is_floating_point or dtype.is_complex):
            self.precision = least_precise([self.precision, dtype])

    def subscriptions(self) -> Iterator[Subscription]:
        yield from super().subscriptions()
        yield steps.gradients_ready, self.before_step
        yield steps.after_update, self.after_step
        yield _noting_autocast(self)

    def before_step(self, update: steps.Update) -> None:
        optimizer = update.optimizer
        self.settle()
        groups = {
            id(one): (one, group) for group in optimizer.param_groups for one in group["params"]
        }
        trained = [one for one, _ in groups.values() if _is_trained(one)]
        if new := [one for one in trained if id(one) not in self._tracked]:
            is_final = passes.leaves_gradients_alone(optimizer)
            for name, one in name_parameters(new, "number {} of its optimizer").items():
                self._tracked[id(one)] = Tracked(one, name, groups[id(one)][1], is_final)
                self.note_dtype(one.dtype)
            self._note_ranks(new)
        self._stepped = [self._tracked[id(one)] for one in trained]
        for tracked in self._stepped:
            tracked.updates, tracked.group = tracked.updates + 1, groups[id(tracked.parameter)][1]
        if self._stepped:
            self._role.before_step(self._stepped, self.precision)

    def after_step(self, update: steps.Update) -> None:
        stepped, self._stepped = self._stepped, []
        if stepped:
            self._role.after_step(stepped, self.precision)
            step = self._samples.step = max(one.updates for one in stepped)
            self._result.steps = max(self._result.steps, step)
            messages.write(self._file, self._samples)
            self._samples = StepSamples(0)

    def finish(self, *, is_complete: bool) -> None:
        if not is_complete:
            return
        self._result.precision = tensors.dtype_name(self.precision)
        self._role.finish(self._result)
        messages.write(self._file, self._result)

    def on_forward(self, forward: Forward) -> None:
        if forward.model.name not in self._seen_models:
            self._seen_models.add(forward.model.name)
            for module in forward.module.modules():
                for dtype in passes.communication_dtypes(module):
                    self.note_dtype(dtype)
        for name, module in forward.module.named_modules():
            if _mixes_rows(module) and len(self._result.batch_norms) < _MOST_NAMES:
                name = name.removeprefix("module.") or type(module).__name__
                self._result.batch_norms += [name] * (name not in self._result.batch_norms)

    def on_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(first := args[0], Tensor):
            self._result.activations += first.numel()
            self.note_dtype(first.dtype)
            if first.is_cuda and _may_use_tf32(module):
                self.note_dtype(torch.float16)  # It has as many bits of mantissa.

    def on_trained(self, forward: Forward) -> None:
        batch, samples = forward.batch, self._samples
        samples.draws += batch.draws[:_MOST_NAMES]
        if not forward.takes_activations:
            samples.keys += batch.inputs.keys
            samples.elements += batch.elements
            samples.losses.append(batch.loss)
            samples.is_placeholder |= batch.inputs.is_placeholder

    def _note_ranks(self, parameters: list[Tensor]) -> None:
        result = self._result
        if dist.is_initialized() and not result.wrapper:
            spread = Parallelism.of(parameters)
            result.rank, result.wrapper = dist.get_rank(), spread.wrapper
            result.model_ranks = list(spread.model_ranks)
            result.data_ranks = list(spread.data_ranks or range(dist.get_world_size()))


@contextmanager
def _noting_autocast(recorder: _TrainingRecorder) -> Iterator[None]:
    enter = torch.autocast.__enter__

    @functools.wraps(enter)
    def enter_and_note(context: Any) -> Any:
        entered = enter(context)
        if not torch.compiler.is_compiling() and torch.is_autocast_enabled(context.device):
            recorder.note_dtype(torch.get_autocast_dtype(context.device))
        return entered

    with mock.patch.object(torch.autocast, "__enter__", enter_and_note):
        yield


def _is_trained(parameter: Tensor) -> bool:
    """A master copy may have a gradient that it does not require."""
    has_values = not (parameter.is_meta or nn.parameter.is_lazy(parameter))
    return has_values and (parameter.requires_grad or parameter.grad is not None)


def _mixes_rows(module: nn.Module) -> bool:
    is_batch_norm = any("BatchNorm" in base.__name__ for base in type(module).__mro__)
    return is_batch_norm and module.training and not isinstance(module, nn.SyncBatchNorm)


def _may_use_tf32(module: nn.Module) -> bool:
    """cuDNN uses it by default, and matrix products if they are allowed to."""
    uses_cudnn = "Conv" in type(module).__name__ or isinstance(module, nn.RNNBase)
    return uses_cudnn or torch.get_float32_matmul_precision() != "highest"
