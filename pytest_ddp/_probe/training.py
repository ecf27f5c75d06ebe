"""Recording a rank of `assert_same_training`, and storing the first run for the others to follow.

In every run, a `TrainingRecorder` tracks each parameter that an optimizer updates, and notes what
may explain a difference: the samples, the random numbers and the precision. In the first run it is
a `Leader`, which stores each gradient and each new value. In later runs it is a `Follower`.
"""

import math
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import passes
from pytest_ddp._probe import hooks, steps
from pytest_ddp._probe.forwards import Forward, ForwardWatcher
from pytest_ddp._probe.parallelism import Parallelism, name_parameters
from pytest_ddp._probe.recorders import Subscription
from pytest_ddp._protocol.jobs import (
    SAME_TRAINING,
    RankTraining,
    StepSamples,
    StoredShard,
    TrainedShard,
    TrainingPlan,
)
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import rms
from pytest_ddp._state.hashing import digest_tensor
from pytest_ddp._state.shards import ShardedTensor, store_shard, stored_at
from pytest_ddp._state.state_entries import matches_any
from pytest_ddp.trace.journal import JournalWriter

#: The bytes of the disk that are left free, for the job's own checkpoints and for other programs.
_SPARE = 1 << 28


@dataclass(eq=False)
class Tracked:
    """A parameter that an optimizer has begun to update."""

    parameter: Tensor
    name: str
    #: Whether its gradient is final as `step()` begins.
    has_final_gradient: bool
    #: Its parameter group and the step, as of the latest call of `step()`.
    group: dict[str, Any]
    step: int = 0
    #: How many such calls have returned.
    updates: int = 0

    @property
    def values(self) -> Tensor:
        """This rank's part of it, in its own memory."""
        return tensors.dense_view(self.parameter)

    @property
    def gradient(self) -> Tensor | None:
        """This rank's part of its gradient. None also for one that is not yet summed over ranks."""
        gradient = self.parameter.grad
        placements = getattr(self.parameter, "placements", None)
        if gradient is None or getattr(gradient, "placements", None) != placements:
            return None
        return tensors.dense_view(gradient)

    @property
    def rate(self) -> float:
        """NaN for an optimizer that has no learning rate."""
        rate = self.group.get("lr")
        return math.nan if rate is None else float(rate)

    @property
    def settings(self) -> dict[str, str]:
        plain = {k: v for k, v in self.group.items() if isinstance(v, int | float | tuple)}
        return {name: repr(value) for name, value in plain.items() if not name.endswith("lr")}

    def still_has(self, shape: list[int]) -> bool:
        """As the job ends, say whether its values have been neither freed nor resized."""
        return not self.parameter.is_meta and list(self.values.shape) == shape


class UpdateSummary(NamedTuple):
    """The numbers that the first run stores beside one update of a shard."""

    step: float
    has_gradient: float
    rate: float
    #: As in `RankTraining`, so far.
    epsilon: float
    #: The sums of the squares of the gradient, and of the change in the values.
    gradient: float
    change: float


