"""The usual reasons why the ranks' gradients are not those of a single process."""

import math
from collections.abc import Sequence

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._compat.torch.wrappers import differentiable_collectives
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp.checks.gradients.mismatches import GradientMismatch
from pytest_ddp.checks.support.failures import LikelyCause


def explain_rest(parallelism: Parallelism, *, rescales: bool) -> LikelyCause:
    """List the candidates that remain when no more specific cause fits."""
    if rescales:
        return _clipping(parallelism)
    hook = (
        f", or the communication hook {parallelism.hook} loses something"
        if parallelism.hook
        else ""
    )
    return LikelyCause(
        "the mean of the ranks' losses is not the loss of the whole batch. Either the loss mixes "
        "rows (negatives, statistics, a maximum), or it divides by a count that differs by rank "
        f"(tokens, a mask), or a collective in it passes no gradient back{hook}",
        f"if the loss mixes rows, gather them with {differentiable_collectives()}; if it divides "
        "by a count, all_reduce the count, divide this rank's sum by it, and multiply by the world "
        "size",
    )


def explain_started_apart(parallelism: Parallelism) -> LikelyCause:
    text = "nothing made the replicas equal at the start; each rank has its own random seed"
    if parallelism.wrapper == "DDP":
        text = "the parameter was changed after DDP had broadcast it, or DDP does not cover it"
    return LikelyCause(text, "broadcast rank 0's parameters in `wrap`, or seed inside `make_model`")


def explain_no_gradient() -> LikelyCause:
    return LikelyCause(
        "a missing gradient: the loss is constant, or cut off from the model",
        f"plain collectives, detach() and no_grad() cut the graph; {_use_differentiable()}",
    )


def explain_missing(mismatches: Sequence[GradientMismatch]) -> LikelyCause:
    """Explain the gradients that a single process has and the ranks do not."""
    names = abbreviate_list([one.name for one in mismatches if one.missing])
    return LikelyCause(
        f"a missing gradient: the loss does not reach {names} when there are several ranks",
        f"plain collectives and detach() cut the graph; {_use_differentiable()}",
    )


def explain_common_factor(
    multiples: Sequence[float | None],
    *,
    element_count: int,
    sizes: tuple[int, int],
    rtol: float,
    parallelism: Parallelism,
    rescales: bool,
) -> LikelyCause | None:
    """Explain gradients that are all the right ones times one factor. Return None for others.

    `multiples` has each gradient's factor, if it has one.
    `sizes` counts the data-parallel ranks, and all ranks. `element_count` is the gradients' total
    size. Any single number is a multiple of any other, so with one only a power of a size counts.
    """
    factors = [one for one in multiples if one is not None]
    if len(factors) < len(multiples):
        return None
    factor = factors[0]
    if not all(math.isclose(other, factor, rel_tol=2 * rtol) for other in factors):
        return None
    for times, in_words in _suspect_factors(*sizes):
        if math.isclose(factor, times, rel_tol=rtol):
            return _too_large(times, in_words, parallelism)
        if math.isclose(factor, 1 / times, rel_tol=rtol):
            return _too_small(times, in_words, parallelism)
    if element_count < 2:
        return None
    text = f"it is {factor:.4g} times the single process's gradient"
    if rescales:
        clipping = _clipping(parallelism)
        return LikelyCause(f"{text}, and {clipping.text}", clipping.remedy)
    remedy = "look for a scale that depends on the world size, or on one rank's number of rows"
    return LikelyCause(text, remedy)


def _suspect_factors(data_size: int, world_size: int) -> list[tuple[int, str]]:
    whole = f"the world size ({world_size})"
    suspects = [(world_size, whole), (world_size**2, f"{whole} squared")]
    if data_size < world_size:
        suspects += [
            (data_size, f"the data-parallel world size ({data_size})"),
            (world_size // data_size, "the number of ranks that share a batch"),
        ]
    return [(times, words) for times, words in suspects if times > 1]


def _too_large(times: int, in_words: str, parallelism: Parallelism) -> LikelyCause:
    start = f"it is {times} times too large, a factor of {in_words}"
    if parallelism.hook:
        return LikelyCause(
            f"{start}: the communication hook {parallelism.hook} sums the gradients and does not "
            "average them, or the loss is scaled up",
            "DDP leaves the division to a hook, so divide the bucket by the world size there",
        )
    averages = f", since {parallelism.wrapper} averages already" if parallelism.wrapper else ""
    return LikelyCause(
        f"{start}: the gradients are summed over the ranks rather than averaged, or the loss is "
        "scaled up, as by accumulating that many micro-batches without dividing",
        f"divide a summed gradient by the world size; do not scale a mean loss{averages}",
    )


def _too_small(times: int, in_words: str, parallelism: Parallelism) -> LikelyCause:
    hook = (
        f"; or the communication hook {parallelism.hook} divides twice" if parallelism.hook else ""
    )
    return LikelyCause(
        f"it is {times} times too small, a factor of {in_words}: the loss is a sum over the rows "
        f"or is divided by the world size, and {parallelism.wrapper or 'the reduction'} then "
        "averages; or a plain all_gather or all_reduce in the loss drops the other ranks' "
        f"gradients{hook}",
        "take the mean over this rank's rows, or multiply a sum by the world size; "
        + _use_differentiable(),
    )


def _clipping(parallelism: Parallelism) -> LikelyCause:
    is_sharded = parallelism.wrapper == "FSDP" or parallelism.tensor_parallel
    part = "this rank's shard" if is_sharded else "this rank's own gradient"
    return LikelyCause(
        "the code rescales the gradients after a backward pass, as clipping does; it may go by the "
        f"norm of {part}, and not of the whole reduced gradient",
        "clip once, after the last backward pass, with torch.nn.utils.clip_grad_norm_ on the "
        "parameters themselves",
    )


def _use_differentiable() -> str:
    return f"in a loss, use the collectives of {differentiable_collectives()}"
