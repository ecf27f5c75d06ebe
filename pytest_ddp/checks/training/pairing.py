"""Finding a parameter's partner in the first run by its first values, since names may differ.

A pipeline's stage numbers its layers anew, and hand-made tensor parallelism holds slices.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from pytest_ddp._state import tensors
from pytest_ddp.checks.training.storage import StoredParameter
from pytest_ddp.checks.training.updates import Tracked

#: First values may differ by this many roundings, as when they were computed from data.
_ROUNDINGS = 4
#: A gradient that is further off than this share of its size says nothing of its partner.
_FAR = 0.2
#: The most slices that one dimension is taken to be cut into.
_MOST_SLICES = 64


class Partner(NamedTuple):
    """A parameter of the first run, and where in it this rank's part begins."""

    position: int
    stored: StoredParameter
    offsets: tuple[int, ...]


class Pairing:
    """Gives out each part of each stored parameter once."""

    def __init__(self, baseline: Sequence[StoredParameter]) -> None:
        self._baseline = baseline
        self._taken: set[tuple[int, tuple[int, ...]]] = set()

    def by_values(self, one: Tracked) -> Partner | None:
        """Among those that begin equal, as biases of zeros do, take the nearest in gradient."""
        fitting = [partner for partner in self._candidates(one) if _begins_equal(one, partner)]
        if len(fitting) > 1:
            fitting.sort(key=lambda partner: _distance(one, partner))
        return self._take(fitting)

    def by_name(self, one: Tracked) -> Partner | None:
        """Return the partner of a parameter that has begun with other values."""
        whole = list(one.parameter.shape)
        alike = [p for p in self._candidates(one) if p.stored.first.whole_shape == whole]
        return self._take(sorted(alike, key=lambda partner: partner.stored.first.name != one.name))

    def _take(self, partners: list[Partner]) -> Partner | None:
        for partner in partners:
            self._taken.add((partner.position, partner.offsets))
            return partner
        return None

    def _candidates(self, one: Tracked) -> Iterator[Partner]:
        shape, offsets = list(one.parameter.shape), one.offsets
        for position, stored in enumerate(self._baseline):
            for start in _places(shape, stored.first.whole_shape):
                at = tuple(a + b for a, b in zip(start, offsets, strict=True))
                if (position, at) not in self._taken:
                    yield Partner(position, stored, at)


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
            yield [start * (one == dim) for one in range(len(shape))]


def _begins_equal(one: Tracked, partner: Partner) -> bool:
    values = one.values
    if tensors.dtype_name(values.dtype) != partner.stored.first.dtype:
        return False
    allowed = _ROUNDINGS * torch.finfo(values.dtype).eps
    # The first row alone rules out nearly all.
    for own in (torch.atleast_1d(values)[:1], values):
        gap = partner.stored.measure(own, partner.offsets, "values", 0)
        if not gap.error <= allowed * gap.size_of_other:
            return False
    return True


def _distance(one: Tracked, partner: Partner) -> tuple[float, bool, bool]:
    """Where no gradient is near, or this rank has none, the shape and the name must tell."""
    gradient, first, error = one.gradient, partner.stored.first, _FAR
    if gradient is not None and gradient.numel():
        gap = partner.stored.measure(gradient, partner.offsets, "gradient", 1)
        if gap.error < _FAR * gap.size_of_other:
            error = gap.error / gap.size_of_other
    return error, first.whole_shape != list(one.parameter.shape), first.name != one.name
