"""A rank of a later run of `assert_same_training`: it compares each update with the first run's.

Then it takes the first run's gradient and values over. So every step starts from the same weights
in both runs, rounding cannot build up, and a fault in one step hides no fault of another kind. The
gradient is replaced too, because Adam would turn the noise in one that should be zero into a full
step. That overwrites tensors, which is why these comparisons are made in the rank.

Parameters are paired by their first values, since names may differ: a pipeline's stage numbers its
layers anew, and hand-made tensor parallelism holds slices.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._common.text import distinct_numbers
from pytest_ddp._probe.training import Tracked, TrainingRecorder, UpdateSummary
from pytest_ddp._protocol.jobs import (
    HERE,
    THERE,
    DifferenceKind,
    ParameterDifference,
    TrainedShard,
    TrainingPlan,
)
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import Gap, Tolerance, tolerance_for
from pytest_ddp._state.hashing import digest_tensor
from pytest_ddp._state.shards import ShardedTensor, stored_at
from pytest_ddp._state.state_entries import matches_any
from pytest_ddp.trace.journal import JournalWriter

#: One activation on the other side of a kink changes one term of a gradient. With a few thousand
#: terms of random signs, that is about this share of it.
_SLIGHT = 2e-2
#: A schedule may compute a learning rate in float32, which has seven digits.
_RATE_RTOL = 1e-6
#: A fault repeats in every step, so each parameter reports a kind only twice. The first time may be
#: just the effect of other initial weights.
_MOST_REPORTS = 2
#: First values may differ by this many roundings, as when they were computed from data.
_ROUNDINGS = 4
#: A gradient that is further off than this share of its size says nothing of its partner. No
#: dtype's rounding explains more.
_FAR = 0.2
#: The most slices that one dimension is taken to be cut into. Each costs a read of the disk.
_MOST_SLICES = 64


@dataclass(eq=False)
class _Partner:
    """A parameter of the first run, and the part of it that one of this rank's corresponds to."""

    #: In the plan's baseline.
    position: int
    shards: list[TrainedShard]
    offsets: list[int]
    shape: list[int]
    #: For the update in progress: the first run's summary, how the gradient differs by more than
    #: rounding, and whether the first run's has taken its place.
    current: UpdateSummary | None = None
    fault: ParameterDifference | None = None
    is_replaced: bool = False
    first: TrainedShard = field(init=False)

    def __post_init__(self) -> None:
        self.first = self.shards[0]

    def values(self, number: int) -> ShardedTensor:
        return ShardedTensor([shard.values for shard in self.shards], number)

    def gradient(self, number: int) -> ShardedTensor:
        return ShardedTensor([shard.gradients for shard in self.shards], number)

    def summary(self, number: int) -> UpdateSummary:
        """Return an update's summary, with root mean squares over the whole parameter for sums."""
        rows = (stored_at(shard.summaries, number).load().tolist() for shard in self.shards)
        found = [UpdateSummary(*row) for row in rows]
        elements = max(1, math.prod(self.first.values.whole_shape))
        return found[0]._replace(
            gradient=math.sqrt(sum(summary.gradient for summary in found) / elements),
            change=math.sqrt(sum(summary.change for summary in found) / elements),
        )


