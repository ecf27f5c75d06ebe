"""Finding the gradients that differ from those of a single process."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from pytest_ddp._state.compare import LOOSEST, Gap, Tolerance

#: Rounding errors in fewer elements than this can be a multiple of other such errors by chance.
_ENOUGH_ELEMENTS = 4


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


@dataclass(frozen=True)
class GradientPair:
    """One parameter's gradient on this rank, beside that of a single process."""

    gap: Gap
    #: This rank has no gradient at all.
    is_absent: bool
    #: The largest size on any rank before the reduction. Large terms can cancel in the reduction
    #: and leave their rounding errors, so this widens the tolerance.
    unreduced_size: float


def find_mismatches(
    pairs: Mapping[str, GradientPair], tolerances: Mapping[str, Tolerance]
) -> list[GradientMismatch]:
    """Describe the gradients that differ by more than rounding could explain."""
    largest = max((pair.gap.size_of_other for pair in pairs.values()), default=0.0)
    found = (_judge(name, pair, largest, tolerances[name]) for name, pair in pairs.items())
    return [mismatch for mismatch in found if mismatch is not None]


def _judge(
    name: str, pair: GradientPair, largest: float, tolerance: Tolerance
) -> GradientMismatch | None:
    gap, size = pair.gap, pair.gap.size_of_other
    # This comes before any tolerance, which could hide all of a small gradient.
    if _is_missing(pair, largest):
        state, norm = "missing" if pair.is_absent else "zero", size * math.prod(gap.shape) ** 0.5
        text = f"is {state}, where one process has one of norm {norm:.3g}"
        return GradientMismatch(name, text, 1.0, may_be_rounding=False, missing=True)
    largest, factor = max(largest, pair.unreduced_size), gap.factor(2 * tolerance.relative)
    is_multiple = bool(factor) and min(gap.nonzeros) >= _ENOUGH_ELEMENTS
    # Rounding does not scale a gradient, so one that is a clean multiple gets no floor.
    if tolerance.allows(gap.error, size, 0.0 if is_multiple else largest):
        return None
    return GradientMismatch(
        name,
        f"differs {gap.describe('on the ranks', 'in one process')}",
        relative_error=gap.error / size if size else math.inf,
        may_be_rounding=LOOSEST.allows(gap.error, size, largest),
        factor=factor or None,
    )


def _is_missing(pair: GradientPair, largest: float) -> bool:
    """Say whether the gradient is absent, or zero where cancelling terms cannot have made it so."""
    own, expected = pair.gap.nonzeros
    if own or not expected:
        return False
    noise = Tolerance.for_dtype(torch.float32).floor * largest
    return pair.is_absent or (not pair.unreduced_size and pair.gap.size_of_other > noise)
