"""Comparing the weights and the results with which a resumed run and the whole run have ended."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._protocol.jobs import StoredShard
from pytest_ddp._state.compare import EXACT, Gap, Tolerance, difference, rms
from pytest_ddp._state.shards import ShardedTensor, stored_at
from pytest_ddp._state.state_entries import comparable_values
from pytest_ddp._state.store import StoredTensor
from pytest_ddp._state.tensors import dtype_name

#: For each rank, its part of each parameter of its optimizers.
Weights = Sequence[Sequence[StoredShard]]
_Tensors = Sequence[Tensor | StoredTensor]
#: A value may be off by so many roundings of its dtype, whatever the tolerance: DDP sums in another
#: order once it has rebuilt its buckets, which a resumed run does at a later step.
_ROUNDINGS = 4
_LABELS = "in this run", "in the whole run"


def weight_difference(ours: Weights, last: Weights, first: Weights, rtol: float) -> str:
    """Say how our weights differ from the `last` of the whole run; empty if they do not.

    They may by `rtol` of the distance that training has moved the model from its `first` weights.
    """
    views: dict[str, list[_Tensors]] = {}
    if len(ours) == len(last):
        for rank, three in enumerate(zip(ours, last, first, strict=True)):
            views[f" on rank {rank}"] = [list(map(stored_at, shards)) for shards in three]
    else:
        views[""] = [_whole(weights) for weights in (ours, last, first)]
    for where, (actual, expected, initial) in views.items():
        moves = (gap.error for _, gap in _closest(expected, initial))
        allowed = rtol * max(filter(math.isfinite, moves), default=0.0)
        for position, gap in _closest(actual, expected):
            own = actual[position]
            if not gap.error <= allowed + _rounding(own.dtype) * rms(own, finite_only=True):
                kind = f"{dtype_name(own.dtype)}{list(own.shape)}"
                return f"parameter {position} ({kind}){where} differs {gap.describe(*_LABELS)}"
    return ""


def result_differences(ours: Sequence[Any], theirs: Sequence[Any], rtol: float) -> dict[str, str]:
    """Say, by its label, how each value differs that a rank has returned in two runs."""
    found = {}
    for rank, results in enumerate(zip(ours, theirs, strict=False)):
        own, expected = map(comparable_values, results)
        for label in dict.fromkeys([*expected, *own]):
            value = own.get(label, "absent")
            tolerance = EXACT
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                tolerance = Tolerance(rtol + _rounding(value.dtype))
            if text := difference(value, expected.get(label, "absent"), tolerance, _LABELS):
                found[f"{label} that rank {rank} returns"] = text
    return found


def _whole(weights: Weights) -> _Tensors:
    """Return each parameter put together from its shards; for a pipeline, stage by stage."""
    stages: defaultdict[str, list[Sequence[StoredShard]]] = defaultdict(list)
    for own in weights:
        stages[str([shard.whole_shape for shard in own])].append(own)
    parameters = (shards for ranks in stages.values() for shards in zip(*ranks, strict=True))
    return [ShardedTensor(shards).whole() for shards in parameters]


def _closest(tensors: _Tensors, others: _Tensors) -> Iterator[tuple[int, Gap]]:
    """Measure each tensor against its partner, or against the nearest if the lists are unlike.

    A job that resumes in a later phase may make other optimizers than the whole run did.
    """
    are_alike = [tensor.shape for tensor in tensors] == [other.shape for other in others]
    for position, tensor in enumerate(tensors):
        partners = [others[position]] if are_alike else others
        gaps = [Gap.between(tensor, other) for other in partners if other.shape == tensor.shape]
        if gaps and tensor.shape.numel():
            yield position, min(gaps, key=lambda gap: gap.error)


def _rounding(dtype: torch.dtype) -> float:
    """Half-precision weights take few steps of their own size, so for them none is allowed."""
    is_precise = dtype.is_floating_point and dtype.itemsize >= 4
    return _ROUNDINGS * torch.finfo(dtype).eps if is_precise else 0.0
