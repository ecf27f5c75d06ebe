"""Recording a rank of `assert_same_training`, and storing the first run for the others to follow.

In every run, a `TrainingRecorder` tracks each parameter that an optimizer updates, and notes what
may explain a difference: the samples, the random numbers and the precision. In the first run it is
a `Leader`, which stores each gradient and each new value. In later runs it is a `Follower`.
"""

import math
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from inspect import currentframe
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from pytest_ddp._common.stacks import users_place
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import partitions
from pytest_ddp._compat.torch import files, passes, wrappers
from pytest_ddp._probe import callers, hooks, steps
from pytest_ddp._probe.buffers import BufferFollower
from pytest_ddp._probe.fairness import FairRun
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
from pytest_ddp._state.compare import rms, tolerance_for
from pytest_ddp._state.hashing import digest_tensor
from pytest_ddp._state.pieces import Piece, pieces_of
from pytest_ddp._state.shards import ShardedTensor, offsets_of, store_shard, stored_at
from pytest_ddp._state.state_entries import matches_any
from pytest_ddp.trace.journal import JournalWriter

_SCHEDULE_LENGTH = re.compile(r"(steps|iters|^step_size|^T_max|^T_0)$")

#: The bytes of the disk that are left free, for the job's own checkpoints and for other programs.
_SPARE = 1 << 28
#: The most bytes that one rank of a first run may store.
_MOST_BYTES = 20 * 10**9


