"""Judging a trial of `assert_matches_single_process`: which gradients are wrong, and why.

Nothing here runs a model or communicates. A `Trial` holds what all ranks have measured, and `judge`
turns it into findings.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._compat.torch.wrappers import differentiable_collectives
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state.compare import LOOSEST, Gap, Tolerance
from pytest_ddp._state.tensors import dtype_name
from pytest_ddp.trace.finding import Finding, LikelyCause

#: Rounding errors in fewer elements than this can be a multiple of other such errors by chance.
_ENOUGH_ELEMENTS = 4
#: A report gives a factor to four digits, so it is never matched more closely than this.
_FINEST_FACTOR = 1e-3
#: A tolerance limits the root mean square of the errors. The error of the largest element can be
#: this many times as large.
_PEAK_ALLOWANCE = 10
_WRONG, _FAILS_ALONE = "wrong-gradient", "single-process-fails"


class GradientPair(NamedTuple):
    """One parameter's gradient on a rank, beside that of a single process."""

    gap: Gap
    #: The rank has no gradient at all.
    is_absent: bool = False
    #: The largest size on any rank before the reduction. Large terms can cancel in the reduction
    #: and leave their rounding errors, so this widens the tolerance.
    unreduced_size: float = 0.0


@dataclass
class TrialStep:
    """One step of the distributed model, and of each rank's reference."""

    #: By rank and parameter name. A rank whose reference did not get this far is missing.
    pairs: dict[int, dict[str, GradientPair]] = field(default_factory=dict)
    drew_random_numbers: bool = False
    #: Why the ranks' gradients differ from each other, if they do.
    disagreement: LikelyCause | None = None

    def peaks(self) -> list[dict[str, float]]:
        """Return, for each rank's reference, the largest absolute element of each gradient."""
        return [{n: pair.gap.peaks[1] for n, pair in own.items()} for own in self.pairs.values()]


class Mismatch(NamedTuple):
    """A parameter whose gradient on a rank is not the one that a single process computes."""

    name: str
    rank: int
    #: What follows "the gradient of <name>" in a sentence.
    text: str
    #: The error as a fraction of the right gradient; infinite if that is zero.
    relative_error: float = math.inf
    #: Whether rounding in some less precise dtype than the parameters' could explain it.
    may_be_rounding: bool = False
    #: Whether the gradient is absent or all zeros, although a single process has one.
    is_missing: bool = False
    #: If the gradient is just a multiple of the right one, that multiple.
    factor: float | None = None


@dataclass
class Trial:
    """One comparison of a newly built distributed model with a single process."""

    parallelism: Parallelism
    world_size: int
    #: How many rows of the batch each data-parallel rank has.
    row_counts: list[int]
    #: By parameter name: its shape, and the dtype that sets its gradient's tolerance.
    shapes: dict[str, torch.Size]
    dtypes: dict[str, torch.dtype]
    rtol: float | None = None
    steps: list[TrialStep] = field(default_factory=list)
    #: The distributed model could not take all the steps that were asked for.
    stopped_early: bool = False
    #: The code multiplies the gradients in place after the backward pass, as clipping does.
    rescales: bool = False
    #: The names of layers that make the comparison unfair.
    batch_norms: Sequence[str] = ()
    dropouts: Sequence[str] = ()
    #: How the ranks' weights and buffers differed at the start, if they did.
    weight_difference: str = ""
    buffer_difference: str = ""
    #: The parameters, with their shapes, that only one of the two models has.
    unmatched: set[str] = field(default_factory=set)
    #: What stopped the reference on any rank, in words; and the error, if it did so on this rank.
    problem: str = ""
    error: Exception | None = None

    def tolerance(self, name: str) -> Tolerance:
        tolerance = Tolerance.for_dtype(self.dtypes[name])
        return tolerance if self.rtol is None else replace(tolerance, relative=self.rtol)

    def mismatches(self, step: TrialStep) -> Iterator[Mismatch]:
        """Yield the gradients that differ by more than rounding could explain, rank by rank."""
        for rank, pairs in step.pairs.items():
            largest = max((pair.gap.size_of_other for pair in pairs.values()), default=0.0)
            for name, pair in pairs.items():
                if mismatch := _mismatch(name, rank, pair, largest, self.tolerance(name)):
                    yield mismatch

    def first_mismatches(self) -> list[Mismatch]:
        """Return those of the first step that has any, if the reference was usable until then."""
        for number, step in enumerate(self.steps, 1):
            if _reference_fault(self, number):
                break
            if found := list(self.mismatches(step)):
                return found
        return []