class Follower(TrainingRecorder):
    """Writes a `ParameterDifference` for what is not as in the first run."""

    def __init__(self, journal: JournalWriter, plan: TrainingPlan) -> None:
        super().__init__(journal, plan)
        self._partners: dict[Tracked, _Partner] = {}
        self._seen: set[Tracked] = set()
        self._taken: set[tuple[int, ...]] = set()
        self._reports: Counter[tuple[Tracked, str]] = Counter()
        #: The largest sizes of a gradient and of an update so far, beside which rounding is small.
        self._largest_gradient = self._largest_change = 0.0
        self._tolerance = Tolerance.for_dtype(torch.float64)

    def before_update(self, updating: list[Tracked]) -> None:
        self._pair([tracked for tracked in updating if tracked not in self._seen])
        compared, epsilon = [], self.result.epsilon
        for tracked in filter(self._partners.__contains__, updating):
            partner = self._partners[tracked]
            partner.current, partner.fault, partner.is_replaced = None, None, False
            if tracked.updates < partner.first.updates:
                summary = partner.current = partner.summary(tracked.updates)
                self._largest_gradient = max(self._largest_gradient, summary.gradient)
                self._largest_change = max(self._largest_change, summary.change)
                epsilon = max(epsilon, summary.epsilon)
                # Without both gradients, the update itself shows whether that matters.
                if summary.has_gradient and (gradient := tracked.gradient) is not None:
                    compared.append((tracked, gradient, summary.gradient))
        self._tolerance = tolerance_for(epsilon, self.plan.rtol)
        for tracked, gradient, size in compared:
            self._compare_gradient(tracked, gradient, size)

    def after_update(self, tracked: Tracked) -> None:
        if (partner := self._partners.get(tracked)) is None:
            return
        if (summary := partner.current) is None:
            self._note(tracked, "count", f"is updated {HERE}, and no longer {THERE}")
            return
        if summary.step != tracked.step:
            text = f"is updated in step {tracked.step} {HERE}, and in {summary.step:.0f} {THERE}"
            self._note(tracked, "timing", text, step=min(tracked.step, int(summary.step)))
        stored = partner.values(tracked.updates)
        gap = stored.measure(tracked.values, partner.offsets)
        is_off = not self._allows(tracked, gap, summary.change)
        if partner.fault and (is_off or tracked.has_final_gradient):
            self._report(tracked, partner.fault)
        if not _rates_agree(tracked.rate, summary.rate):
            ours, theirs = distinct_numbers(tracked.rate, summary.rate)
            text = f"is {ours} {HERE}, and {theirs} {THERE}"
            self._note(tracked, "rate", text, rates=[tracked.rate, summary.rate])
        elif is_off and (partner.is_replaced or not partner.fault):
            self._note(
                tracked,
                "update",
                f"differs {gap.describe(HERE, THERE)}",
                relative_error=_share(gap.error, summary.change),
                had_same_gradient=partner.is_replaced,
            )
        stored.copy_into(tracked.values, partner.offsets)

    def at_end(self) -> None:
        result = self.result
        for tracked, partner in self._partners.items():
            result.paired.append(partner.position)
            is_slice = partner.first.values.whole_shape != tracked.whole_shape
            if is_slice and not result.wrapper:
                result.model_ranks = result.data_ranks
            if tracked.updates < partner.first.updates:
                step = int(partner.summary(tracked.updates).step)
                self._note(tracked, "count", f"is updated {THERE}, and no longer {HERE}", step=step)
            elif tracked.updates == partner.first.updates and tracked.still_has(partner.shape):
                gap = partner.values(tracked.updates + 1).measure(tracked.values, partner.offsets)
                if gap.size_of_other and not self._allows(tracked, gap, self._largest_change):
                    text = f"differs {gap.describe(HERE, THERE)}"
                    self._note(tracked, "end", text, step=result.steps)

    def _compare_gradient(self, tracked: Tracked, gradient: Tensor, size: float) -> None:
        partner = self._partners[tracked]
        stored = partner.gradient(tracked.updates)
        gap = stored.measure(gradient, partner.offsets)
        if not self._tolerance.allows(gap.error, size, self._largest_gradient):
            partner.fault = ParameterDifference(
                tracked.step,
                "gradient",
                tracked.name,
                f"gets a gradient that differs {gap.describe(HERE, THERE)}",
                _share(gap.error, size),
                factor=gap.factor(self._tolerance.relative),
                elements=gradient.numel(),
                shard=f"{partner.position} {partner.offsets}",
                gradient=digest_tensor(gradient),
                values=digest_tensor(tracked.values),
                is_slight=gap.error <= _SLIGHT * size,
            )
        # Of a sparse gradient, this is only a dense copy.
        is_view = getattr(tracked.parameter.grad, "layout", None) == torch.strided
        if is_view and (tracked.has_final_gradient or not partner.fault):
            stored.copy_into(gradient, partner.offsets)
            partner.is_replaced = True

    def _allows(self, tracked: Tracked, gap: Gap, change: float) -> bool:
        """Values may also be off by one rounding of their own dtype, however small the change."""
        rounding = torch.finfo(tracked.values.dtype).eps * gap.size_of_other
        rounding = rounding if math.isfinite(rounding) else 0.0
        return self._tolerance.allows(gap.error - rounding, change, self._largest_change)

    def _note(
        self, tracked: Tracked, kind: DifferenceKind, text: str, step: int = 0, **details: Any
    ) -> None:
        step = step or tracked.step
        self._report(tracked, ParameterDifference(step, kind, tracked.name, text, **details))

    def _report(self, tracked: Tracked, difference: ParameterDifference) -> None:
        key = tracked, difference.kind
        self._reports[key] += 1
        if self._reports[key] <= _MOST_REPORTS and not matches_any(tracked.name, self.plan.ignore):
            self.journal.record(difference)

    def _pair(self, new: list[Tracked]) -> None:
        """Pair by values first, so that no partner is taken by one that only has its name."""
        self._seen.update(new)
        for tracked in new:
            equal = [p for p in self._candidates(tracked) if _begins_equal(tracked, p)]
            if len(equal) > 1:  # As biases of zeros do.
                equal.sort(key=lambda partner: _distance(tracked, partner))
            if equal:
                self._take(tracked, equal[0])
        for tracked in new:
            if tracked not in self._partners:
                self._pair_by_name(tracked)

    def _pair_by_name(self, tracked: Tracked) -> None:
        values, whole = tracked.values, tracked.whole_shape
        alike = [p for p in self._candidates(tracked) if p.first.values.whole_shape == whole]
        if not alike:
            kind = f"{tensors.dtype_name(values.dtype)}{whole}"
            text = f"({kind}) is trained {HERE}, and nothing like it is {THERE}"
            self._note(tracked, "unpaired", text)
            return
        partner = min(alike, key=lambda partner: partner.first.name != tracked.name)
        gap = partner.values(0).measure(values, partner.offsets)
        text = f"begins with other values: it differs {gap.describe(HERE, THERE)}"
        if (dtype := tensors.dtype_name(values.dtype)) != partner.first.values.dtype:
            text = f"is {dtype} {HERE}, and {partner.first.values.dtype} {THERE}"
        self._note(tracked, "start", text)
        self._take(tracked, partner)
        partner.values(0).copy_into(values, partner.offsets)

    def _take(self, tracked: Tracked, partner: _Partner) -> None:
        self._partners[tracked] = partner
        self._taken.add((partner.position, *partner.offsets))

    def _candidates(self, tracked: Tracked) -> Iterator[_Partner]:
        """Yield each part of the first run's parameters that has the right shape and is free."""
        own, shape = tracked.offsets, list(tracked.values.shape)
        for position, shards in enumerate(self.plan.baseline or ()):
            for starts in _places(tracked.whole_shape, shards[0].values.whole_shape):
                offsets = [start + offset for start, offset in zip(starts, own, strict=True)]
                if (position, *offsets) not in self._taken:
                    yield _Partner(position, shards, offsets, shape)