@dataclass(eq=False)
class Tracked:
    """A parameter that an optimizer has begun to update, or one piece of a flat partition."""

    parameter: Tensor
    name: str
    #: Whether its gradient is final as `step()` begins.
    has_final_gradient: bool
    #: Its parameter group and the step, as of the latest call of `step()`.
    group: dict[str, Any]
    step: int = 0
    #: How many such calls have returned.
    updates: int = 0
    piece: Piece | None = None
    #: For a piece: what names its parameter on all ranks, and the shape of its partition.
    identity: str = ""
    flat_shape: torch.Size | None = None

    @property
    def whole_shape(self) -> list[int]:
        return self.piece.whole_shape if self.piece else list(self.parameter.shape)

    @property
    def offsets(self) -> list[int]:
        return self.piece.offsets if self.piece else offsets_of(self.parameter)

    @property
    def values(self) -> Tensor:
        """This rank's part of it, in its own memory."""
        return self._part_of(self.parameter)

    @property
    def gradient(self) -> Tensor | None:
        """This rank's part of its gradient. None also for one that is not yet summed over ranks."""
        gradient = self.parameter.grad
        placements = getattr(self.parameter, "placements", None)
        if gradient is None or getattr(gradient, "placements", None) != placements:
            return None
        return self._part_of(gradient)

    @property
    def rate(self) -> float:
        """NaN for an optimizer that has no learning rate."""
        rate = self.group.get("lr")
        return math.nan if rate is None else float(rate)

    def still_has(self, shape: list[int]) -> bool:
        """As the job ends, say whether its values have been neither freed nor resized."""
        is_resized = self.piece is not None and self.parameter.shape != self.flat_shape
        return not (self.parameter.is_meta or is_resized) and list(self.values.shape) == shape

    def _part_of(self, tensor: Tensor) -> Tensor:
        own = tensors.dense_view(tensor)
        return self.piece.of(own) if self.piece else own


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
        self._tracked: dict[tuple[int, torch.Size, torch.dtype], list[Tracked]] = {}
        self._flat_names: Counter[str] = Counter()
        self._updating: list[Tracked] = []
        self._samples = StepSamples()
        self._seen_models: set[str] = set()
        self._fair = FairRun(plan.fairness, plan.folder, self.result)
        self._buffers = BufferFollower(
            journal, plan, lambda: tolerance_for(self.result.epsilon, plan.rtol)
        )
        self._has_forward = False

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
        yield hooks.before_collective, self._note_gather
        yield passes.before_each(LRScheduler, "__init__", self.guarded(self._note_schedule))
        yield from self._fair.subscriptions()
        yield from self._buffers.subscriptions()

    def finish(self, *, is_complete: bool) -> None:
        if is_complete:
            self.at_end()
            self.result.draws = list(self._fair.draws.sites.values())
            self.result.random_stream = self._fair.workers.random_stream()
            self.journal.record(self.result)

    def _note_schedule(self, schedule: LRScheduler, *_: object) -> None:
        """A subclass has stored its arguments by now. transformers binds them to a function."""
        arguments = dict(vars(schedule))
        for function in arguments.get("lr_lambdas", ()):
            arguments |= getattr(function, "keywords", {})
        for name, value in arguments.items():
            if type(value) is int and _SCHEDULE_LENGTH.search(name):
                self.result.schedule[name] = value

    def on_forward(self, forward: Forward) -> None:
        self._has_forward = True
        if forward.model.name not in self._seen_models and not self.plan.fairness.in_float32:
            self._seen_models.add(forward.model.name)
            for module in forward.module.modules():
                for dtype in passes.communication_dtypes(module):
                    self._note_dtype(dtype)

    def on_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(first := args[0], Tensor):
            self._note_dtype(first.dtype)

    def before_backward(self, losses: Any) -> None:
        super().before_backward(losses)
        self._has_forward = False

    def _note_gather(self, kind: str, ranks: tuple[int, ...], given: list[Tensor]) -> None:
        in_node, parameter = wrappers.running_autograd_node()
        if in_node and parameter is None and not _is_for_sharding():
            self._samples.gathered_at = ""
        elif kind.startswith("all_gather") and self._has_forward:
            has_features = any(tensor.ndim > 1 and tensor.is_floating_point() for tensor in given)
            if has_features and not _is_for_sharding():
                self._samples.gathered_at = users_place()

    def on_trained(self, forward: Forward) -> None:
        batch, samples = forward.batch, self._samples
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
            flat = {id(found.tensor): found for found in partitions.find_all()}
            for name, p in name_parameters(new, "number {} of its optimizer").items():
                whole = Tracked(p, name, is_final, groups[id(p)])
                parts = self._pieces(whole, flat[id(p)]) if id(p) in flat else [whole]
                self._tracked[id(p), p.shape, p.dtype] = parts
                self._note_dtype(p.dtype)
            models = (flat[id(p)].parameters if id(p) in flat else [p] for p in new)
            self._note_ranks([parameter for own in models for parameter in own])
        self._updating = [tracked for key in trained for tracked in self._tracked[key]]
        for tracked in self._updating:
            tracked.step, tracked.group = update.step, groups[id(tracked.parameter)]
        compared = (t for t in self._updating if not matches_any(t.name, self.plan.ignore))
        for group in {id(tracked.group): tracked.group for tracked in compared}.values():
            for name, value in _settings_of(group):
                if not matches_any(name, self.plan.ignore):
                    self._samples.settings.setdefault(name, []).append(value)
        self.before_update(self._updating)

    def _pieces(self, whole: Tracked, partition: partitions.Partition) -> list[Tracked]:
        """Number the names, which two models may share, also where this rank has no piece."""
        keys = {s.name: f"{s.name} {s.whole_shape} {partition.ranks}" for s in partition.spans}
        self._flat_names.update(keys.values())
        identities = {name: f"{key} {self._flat_names[key]}" for name, key in keys.items()}
        whole = replace(whole, flat_shape=whole.parameter.shape)
        return [
            replace(whole, name=piece.name, piece=piece, identity=identities[piece.name])
            for piece in pieces_of(partition)
        ]

    def _end_update(self, update: steps.Update) -> None:
        updated, self._updating = self._updating, []
        for tracked in updated:
            tracked.updates += 1
            self.after_update(tracked)
        if any(map(_is_trained, update.parameters)):  # A rank's partition may be all padding.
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
        self._stored_bytes = 0

    def before_update(self, updating: list[Tracked]) -> None:
        # The first update stores each shard three times.
        size = sum(tracked.values.nbytes for tracked in updating)
        self._stored_bytes += 2 * size
        is_full = shutil.disk_usage(self.plan.folder).free < _SPARE + 3 * size
        if updating and (is_full or self._stored_bytes > _MOST_BYTES):
            self.result.full_at = self.result.full_at or updating[0].step
        self._gradient_sums = {}
        for tracked in () if self.result.full_at else updating:
            shard = self._shards.get(tracked) or self._add(tracked)
            if (gradient := tracked.gradient) is not None:
                stored_at(shard.gradients, tracked.updates).write(gradient)
                self.result.has_learned |= bool(gradient.any())
                sum_of_squares = rms(gradient, finite_only=True) ** 2 * gradient.numel()
                self._gradient_sums[tracked] = sum_of_squares

    def after_update(self, tracked: Tracked) -> None:
        if self.result.full_at:
            return
        shard, values = self._shards[tracked], tracked.values
        gap = ShardedTensor([shard.values], shard.updates).measure(values, shard.values.offsets)
        change, gradient = gap.error**2 * values.numel(), self._gradient_sums.get(tracked)
        self.result.has_gradients |= gradient is not None
        self.result.has_moved |= bool(change)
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
        values = store_shard(tracked.values, path)
        values = replace(values, offsets=tracked.offsets, whole_shape=tracked.whole_shape)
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
            identity=tracked.identity or self._numbered(f"{parameter.shape} {owners}"),
            digest=self._numbered(f"{tracked.identity}{digests}"),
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


def _settings_of(group: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield the numbers in a parameter group. A schedule's own are covered by the learning rate."""
    for name, value in group.items():
        parts = value if isinstance(value, tuple | list) and name != "params" else [value]
        for number, part in enumerate(parts):
            if type(part) in (int, float) and "lr" not in str(name).split("_"):
                yield (f"{name}[{number}]" if parts is value else str(name)), part


def _is_for_sharding() -> bool:
    frames = callers.frames_from(currentframe())
    paths = (frame.f_code.co_filename for frame in frames)
    return any(path.startswith(files.FSDP) or partitions.ZERO_CODE in path for path in paths)