def _mismatch(
    name: str, rank: int, pair: GradientPair, largest: float, tolerance: Tolerance
) -> Mismatch | None:
    """Judge one gradient. `largest` is the size of the model's largest."""
    gap, size = pair.gap, pair.gap.size_of_other
    # This comes before any tolerance, which could hide all of a small gradient.
    if _is_missing(pair, largest):
        state, norm = "missing" if pair.is_absent else "zero", size * math.prod(gap.shape) ** 0.5
        text = f"is {state}, where one process has one of norm {norm:.3g}"
        return Mismatch(name, rank, text, is_missing=True)
    # Each of the two gradients may be off by the tolerance.
    largest, factor = max(largest, pair.unreduced_size), gap.factor(2 * tolerance.relative)
    is_multiple = bool(factor) and min(gap.nonzeros) >= _ENOUGH_ELEMENTS
    # Rounding does not scale a gradient, so one that is a clean multiple gets no floor.
    if tolerance.allows(gap.error, size, 0.0 if is_multiple else largest):
        return None
    text = f"differs {gap.describe('on the ranks', 'in one process')}"
    relative_error = gap.error / size if size else math.inf
    may_be_rounding = LOOSEST.allows(gap.error, size, largest)
    return Mismatch(name, rank, text, relative_error, may_be_rounding, factor=factor or None)


def _is_missing(pair: GradientPair, largest: float) -> bool:
    """Say whether the gradient is absent, or zero where cancelling terms cannot have made it so."""
    own, expected = pair.gap.nonzeros
    if own or not expected:
        return False
    noise = Tolerance.for_dtype(torch.float32).floor * largest
    return pair.is_absent or (not pair.unreduced_size and pair.gap.size_of_other > noise)


def judge(trial: Trial) -> Iterator[Finding]:
    """Yield a finding if the replicas started apart, and one for the first step that is wrong.

    A step that cannot be compared fairly is reported too, and the later ones are still judged.
    """
    if trial.weight_difference:
        message = f"the replicas started apart, before step 1: {trial.weight_difference}"
        cause = "nothing made the replicas equal at the start; each rank has its own random seed"
        if trial.parallelism.wrapper == "DDP":
            cause = "the parameter was changed after DDP had broadcast it, or DDP does not cover it"
        remedy = "broadcast rank 0's parameters in `wrap`, or seed inside `make_model`"
        yield Finding("replicas-differ", message, cause=cause, remedy=remedy)
    was_unfair = False
    for number in range(1, len(trial.steps) + 1):
        finding = _reference_fault(trial, number) or _gradient_fault(trial, number)
        if finding and finding.code != "unfair-comparison":
            yield finding
            return
        if finding and not was_unfair:
            was_unfair = True
            yield finding
    if trial.stopped_early and (why := trial.steps[-1].disagreement):
        yield why.finding(_WRONG, f"at step {len(trial.steps)} the ranks' gradients differ")


def _reference_fault(trial: Trial, number: int) -> Finding | None:
    """Say why the reference's gradients of a step are no standard to compare with, if they are not.

    Any two runs agree on gradients that are all zero, or not finite.
    """
    if trial.unmatched:
        listed = abbreviate_list(sorted(trial.unmatched))
        return Finding(
            _FAILS_ALONE,
            f"the model's parameters are not the same in a world of one rank: {listed}",
            cause="`make_model` or `wrap` depends on the rank or the world size",
            remedy="build the same model everywhere, and let `wrap` shard it as DTensors",
        )
    if trial.problem:
        return Finding(
            _FAILS_ALONE,
            f"the code fails in a world of one rank: {trial.problem}",
            cause="the same code ran on several ranks, so it may use a world size, a rank or a "
            "distributed model that it stored earlier",
            remedy="ask torch.distributed for the rank and the world size inside the function",
        )
    peaks = [pair for own in trial.steps[number - 1].peaks() for pair in own.items()]
    if not_finite := [name for name, peak in peaks if not math.isfinite(peak)]:
        return Finding(
            _FAILS_ALONE,
            f"at step {number} the gradient of {not_finite[0]} is NaN or infinite even in one "
            "process, so nothing can be compared",
            cause="the fault is in the loss or in its scaling, and not in the use of several ranks",
            remedy="make the gradient finite in one process first",
        )
    if number == 1 and not any(peak for _, peak in peaks):
        return Finding(
            _FAILS_ALONE,
            "the loss gives no parameter a gradient, even in one process",
            cause="a missing gradient: the loss is constant, or cut off from the model",
            remedy="plain collectives, detach() and no_grad() cut the graph; "
            + _use_differentiable(),
        )
    return None