class TrainingRecorder(ForwardWatcher):
    """What a rank does in every run."""

    def __init__(self, journal: JournalWriter, plan: TrainingPlan) -> None:
        super().__init__(journal, [SAME_TRAINING])
        self.plan, self.result = plan, RankTraining(epsilon=torch.finfo(torch.float64).eps)
        #: A parameter that is resized or cast counts as a new one.
        self._tracked: dict[tuple[int, torch.Size, torch.dtype], Tracked] = {}
        self._updating: list[Tracked] = []
        self._samples = StepSamples()
        self._seen_models: set[str] = set()

    def before_update(self, updating: list[Tracked]) -> None:
        """Their gradients are made. If `step()` raises, no `after_update` follows."""
        raise NotImplementedError

    def after_update(self, tracked: Tracked) -> None:
        """It has its new values, and its `updates` counts this one."""
        raise NotImplementedError

    def at_end(self) -> None:
        """The job has ended well."""
        raise NotImplementedError

    def subscriptions(self) -> Iterator[Subscription]:
        yield from super().subscriptions()
        yield steps.gradients_ready, self._begin_update
        yield steps.after_update, self._end_update
        yield hooks.autocast_entered, self._note_dtype

    def finish(self, *, is_complete: bool) -> None:
        if is_complete:
            self.at_end()
            self.journal.record(self.result)

    def on_forward(self, forward: Forward) -> None:
        is_new = forward.model.name not in self._seen_models
        self._seen_models.add(forward.model.name)
        for name, module in forward.module.named_modules():
            for dtype in passes.communication_dtypes(module) if is_new else ():
                self._note_dtype(dtype)
            name = name.removeprefix("module.") or type(module).__name__
            if _mixes_rows(module) and name not in self.result.batch_norms:
                self.result.batch_norms.append(name)

    def on_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(first := args[0], Tensor):
            self.result.activations += first.numel()
            self._note_dtype(first.dtype)
            if first.is_cuda and _may_use_tf32(module):
                self._note_dtype(torch.float16)  # It has as many bits of mantissa.

    def on_trained(self, forward: Forward) -> None:
        batch, samples = forward.batch, self._samples
        for draw in batch.draws:
            samples.draws[draw.place] = draw.is_certain or samples.draws.get(draw.place, False)
        if not forward.takes_activations:
            samples.keys += batch.inputs.keys
            samples.elements += batch.elements
            samples.losses.append(batch.loss)
            samples.is_placeholder |= batch.inputs.is_placeholder

    def _begin_update(self, update: steps.Update) -> None:
        self.settle()
        groups = {id(p): group for group in update.optimizer.param_groups for p in group["params"]}
        trained = {(id(p), p.shape, p.dtype): p for p in update.parameters if _is_trained(p)}
        if new := [parameter for key, parameter in trained.items() if key not in self._tracked]:
            is_final = passes.leaves_gradients_alone(update.optimizer)
            for name, p in name_parameters(new, "number {} of its optimizer").items():
                self._tracked[id(p), p.shape, p.dtype] = Tracked(p, name, is_final, groups[id(p)])
                self._note_dtype(p.dtype)
            self._note_ranks(new)
        self._updating = [self._tracked[key] for key in trained]
        for tracked in self._updating:
            tracked.step, tracked.group = update.step, groups[id(tracked.parameter)]
        self.before_update(self._updating)

    def _end_update(self, update: steps.Update) -> None:
        updated, self._updating = self._updating, []
        for tracked in updated:
            tracked.updates += 1
            self.after_update(tracked)
        if updated:
            self.result.steps = self._samples.step = update.step
            self.journal.record(self._samples)
            self._samples = StepSamples()

    def _note_dtype(self, dtype: torch.dtype) -> None:
        if dtype.is_floating_point or dtype.is_complex:
            self.result.epsilon = max(self.result.epsilon, torch.finfo(dtype).eps)

    def _note_ranks(self, parameters: list[Tensor]) -> None:
        result = self.result
        if dist.is_initialized() and not result.wrapper:
            spread = Parallelism.of(parameters)
            result.rank, result.wrapper = dist.get_rank(), spread.wrapper
            result.model_ranks = list(spread.model_ranks)
            result.data_ranks = list(spread.data_ranks or range(dist.get_world_size()))


