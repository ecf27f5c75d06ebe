"""Measuring how far apart two tensors of one shape are.

All arithmetic is in double precision, on a piece at a time, so that it needs little memory.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._state import tensors
from pytest_ddp._state.store import StoredTensor

#: Sums of squares cannot show that a tensor is a multiple of another any more exactly than this.
_FINEST_FIT = 1e-6


@dataclass
class Gap:
    """What is known of the difference between `one` tensor and an `other`."""

    shape: Sequence[int]
    #: The largest absolute difference. It is infinite if only one of two values is finite.
    size: float = 0.0
    #: The two elements that are so far apart.
    values: tuple[Any, Any] = (0, 0)
    #: How many elements of each tensor are not zero.
    nonzeros: tuple[int, int] = (0, 0)
    #: The largest absolute value in each tensor.
    peaks: tuple[float, float] = (0.0, 0.0)
    _position: int = 0
    _count: int = 0
    #: Of one * one, other * other, one * other, and the squared difference.
    _sums: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)

    @classmethod
    def between(
        cls, one: Tensor | StoredTensor | None, other: Tensor | StoredTensor | None
    ) -> "Gap":
        """Measure two whole tensors. One of them may be None, which stands for zeros."""
        if one is None or other is None:
            present = other if one is None else one
            assert present is not None
            pairs: Iterable[tuple[Tensor, Tensor]] = (
                (torch.zeros_like(c), c) if one is None else (c, torch.zeros_like(c))
                for c in _chunks(present)
            )
        else:
            present, pairs = one, zip(_chunks(one), _chunks(other), strict=True)
        gap = cls(present.shape)
        for pair in pairs:
            gap.add(*pair)
        return gap

    def add(self, one: Tensor, other: Tensor) -> None:
        """Take in the next piece of each tensor."""
        apart, first, second = distance(one, other), to_double(one), to_double(other)
        at = int(apart.argmax())
        if apart[at] > self.size:
            self.size, self._position = float(apart[at]), self._count + at
            self.values = one[at].item(), other[at].item()
        products = (first, first), (second, second), (first, second), (apart, apart)
        sums = (float(torch.vdot(*pair).real) for pair in products)
        self._sums = tuple(map(sum, zip(self._sums, sums, strict=True)))
        counts = int(first.count_nonzero()), int(second.count_nonzero())
        self.nonzeros = self.nonzeros[0] + counts[0], self.nonzeros[1] + counts[1]
        self.peaks = max(self.peaks[0], peak(first)), max(self.peaks[1], peak(second))
        self._count += len(one)

    @property
    def error(self) -> float:
        """The root mean square of the differences."""
        return math.sqrt(self._sums[3] / max(1, self._count))

    @property
    def size_of_other(self) -> float:
        """The root mean square of the other tensor."""
        return math.sqrt(self._sums[1] / max(1, self._count))

    def factor(self, rtol: float) -> float | None:
        """Return what the other tensor must be multiplied by to give the one, within `rtol`."""
        one, other, product, _ = self._sums
        if not other > 0:
            return None
        residual = one - product * product / other
        return product / other if residual <= max(rtol, _FINEST_FIT) ** 2 * one else None

    def describe(self, first: str, second: str) -> str:
        """Return the words that follow "differs", as in `by 2: 1 on rank 0, 3 on rank 1`.

        `first` and `second` say where each value comes from, such as "on rank 0".
        """
        flat = torch.tensor(self._position, device="cpu")
        index = [int(i) for i in torch.unravel_index(flat, tuple(self.shape))]
        if not math.isfinite(self.size):
            amount = "in finiteness"
        elif index:
            amount = f"by up to {self.size:.3g}"
        else:
            amount = f"by {self.size:.3g}"
        one, other = (_format_number(value, 6 if index else 10) for value in self.values)
        if one == other:
            one, other = (_format_number(value, 17) for value in self.values)
        position = f" at {index}" if index else ""
        return f"{amount}: {one} {first}, {other} {second}{position}"


def to_double(tensor: Tensor) -> Tensor:
    """Convert to float64, or to complex128 if the tensor is complex."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def rms(tensor: Tensor | StoredTensor, *, finite_only: bool = False) -> float:
    """Return the root mean square of the elements, or 0 if there are none."""
    total, count = 0.0, 0
    for chunk in map(to_double, _chunks(tensor)):
        total += float((chunk.nan_to_num(0, 0, 0) if finite_only else chunk).norm()) ** 2
        count += len(chunk)
    return math.sqrt(total / max(1, count))


def peak(tensor: Tensor | StoredTensor) -> float:
    """Return the largest absolute element. It is infinite if any is not finite."""
    peaks = (float(to_double(chunk).abs().max()) for chunk in _chunks(tensor))
    return max((math.inf if math.isnan(one) else one for one in peaks), default=0.0)


def distance(one: Tensor, other: Tensor) -> Tensor:
    """Return the absolute difference of each pair of elements.

    Two NaNs count as equal, and a NaN is infinitely far from any number.
    """
    first, second = to_double(one), to_double(other)
    apart = (first - second).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    if not (one.is_floating_point() or one.is_complex()):
        # Two different large integers can round to the same float64.
        return apart.maximum((one != other).double())
    return apart.masked_fill((first == second) | (first.isnan() & second.isnan()), 0)


def _chunks(tensor: Tensor | StoredTensor) -> Iterator[Tensor]:
    return tensor.chunks() if isinstance(tensor, StoredTensor) else tensors.chunks(tensor)


def _format_number(value: Any, digits: int) -> str:
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.{digits}g}"
    return str(value)
