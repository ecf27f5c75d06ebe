"""Judging a step's gradients against those of one process, and naming the likely cause."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp.checks.support.failures import LikelyCause
from pytest_ddp.checks.support.gaps import LargestGap, distance, rms, scale_factor, to_double

Gradients = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Tolerance:
    """How far rounding can take a gradient, in root mean square."""

    #: As a share of that gradient.
    relative: float
    #: As a share of the model's largest, for a gradient that is zero but for rounding.
    floor: float

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype]) -> "Tolerance":
        eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0)
        return next((found for limit, found in _TOLERANCES if eps <= limit), _LOOSEST)


_TOLERANCES = [
    (torch.finfo(torch.float64).eps, Tolerance(1e-9, 1e-13)),
    (torch.finfo(torch.float32).eps, Tolerance(1e-4, 2e-6)),
    (torch.finfo(torch.float16).eps, Tolerance(1e-2, 1e-3)),
    (torch.finfo(torch.bfloat16).eps, Tolerance(5e-2, 8e-3)),
]
#: For float8.
_LOOSEST = Tolerance(0.2, 5e-2)


@dataclass(frozen=True)
class Mismatch:
    name: str
    #: What follows "the gradient of <name>" in a sentence.
    text: str
    #: The error as a share of the right gradient.
    error: float
    #: A coarser dtype than the parameters' could account for it.
    small: bool
    missing: bool = False
    #: What the right gradient was multiplied by, if that is all.
    factor: float | None = None


def mismatches(
    ours: Gradients, theirs: Gradients, shares: Mapping[str, float], tolerance: Tolerance
) -> list[Mismatch]:
    """`shares` has the size of each gradient before the reduction, in which it may cancel."""
    sizes = {name: 0.0 if one is None else rms(one) for name, one in theirs.items()}
    largest = max(sizes.values(), default=0.0)
    found = []
    for name, right in theirs.items():
        got = ours[name]
        if got is None and right is None:
            continue
        pair = _filled(got, right), _filled(right, got)
        error = rms(distance(*pair))
        floor_scale = max(largest, shares.get(name, 0.0))
        if error <= tolerance.relative * sizes[name] + tolerance.floor * floor_scale:
            continue
        small = error <= _LOOSEST.relative * sizes[name] + _LOOSEST.floor * floor_scale
        share = error / sizes[name] if sizes[name] else math.inf
        if right is not None and not pair[0].any():
            text = f"is {'missing' if got is None else 'zero'}, where one process has one"
            found.append(Mismatch(name, f"{text} of norm {_norm(right)}", share, small, True))
            continue
        gap = LargestGap.between(*pair).describe("on the ranks", "in one process")
        factor = scale_factor(*pair, tolerance.relative * 2)
        found.append(Mismatch(name, f"differs {gap}", share, small, factor=factor))
    return found


def scaling(found: list[Mismatch], sized: int, world_size: int, slack: float) -> LikelyCause | None:
    """The cause, if the wrong gradients are the right ones times one factor.

    `sized` counts their elements: a single number is a multiple of any other.
    """
    factors = [one.factor for one in found if one.factor is not None]
    if len(factors) < len(found) or not all(_near(f, factors[0], 2 * slack) for f in factors):
        return None
    factor = factors[0]
    for power in (1, 2):
        said = f"the world size ({world_size}){' squared' * (power == 2)}"
        if _near(factor, world_size**power, slack):
            return LikelyCause(
                f"it is {world_size**power} times too large, a factor of {said}: the gradients "
                "are summed over the ranks rather than averaged, or the loss is scaled up, "
                "as by accumulating that many micro-batches without dividing",
                "divide a summed gradient by the world size; do not scale a mean loss, since DDP "
                "and FSDP average already",
            )
        if _near(factor, world_size**-power, slack):
            return LikelyCause(
                f"it is {world_size**power} times too small, a factor of {said}: the loss is a "
                "sum over the rows or is divided by the world size, and DDP then averages; or a "
                "plain all_gather or all_reduce in the loss drops the other ranks' gradients",
                "take the mean over this rank's rows, or multiply a sum by the world size; in a "
                "loss, use the collectives of torch.distributed.nn.functional",
            )
    if sized < 2:
        return None
    return LikelyCause(
        f"it is {factor:.4g} times the right one",
        "look for a scale that depends on the world size, or on the rows of one rank",
    )


def missing(found: list[Mismatch]) -> LikelyCause:
    return LikelyCause(
        f"a missing gradient: the loss does not reach "
        f"{abbreviate_list([m.name for m in found if m.missing])} "
        "when there are several ranks",
        "plain collectives and detach() cut the graph; in a loss, use the collectives of "
        "torch.distributed.nn.functional",
    )


OTHER = LikelyCause(
    "the mean of the ranks' losses is not the loss of the whole batch. Either the loss mixes "
    "rows (negatives, statistics, a maximum), or it divides by a count that differs by rank "
    "(tokens, a mask), or a collective in it passes no gradient back",
    "gather what the rows share with torch.distributed.nn.functional; all_reduce the count, "
    "divide this rank's sum by it, and multiply by the world size",
)


def _near(value: float, target: float, slack: float) -> bool:
    return math.isclose(value, target, rel_tol=slack)


def _filled(gradient: Tensor | None, like: Tensor | None) -> Tensor:
    if gradient is None:
        assert like is not None
        return torch.zeros_like(like)
    return gradient


def _norm(gradient: Tensor) -> str:
    return f"{float(to_double(gradient).norm()):.3g}"