class Leader(TrainingRecorder):
    """A rank of the first run. It keeps nothing of a past update in memory."""

    def __init__(self, journal: JournalWriter, plan: TrainingPlan) -> None:
        super().__init__(journal, plan)
        self._shards: dict[Tracked, TrainedShard] = {}
        self._gradient_sums: dict[Tracked, float] = {}
        self._counts: Counter[str] = Counter()

    def before_update(self, updating: list[Tracked]) -> None:
        # The first update stores each shard three times.
        needed = _SPARE + 3 * sum(tracked.values.nbytes for tracked in updating)
        if updating and shutil.disk_usage(self.plan.folder).free < needed:
            self.result.full_at = self.result.full_at or updating[0].step
        self._gradient_sums = {}
        for tracked in () if self.result.full_at else updating:
            shard = self._shards.get(tracked) or self._add(tracked)
            if (gradient := tracked.gradient) is not None:
                stored_at(shard.gradients, tracked.updates).write(gradient)
                sum_of_squares = rms(gradient, finite_only=True) ** 2 * gradient.numel()
                self._gradient_sums[tracked] = sum_of_squares

    def after_update(self, tracked: Tracked) -> None:
        if self.result.full_at:
            return
        shard, values = self._shards[tracked], tracked.values
        gap = ShardedTensor([shard.values], shard.updates).measure(values, shard.values.offsets)
        change, gradient = gap.error**2 * values.numel(), self._gradient_sums.get(tracked)
        self.result.has_learned |= bool(gradient or change)
        summary = UpdateSummary(
            tracked.step,
            gradient is not None,
            tracked.rate,
            self.result.epsilon,
            gradient or 0.0,
            change if math.isfinite(change) else 0.0,
        )
        numbers = torch.tensor(summary, dtype=torch.float64, device="cpu")
        stored_at(shard.summaries, shard.updates).write(numbers)
        shard.updates += 1
        stored_at(shard.values, shard.updates).write(values)

    def at_end(self) -> None:
        for tracked, shard in self._shards.items():
            if tracked.still_has(shard.values.shape) and not self.result.full_at:
                stored_at(shard.values, shard.updates + 1).write(tracked.values)
        self.result.shards = list(self._shards.values())

    def _add(self, tracked: Tracked) -> TrainedShard:
        parameter, gradient = tracked.parameter, tracked.gradient
        path = f"{self.plan.folder}/{os.getpid()}-{len(self._shards)}"
        values = store_shard(parameter, path)
        dtype = values.dtype if gradient is None else tensors.dtype_name(gradient.dtype)
        gradients = replace(values, path=f"{path}-gradients", dtype=dtype)
        shape = [len(UpdateSummary._fields)]
        summaries = StoredShard(f"{path}-summaries", "float64", shape, [0], shape)
        for series in gradients, summaries:
            Path(series.path).touch()
        mesh = getattr(parameter, "device_mesh", None)
        owners = os.getpid() if mesh is None else mesh.mesh.flatten().tolist()
        digests = [digest_tensor(t) for t in (tracked.values, gradient) if t is not None]
        self._shards[tracked] = TrainedShard(
            tracked.name,
            values,
            gradients,
            summaries,
            identity=self._numbered(f"{parameter.shape} {owners}"),
            digest=self._numbered(str(digests)),
            settings=tracked.settings,
            is_ignored=matches_any(tracked.name, self.plan.ignore),
        )
        return self._shards[tracked]

    def _numbered(self, text: str) -> str:
        """Tell this rank's parameters apart that the text alone does not."""
        self._counts[text] += 1
        return f"{text} {self._counts[text]}"


def _is_trained(parameter: Tensor) -> bool:
    """fp32 master weights have .grad without requires_grad."""
    has_values = not (parameter.is_meta or nn.parameter.is_lazy(parameter))
    return has_values and (parameter.requires_grad or parameter.grad is not None)


def _mixes_rows(module: nn.Module) -> bool:
    is_batch_norm = any("BatchNorm" in base.__name__ for base in type(module).__mro__)
    return is_batch_norm and module.training and not isinstance(module, nn.SyncBatchNorm)


def _may_use_tf32(module: nn.Module) -> bool:
    """cuDNN uses it by default, and matrix products if they are allowed to."""
    uses_cudnn = "Conv" in type(module).__name__ or isinstance(module, nn.RNNBase)
    return uses_cudnn or torch.get_float32_matmul_precision() != "highest"
