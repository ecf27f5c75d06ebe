"""The one way to compare two values, and to say how they differ.

A `Gap` measures two tensors of one shape, a `Tolerance` says whether a gap matters, and
`difference` does both and puts the result into words. All arithmetic is in double precision, on a
chunk at a time, so that it needs little memory.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._common.text import distinct_numbers
from pytest_ddp._state import tensors
from pytest_ddp._state.store import StoredTensor

#: What `state_entries.comparable` makes of any value, or a stored copy of that.
Comparable = Tensor | StoredTensor | str
#: Sums of squares cannot show that a tensor is a multiple of another any more exactly than this.
_FINEST_FIT = 1e-6
#: How many characters of a text a report shows.
_SHOWN = 200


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
        """Take in the next chunk of each tensor."""
        apart, first, second = _distance(one, other), _to_double(one), _to_double(other)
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
        amount = f"by up to {self.size:.3g}" if index else f"by {self.size:.3g}"
        if not math.isfinite(self.size):
            amount = "in finiteness"
        one, other = _format_numbers(*self.values)
        position = f" at {index}" if index else ""
        return f"{amount}: {one} {first}, {other} {second}{position}"


@dataclass(frozen=True)
class Tolerance:
    """The error that a tensor may have. Errors and sizes are root mean squares."""

    #: The allowed error, as a fraction of the tensor's own size.
    relative: float
    #: A further allowance, as a fraction of the largest tensor of its kind, such as the model's
    #: largest gradient. It is for a tensor that would be zero without rounding.
    floor: float = 0.0
    #: In `difference`, limit the error of the worst element, and not the root mean square.
    of_each_element: bool = False

    @staticmethod
    def for_dtype(dtype: torch.dtype) -> "Tolerance":
        """Return how far rounding alone can move a gradient that is computed in this dtype."""
        return next((found for known, found in _BY_DTYPE if _eps(dtype) <= _eps(known)), LOOSEST)

    def allows(self, error: float, size: float, largest_size: float) -> bool:
        """Tell whether rounding could give this `error` to a tensor of this `size`."""
        return error <= self.relative * size + self.floor * largest_size


EXACT = Tolerance(0.0)
#: A sum in another order is off by a few roundings, and deep models compound that. float32 and
#: float64 have digits to spare for it. The half-precision types get about ten roundings and one,
#: since more would hide real faults.
_BY_DTYPE = [
    (torch.float64, Tolerance(1e-9, 1e-13)),
    (torch.float32, Tolerance(1e-4, 2e-6)),
    (torch.float16, Tolerance(1e-2, 1e-3)),
    (torch.bfloat16, Tolerance(5e-2, 8e-3)),
]
#: The tolerance of float8, and so the most that rounding can explain in any dtype.
LOOSEST = Tolerance(0.2, 5e-2)


def tolerance_for(epsilon: float, rtol: float | None) -> Tolerance:
    """Return the tolerance for arithmetic of this precision, or for the user's `rtol`."""
    fitting = (dtype for dtype, _ in _BY_DTYPE if epsilon <= torch.finfo(dtype).eps)
    usual = Tolerance.for_dtype(next(fitting, torch.float8_e4m3fn))
    return usual if rtol is None else Tolerance(rtol, usual.floor * rtol / usual.relative)


def difference(
    actual: Comparable, expected: Comparable, tolerance: Tolerance, labels: tuple[str, str]
) -> str:
    """Say how two values differ, in words that follow their name. Return "" if they agree.

    The labels say where each comes from: `is 'a' in this run, and 'b' in the whole run`.
    """
    if isinstance(actual, str) or isinstance(expected, str) or actual.shape != expected.shape:
        one, other = _outline(actual), _outline(expected)
        if one == other:
            return ""
        one, other = _around_first_difference(one, other)
        return f"is {one} {labels[0]}, and {other} {labels[1]}"
    if actual.dtype == expected.dtype and all(map(torch.equal, _chunks(actual), _chunks(expected))):
        return ""
    gap, size = Gap.between(actual, expected), rms(expected, finite_only=True)
    if tolerance.allows(gap.size if tolerance.of_each_element else gap.error, size, size):
        return ""
    return f"differs {gap.describe(*labels)}"


def is_close(base: Tensor, other: Tensor, rtol: float, atol: float) -> bool:
    """Like `torch.allclose`, but two NaNs are equal, and large integers are compared exactly."""
    allowed = atol + rtol * _to_double(base).abs().nan_to_num(nan=0, posinf=0)
    return bool((_distance(base, other) <= allowed).all())


def rms(tensor: Tensor | StoredTensor, *, finite_only: bool = False) -> float:
    """Return the root mean square of the elements, or 0 if there are none."""
    total, count = 0.0, 0
    for chunk in map(_to_double, _chunks(tensor)):
        total += float((chunk.nan_to_num(0, 0, 0) if finite_only else chunk).norm()) ** 2
        count += len(chunk)
    return math.sqrt(total / max(1, count))


def peak(tensor: Tensor | StoredTensor) -> float:
    """Return the largest absolute element. It is infinite if any is not finite."""
    peaks = (float(_to_double(chunk).abs().max()) for chunk in _chunks(tensor))
    return max((math.inf if math.isnan(value) else value for value in peaks), default=0.0)


def least_precise(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=_eps)


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def _to_double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _distance(one: Tensor, other: Tensor) -> Tensor:
    """Return the absolute difference of each pair of elements.

    Two NaNs count as equal, and a NaN is infinitely far from any number.
    """
    first, second = _to_double(one), _to_double(other)
    apart = (first - second).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    if not (one.is_floating_point() or one.is_complex()):
        # Two different large integers can round to the same float64.
        return apart.maximum((one != other).double())
    return apart.masked_fill((first == second) | (first.isnan() & second.isnan()), 0)


def _chunks(tensor: Tensor | StoredTensor) -> Iterator[Tensor]:
    return tensor.chunks() if isinstance(tensor, StoredTensor) else tensors.chunks(tensor)


def _outline(value: Comparable) -> str:
    if isinstance(value, str):
        return value
    return f"{tensors.dtype_name(value.dtype)}{list(value.shape)}"


def _around_first_difference(one: str, other: str) -> tuple[str, str]:
    """Cut two long texts down to one line each, which still differ."""
    one, other = one.replace("\n", r"\n"), other.replace("\n", r"\n")
    pairs = enumerate(zip(one, other, strict=False))
    first = next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
    start = first - _SHOWN // 2 if first >= _SHOWN else 0

    def cut(text: str) -> str:
        end = start + _SHOWN
        return ("..." if start else "") + text[start:end] + ("..." if text[end:] else "")

    return cut(one), cut(other)


def _format_numbers(one: Any, other: Any) -> Sequence[str]:
    if isinstance(one, float) and isinstance(other, float):
        return [text.replace("nan", "NaN") for text in distinct_numbers(one, other)]
    return str(one), str(other)
