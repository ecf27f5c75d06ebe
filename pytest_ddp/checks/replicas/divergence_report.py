"""Writing `check_sync`'s message: where the replicas diverged, by how much, and why."""

import math
from collections.abc import Mapping, Sequence

from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp.checks.replicas.compare_histories import Divergence
from pytest_ddp.checks.replicas.step_history import ParameterSummary
from pytest_ddp.checks.replicas.unreduced import explain_unreduced
from pytest_ddp.checks.support.failures import LikelyCause, failure

#: The parameters of a replica in one state, by name.
_Summaries = Mapping[str, ParameterSummary]


def report_earliest(divergences: Sequence[Divergence]) -> AssertionError:
    """Build the error for the earliest of the divergences."""
    first = min(divergences, key=lambda one: (one.step_number, one.ranks))
    moment = "before" if first.is_before_step else "after"
    headline = f"replicas differ {moment} optimizer step {first.step_number}"
    call_site = first.steps[0].call_site
    headline += f" ({call_site}): " if call_site else ": "
    summaries = _summaries_at_divergence(first)
    if None in summaries:
        # A long history keeps the parameters of its earliest states and of its final one only.
        summaries = [history.summaries.get(history.final or "") for history in first.histories]
        headline += "at the test's end, "
    gap, extent = _describe_parameters(summaries[0] or {}, summaries[1] or {}, first.ranks)
    other_ranks = _describe_other_ranks(first, divergences)
    return failure(headline + gap, _likely_cause(first), extent, other_ranks)


def _summaries_at_divergence(divergence: Divergence) -> list[_Summaries | None]:
    """Return each replica's parameters as they first differed, or None if they were not kept."""
    found: list[_Summaries | None] = []
    for history, index in zip(divergence.histories, divergence.step_indices, strict=True):
        if index is None:
            state = history.final
        elif divergence.is_before_step:
            state = history.steps[index].before
        else:
            state = history.steps[index].after
        found.append(history.summaries.get(state or ""))
    return found


def _describe_parameters(
    ours: _Summaries, theirs: _Summaries, ranks: tuple[int, int]
) -> tuple[str, str]:
    """Describe the first parameter that differs and, if there are several, how many do."""
    names = [name for name in ours if name in theirs and ours[name].digest != theirs[name].digest]
    if not names:
        return f"the replicas of {name_ranks(ranks)} are not the same", ""
    gap = f"parameter {names[0]} differs {_describe_gap(ours[names[0]], theirs[names[0]], ranks)}"
    if len(names) == 1:
        return gap, ""
    listed = abbreviate_list(names)
    return gap, f"{len(names)} of {len(ours)} parameters are not identical: {listed}."


def _describe_gap(one: ParameterSummary, other: ParameterSummary, ranks: tuple[int, int]) -> str:
    """Give the largest gap in the two excerpts or, if those are equal, that between the sums."""
    pairs = zip(one.excerpt, other.excerpt, strict=False)
    values = max(pairs, key=_distance, default=(0.0, 0.0))
    if _distance(values):
        bound = "up to" if one.complete else "at least"
        return f"by {bound} {_distance(values):.3g}: {_by_rank(values, ranks)}"
    totals = one.total, other.total
    return f"by {_distance(totals):.3g} in the sum of its elements: {_by_rank(totals, ranks)}"


def _by_rank(values: tuple[float, float], ranks: tuple[int, int]) -> str:
    return f"{values[0]:.6g} on rank {ranks[0]}, {values[1]:.6g} on rank {ranks[1]}"


def _distance(pair: tuple[float, float]) -> float:
    """Return the absolute difference. Two NaNs are equal, and one is infinitely far away."""
    if pair[0] == pair[1] or all(map(math.isnan, pair)):
        return 0.0
    apart = abs(pair[0] - pair[1])
    return math.inf if math.isnan(apart) else apart


def _describe_other_ranks(first: Divergence, divergences: Sequence[Divergence]) -> str:
    """Name all ranks that the reported replica diverged from, if there are several."""
    others = {one.ranks[1] for one in divergences if one.histories[0] is first.histories[0]}
    if len(others) < 2:
        return ""
    return f"The replica of rank {first.ranks[0]} diverged from {name_ranks(others)}."


def _likely_cause(divergence: Divergence) -> LikelyCause:
    """Find the first input of the step that differed: weights, step count, gradients, settings."""
    steps = divergence.steps
    parallelism = next(one.parallelism for one in divergence.histories if one.steps)
    if divergence.is_before_step:
        return _changed_outside_optimizer(parallelism)
    rank, other_rank = divergence.ranks
    count, other_count = (len(history.steps) for history in divergence.histories)
    same_gradients = len(steps) == 2 and steps[0].gradients == steps[1].gradients
    if len(steps) < 2 or (count != other_count and not same_gradients):
        return LikelyCause(
            "the ranks took different numbers of optimizer steps: "
            f"rank {rank} took {count} and rank {other_rank} took {other_count}",
            "step on every rank, and let all ranks decide together whether to skip a step",
        )
    if not same_gradients:
        unused = list(dict.fromkeys(name for step in steps for name in step.unused))
        return explain_unreduced(unused, parallelism)
    for name, value in steps[0].settings.items():
        if (other_value := steps[1].settings.get(name)) != value:
            return LikelyCause(
                f"the optimizer's {name} is {value} on rank {rank} and {other_value} on rank "
                f"{other_rank}",
                "give the optimizer the same settings on every rank; if a scheduler follows a "
                "metric, all_reduce that metric first",
            )
    return LikelyCause(
        "equal weights and gradients gave different updates, so the optimizers differ in their "
        "state or draw random numbers",
        "load the optimizer's state on every rank"
        + (
            "; after uneven inputs under join(), broadcast it"
            if parallelism.wrapper == "DDP"
            else ""
        ),
    )


def _changed_outside_optimizer(parallelism: Parallelism) -> LikelyCause:
    remedy = (
        "load and initialise the model in the same way on every rank, and add no layer after "
        "wrapping"
    )
    if parallelism.tensor_parallel:
        remedy += "; parallelize_module broadcasts only the layers in its plan"
    elif parallelism.wrapper == "FSDP":
        remedy += "; fully_shard broadcasts nothing"
    return LikelyCause(
        "the replicas started apart, or were changed outside the optimizer on some ranks only",
        remedy,
    )