def _gradient_fault(trial: Trial, number: int) -> Finding | None:
    """Report a step whose gradients differ, with the most certain cause."""
    step = trial.steps[number - 1]
    if not (on_any_rank := list(trial.mismatches(step))):
        return None
    mismatches = [mismatch for mismatch in on_any_rank if mismatch.rank == on_any_rank[0].rank]
    first = max(mismatches, key=lambda mismatch: mismatch.is_missing)
    ranks = [mismatch.rank for mismatch in on_any_rank if mismatch.name == first.name]
    message = f"at step {number} on {name_ranks(ranks)}, the gradient of {first.name} {first.text}"
    cause = step.disagreement or _proven_cause(trial, step, mismatches)
    if not cause and (reasons := list(_reasons_for_unfairness(trial, step))):
        return Finding(
            "unfair-comparison",
            f"the comparison with one process is not fair, so this shows no bug: {reasons[0].text}",
            details=f"The difference: {message}.",
            cause="; ".join(reason.text for reason in reasons),
            remedy="; ".join(reason.remedy for reason in reasons),
        )
    names = abbreviate_list([mismatch.name for mismatch in mismatches])
    total = len(step.pairs[first.rank])
    details = [f"{len(mismatches)} of {total} gradients differ from one process's: {names}."]
    if math.isfinite(first.relative_error):
        details.append(
            f"The error is {100 * first.relative_error:.3g}% of that gradient; "
            f"{100 * trial.tolerance(first.name).relative:.3g}% is allowed for "
            f"{dtype_name(trial.dtypes[first.name])}."
        )
    cause = cause or _remaining_cause(trial)
    return cause.finding(_WRONG, message, *details, ranks=ranks, step=number)


def _proven_cause(trial: Trial, step: TrialStep, mismatches: list[Mismatch]) -> LikelyCause | None:
    """Look for a fault that BatchNorm, dropout and an uneven split could not account for."""
    missing = abbreviate_list([mismatch.name for mismatch in mismatches if mismatch.is_missing])
    if missing and not step.drew_random_numbers:
        return LikelyCause(
            f"a missing gradient: the loss does not reach {missing} when there are several ranks",
            f"plain collectives and detach() cut the graph; {_use_differentiable()}",
        )
    return explain_common_factor(
        [mismatch.factor for mismatch in mismatches],
        element_count=sum(trial.shapes[mismatch.name].numel() for mismatch in mismatches),
        sizes=(len(trial.row_counts), trial.world_size),
        rtol=max(_FINEST_FACTOR, *(trial.tolerance(m.name).relative for m in mismatches)),
        parallelism=trial.parallelism,
        rescales=trial.rescales,
    )


def _reasons_for_unfairness(trial: Trial, step: TrialStep) -> Iterator[LikelyCause]:
    """Yield what would make the gradients differ even if the user's code were correct."""
    sizes = trial.row_counts
    if trial.batch_norms and len(sizes) > 1:
        names = abbreviate_list(trial.batch_norms)
        text = f"BatchNorm ({names}) takes its statistics from one rank's rows"
        yield LikelyCause(text, "put BatchNorm in eval() mode, or use SyncBatchNorm")
    rtol = max(trial.tolerance(name).relative for name in trial.dtypes)
    if step.drew_random_numbers:
        names = abbreviate_list(trial.dropouts)
        who = f"dropout ({names})" if names else "the code, like dropout,"
        text = f"{who} draws random numbers, which change when the batch is split"
        yield LikelyCause(text, "turn dropout off, and put any noise into the batch")
    elif not trial.buffer_difference and not _references_agree(step.peaks(), rtol):
        yield LikelyCause(
            "the ranks compute different gradients even when each runs the whole batch alone",
            "put all data into `batch`, and ask torch.distributed for the rank",
        )
    if len(set(sizes)) > 1:
        yield LikelyCause(
            f"the split is uneven ({sum(sizes)} rows as {sizes}), and the reduction gives "
            "every rank the same weight however many rows it has",
            f"use a batch whose size is a multiple of {len(sizes)}",
        )


def _references_agree(peaks: Sequence[Mapping[str, float]], rtol: float) -> bool:
    """Tell whether the references on all ranks computed roughly the same gradients."""
    first = peaks[0]
    allowed = _PEAK_ALLOWANCE * rtol * max(first.values(), default=0.0)
    return all(abs(first[name] - own.get(name, 0.0)) <= allowed for own in peaks for name in first)


def _remaining_cause(trial: Trial) -> LikelyCause:
    """List the candidates that remain when no cause is proven."""
    if trial.buffer_difference:
        remedy = "broadcast rank 0's buffers in `wrap`, or seed inside `make_model`"
        return LikelyCause(f"at the start, {trial.buffer_difference}", remedy)
    if trial.rescales:
        return _clipping(trial.parallelism)
    hook = trial.parallelism.hook
    return LikelyCause(
        "the mean of the ranks' losses is not the loss of the whole batch. Either the loss mixes "
        "rows (negatives, statistics, a maximum), or it divides by a count that differs by rank "
        "(tokens, a mask), or a collective in it passes no gradient back"
        + (f", or the communication hook {hook} loses something" if hook else ""),
        f"if the loss mixes rows, gather them with {differentiable_collectives()}; if it divides "
        "by a count, all_reduce the count, divide this rank's sum by it, and multiply by the world "
        "size",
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
    factors = [factor for factor in multiples if factor is not None]
    if len(factors) < len(multiples):
        return None
    factor = factors[0]
    # Each of two factors may be off by the tolerance.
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
