"""Finding the gradients that differ from those of a single process."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_ddp.checks.gradients.tolerance import LOOSEST, Tolerance
from pytest_ddp.checks.support.gaps import LargestGap, distance, rms, scale_factor, to_double

#: Whole gradients on the CPU, by parameter name. A parameter without a gradient has None.
Gradients = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class GradientMismatch:
    """One parameter whose gradient on this rank is not the one that a single process computes."""

    name: str
    #: What follows "the gradient of <name>" in a sentence.
    text: str
    #: The error as a fraction of the right gradient; infinite if that is zero.
    relative_error: float
    #: Whether rounding in some less precise dtype than the parameters' could explain it.
    may_be_rounding: bool
    #: Whether the gradient is absent or all zeros, although a single process has one.
    missing: bool = False
    #: If the gradient is just a multiple of the right one, that multiple.
    factor: float | None = None


def find_mismatches(
    actual: Gradients,
    expected: Gradients,
    unreduced_sizes: Mapping[str, float],
    tolerance: Tolerance,
) -> list[GradientMismatch]:
    """Compare each expected gradient with the actual one, and describe those that differ.

    `unreduced_sizes` has the size of each gradient before the reduction over the ranks. Large terms
    can cancel in that reduction and leave their rounding errors, so they widen the tolerance.
    """
    sizes = {name: 0.0 if one is None else rms(one) for name, one in expected.items()}
    largest = max(sizes.values(), default=0.0)
    mismatches = []
    for name, right in expected.items():
        got = actual[name]
        if got is None and right is None:
            continue
        error = rms(distance(_or_zeros(got, like=right), _or_zeros(right, like=got)))
        size, largest_size = sizes[name], max(largest, unreduced_sizes.get(name, 0.0))
        if tolerance.allows(error, size, largest_size):
            continue
        text, missing, factor = _describe(got, right, tolerance)
        relative_error = error / size if size else math.inf
        may_be_rounding = LOOSEST.allows(error, size, largest_size)
        mismatches.append(
            GradientMismatch(name, text, relative_error, may_be_rounding, missing, factor)
        )
    return mismatches


def _describe(
    got: Tensor | None, right: Tensor | None, tolerance: Tolerance
) -> tuple[str, bool, float | None]:
    """Return the `text`, `missing` and `factor` of a mismatch."""
    actual, expected = _or_zeros(got, like=right), _or_zeros(right, like=got)
    if right is not None and not actual.any():
        state, norm = "missing" if got is None else "zero", float(to_double(right).norm())
        return f"is {state}, where one process has one of norm {norm:.3g}", True, None
    gap = LargestGap.between(actual, expected).describe("on the ranks", "in one process")
    return f"differs {gap}", False, scale_factor(actual, expected, rtol=2 * tolerance.relative)


def _or_zeros(gradient: Tensor | None, *, like: Tensor | None) -> Tensor:
    if gradient is None:
        assert like is not None
        return torch.zeros_like(like)
    return gradient
