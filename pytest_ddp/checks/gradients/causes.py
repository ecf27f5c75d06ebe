"""The usual reasons why the ranks' gradients are not those of a single process."""

import math
from collections.abc import Sequence

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp.checks.gradients.mismatches import GradientMismatch
from pytest_ddp.checks.support.failures import LikelyCause

#: What remains when no more specific cause fits.
LOSS_DOES_NOT_AVERAGE = LikelyCause(
    "the mean of the ranks' losses is not the loss of the whole batch. Either the loss mixes "
    "rows (negatives, statistics, a maximum), or it divides by a count that differs by rank "
    "(tokens, a mask), or a collective in it passes no gradient back",
    "if the loss mixes rows, gather them with torch.distributed.nn.functional; if it divides by a "
    "count, all_reduce the count, divide this rank's sum by it, and multiply by the world size",
)
STARTED_APART = LikelyCause(
    "nothing made the replicas equal at the start; each rank has its own random seed",
    "broadcast rank 0's parameters in `wrap`, as DDP does, or seed inside `make_model`",
)


def explain_missing(mismatches: Sequence[GradientMismatch]) -> LikelyCause:
    """Explain the gradients that a single process has and the ranks do not."""
    names = abbreviate_list([one.name for one in mismatches if one.missing])
    return LikelyCause(
        f"a missing gradient: the loss does not reach {names} when there are several ranks",
        "plain collectives and detach() cut the graph; in a loss, use the collectives of "
        "torch.distributed.nn.functional",
    )


def explain_common_factor(
    mismatches: Sequence[GradientMismatch], element_count: int, world_size: int, rtol: float
) -> LikelyCause | None:
    """Explain gradients that are all the right ones times one factor. Return None for others.

    `element_count` is their total size. Any single number is a multiple of any other, so with one
    element only a power of the world size counts.
    """
    factors = [one.factor for one in mismatches if one.factor is not None]
    if len(factors) < len(mismatches):
        return None
    factor = factors[0]
    if not all(math.isclose(other, factor, rel_tol=2 * rtol) for other in factors):
        return None
    in_words = f"the world size ({world_size})"
    for power, words in ((1, in_words), (2, f"{in_words} squared")):
        if math.isclose(factor, world_size**power, rel_tol=rtol):
            return _too_large(world_size**power, words)
        if math.isclose(factor, world_size**-power, rel_tol=rtol):
            return _too_small(world_size**power, words)
    if element_count < 2:
        return None
    return LikelyCause(
        f"it is {factor:.4g} times the single process's gradient",
        "look for a scale that depends on the world size, or on one rank's number of rows",
    )


def _too_large(times: int, in_words: str) -> LikelyCause:
    return LikelyCause(
        f"it is {times} times too large, a factor of {in_words}: the gradients "
        "are summed over the ranks rather than averaged, or the loss is scaled up, "
        "as by accumulating that many micro-batches without dividing",
        "divide a summed gradient by the world size; do not scale a mean loss, since DDP "
        "and FSDP average already",
    )


def _too_small(times: int, in_words: str) -> LikelyCause:
    return LikelyCause(
        f"it is {times} times too small, a factor of {in_words}: the loss is a "
        "sum over the rows or is divided by the world size, and DDP then averages; or a "
        "plain all_gather or all_reduce in the loss drops the other ranks' gradients",
        "take the mean over this rank's rows, or multiply a sum by the world size; in a "
        "loss, use the collectives of torch.distributed.nn.functional",
    )
