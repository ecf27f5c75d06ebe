"""How far rounding alone can move a gradient, in each floating-point dtype."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tolerance:
    """The error that a gradient may have. Errors and sizes are root mean squares."""

    #: The allowed error, as a fraction of the gradient's own size.
    relative: float
    #: A further allowance, as a fraction of the model's largest gradient. It is for a gradient
    #: that would be zero without rounding.
    floor: float

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "Tolerance":
        return next((one for known, one in _BY_DTYPE if _eps(dtype) <= _eps(known)), LOOSEST)

    def allows(self, error: float, size: float, largest_size: float) -> bool:
        """Tell whether rounding could give this `error` to a gradient of this `size`."""
        return error <= self.relative * size + self.floor * largest_size


_BY_DTYPE = [
    (torch.float64, Tolerance(1e-9, 1e-13)),
    (torch.float32, Tolerance(1e-4, 2e-6)),
    (torch.float16, Tolerance(1e-2, 1e-3)),
    (torch.bfloat16, Tolerance(5e-2, 8e-3)),
]
#: The tolerance of float8, and so the most that rounding can explain in any dtype.
LOOSEST = Tolerance(0.2, 5e-2)


def least_precise(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=_eps)


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
