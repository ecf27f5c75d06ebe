"""Comparing the weights and the results with which two runs of a job have ended."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._probe.training import weights_file
from pytest_ddp._state.compare import Gap, rms
from pytest_ddp._state.shards import put_together
from pytest_ddp._state.state_entries import comparable_values
from pytest_ddp._state.tensors import dtype_and_shape

#: A parameter's whole shape, and each of a rank's pieces of it after its offsets.
_Stored = tuple[list[int], list[tuple[list[int], Tensor]]]
#: How many roundings of its dtype a value may be off by, whatever the tolerance.
_ROUNDINGS = 4
_HERE, _THERE = "in this run", "in the whole run"


@dataclass(frozen=True)
class Weights:
    """The parameters of each rank's optimizers. They are read from disk as they are needed."""

    by_rank: list[list[_Stored]]

    @classmethod
    def load(cls, folder: Path, moment: str, world_size: int) -> "Weights":
        paths = (Path(weights_file(str(folder), moment, rank)) for rank in range(world_size))
        return cls([torch.load(path, mmap=True) if path.exists() else [] for path in paths])

    def __bool__(self) -> bool:
        return any(self.by_rank)

    def of_rank(self, rank: int) -> list[Tensor]:
        """Return what the rank has of each parameter."""
        return [pieces[0][1] for _, pieces in self.by_rank[rank] if pieces]

    def whole(self) -> list[Tensor]:
        """Return each parameter put together from its shards; for a pipeline, stage by stage."""
        stages: dict[str, list[list[_Stored]]] = {}
        for stored in self.by_rank:
            stages.setdefault(str([shape for shape, _ in stored]), []).append(stored)
        return [_joined(same) for ranks in stages.values() for same in zip(*ranks, strict=True)]


def _joined(by_rank: Sequence[_Stored]) -> Tensor:
    return put_together(by_rank[0][0], [piece for _, own in by_rank for piece in own])


def weight_difference(ours: Weights, last: Weights, first: Weights, rtol: float) -> str:
    """Say how our weights differ from the `last` of the whole run; empty if they do not.

    They may by `rtol` of the distance that training has moved the model from its `first` weights.
    """
    if len(ours.by_rank) == len(last.by_rank):
        ranks = range(len(last.by_rank))
        views = [(f" on rank {r}", [w.of_rank(r) for w in (ours, last, first)]) for r in ranks]
    else:
        views = [("", [weights.whole() for weights in (ours, last, first)])]
    for where, (own, expected, initial) in views:
        moves = (gap.error for _, gap in _closest(expected, initial))
        allowed = rtol * max(filter(math.isfinite, moves), default=0.0)
        for position, gap in _closest(own, expected):
            if not gap.error <= allowed + _rounding(own[position]):
                name = f"parameter {position} ({dtype_and_shape(own[position])}){where}"
                return f"{name} differs {gap.describe(_HERE, _THERE)}"
    return ""


def _closest(tensors: list[Tensor], others: list[Tensor]) -> Iterator[tuple[int, Gap]]:
    """Measure each tensor against its partner, or against the nearest if the lists are unlike.

    A job that resumes in a later phase may make other optimizers than the whole run did.
    """
    are_alike = [one.shape for one in tensors] == [one.shape for one in others]
    for position, tensor in enumerate(tensors):
        partners = [others[position]] if are_alike else others
        gaps = [Gap.between(tensor, other) for other in partners if other.shape == tensor.shape]
        if gaps and tensor.numel():
            yield position, min(gaps, key=lambda gap: gap.error)


def result_differences(ours: Sequence[Any], theirs: Sequence[Any], rtol: float) -> dict[str, str]:
    """Say, by its label, how each value differs that a rank has returned in two runs."""
    found = {}
    for rank, results in enumerate(zip(ours, theirs, strict=False)):
        own, expected = map(comparable_values, results)
        for label in dict.fromkeys([*expected, *own]):
            if text := _difference(own.get(label, "absent"), expected.get(label, "absent"), rtol):
                found[f"{label} that rank {rank} returns"] = text
    return found


def _difference(own: Tensor | str, expected: Tensor | str, rtol: float) -> str:
    if isinstance(own, Tensor) and isinstance(expected, Tensor) and own.shape == expected.shape:
        gap = Gap.between(own, expected)
        is_inexact = own.is_floating_point() or own.is_complex()
        allowed = rtol * rms(expected, finite_only=True) + _rounding(own) if is_inexact else 0.0
        return "" if gap.error <= allowed else f"differs {gap.describe(_HERE, _THERE)}"
    one, other = (dtype_and_shape(v) if isinstance(v, Tensor) else v for v in (own, expected))
    return "" if one == other else f"is {one} {_HERE}, and {other} {_THERE}"


def _rounding(tensor: Tensor) -> float:
    """Half-precision weights take few steps of their own size, so for them none is allowed."""
    if not tensor.is_floating_point() or tensor.element_size() < 4:
        return 0.0
    return _ROUNDINGS * torch.finfo(tensor.dtype).eps * rms(tensor, finite_only=True)
