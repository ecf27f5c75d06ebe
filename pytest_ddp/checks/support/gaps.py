"""Measuring how far apart two tensors of one shape are. All arithmetic is in double precision."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LargestGap:
    """The element at which two tensors are furthest apart."""

    #: The absolute difference. It is infinite if either value is not finite.
    size: float
    #: Empty for tensors of no dimensions.
    index: list[int]
    values: tuple[Any, Any]

    @classmethod
    def between(cls, one: Tensor, other: Tensor) -> "LargestGap":
        apart = distance(one, other)
        index = [int(i) for i in torch.unravel_index(apart.argmax(), apart.shape)]
        values = one[tuple(index)].item(), other[tuple(index)].item()
        return cls(float(apart.max()), index, values)

    def describe(self, first: str, second: str) -> str:
        """Return the words that follow "differs", as in `by 2: 1 on rank 0, 3 on rank 1`.

        `first` and `second` say where each value comes from, such as "on rank 0".
        """
        if not math.isfinite(self.size):
            amount = "in finiteness"
        elif self.index:
            amount = f"by up to {self.size:.3g}"
        else:
            amount = f"by {self.size:.3g}"
        digits = 6 if self.index else 10
        one, other = (_format_number(value, digits) for value in self.values)
        position = f" at {self.index}" if self.index else ""
        return f"{amount}: {one} {first}, {other} {second}{position}"


def to_double(tensor: Tensor) -> Tensor:
    """Convert to float64, or to complex128 if the tensor is complex."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def rms(tensor: Tensor) -> float:
    """Return the root mean square of the elements, or 0 if there are none."""
    return float(to_double(tensor).norm()) / math.sqrt(max(1, tensor.numel()))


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


def scale_factor(values: Tensor, base: Tensor, rtol: float) -> float | None:
    """Return the number that `base` must be multiplied by to give `values`, within `rtol`.

    It is None if `values` is not a multiple of `base`.
    """
    scaled, unscaled = to_double(values).reshape(-1), to_double(base).reshape(-1)
    if not float(unscaled.norm()) > 0:
        return None
    best_fit = float((torch.vdot(unscaled, scaled) / torch.vdot(unscaled, unscaled)).real)
    residual = (scaled - best_fit * unscaled).norm()
    return best_fit if residual <= rtol * scaled.norm() else None


def _format_number(value: Any, digits: int) -> str:
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.{digits}g}"
    return str(value)