def _places(shape: list[int], whole: list[int]) -> Iterator[list[int]]:
    """Yield the offsets at which a tensor is all of another, or one of its equal slices."""
    if len(shape) != len(whole):
        return
    cut = [dim for dim in range(len(shape)) if shape[dim] != whole[dim]]
    if not cut:
        yield [0] * len(shape)
    elif len(cut) == 1 and shape[dim := cut[0]] and whole[dim] % shape[dim] == 0:
        starts = range(0, whole[dim], shape[dim])
        for start in starts if len(starts) <= _MOST_SLICES else ():
            yield [start * (other == dim) for other in range(len(shape))]


def _begins_equal(tracked: Tracked, partner: _Partner) -> bool:
    values = tracked.values
    if tensors.dtype_name(values.dtype) != partner.first.values.dtype:
        return False
    allowed = _ROUNDINGS * torch.finfo(values.dtype).eps
    parts = torch.atleast_1d(values)[:1], values  # The first row alone rules out nearly all.
    gaps = (partner.values(0).measure(part, partner.offsets) for part in parts)
    return all(gap.error <= allowed * gap.size_of_other for gap in gaps)


def _distance(tracked: Tracked, partner: _Partner) -> tuple[float, bool, bool]:
    """Go by the first gradient. Where none is near, the shape and the name must tell."""
    gradient, first, error = tracked.gradient, partner.first, _FAR
    if gradient is not None:
        gap = partner.gradient(0).measure(gradient, partner.offsets)
        if gap.error < _FAR * gap.size_of_other:
            error = gap.error / gap.size_of_other
    is_slice = first.values.whole_shape != tracked.whole_shape
    return error, is_slice, first.name != tracked.name


def _rates_agree(ours: float, theirs: float) -> bool:
    """A cosine schedule ends within rounding of 0, which no relative tolerance covers."""
    is_close = math.isclose(ours, theirs, rel_tol=_RATE_RTOL, abs_tol=1e-15)
    return is_close or math.isnan(ours + theirs)


def _share(error: float, size: float) -> float:
    return error / size if size else math.inf
