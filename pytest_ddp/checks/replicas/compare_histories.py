"""Deciding from the ranks' logs of their optimizer steps whether their replicas parted.

Ranks need not step equally often, so steps are never paired by number. A state of the weights is
known by its digest, and two replicas have parted if

- after the last state that they share, each took a step from a state that the other never had; or
- neither their last steps nor the end of the test left them in a common state.

So a rank may sit steps out and catch up, as under join(), and ranks may each update a share of the
weights and exchange the results, as ZeRO does.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp.checks.replicas.unreduced import explain_unreduced
from pytest_ddp.checks.support.failures import LikelyCause, failure


class Mark(NamedTuple):
    """Enough of a parameter to tell how far it is from another rank's."""

    digest: str
    samples: tuple[float, ...]
    total: float
    #: The samples are all of it.
    complete: bool


@dataclass(frozen=True)
class Step:
    #: Digests, of all parameters together.
    before: str
    after: str
    gradients: str
    #: The optimizers' learning rates and other plain settings.
    settings: Mapping[str, str]
    #: Some of the trainable parameters that had no gradient.
    unused: Sequence[str]
    place: str


@dataclass
class Log:
    """What happened to one rank's replica."""

    #: Equal for the replicas of one model, and for other models of the same build.
    signature: str
    sharded: bool
    steps: list[Step] = field(default_factory=list)
    #: None if it stopped being a replica before the test ended.
    final: str | None = None
    #: The parameters in the final state, and in as many of the first as there was room for.
    marks: dict[str, dict[str, Mark]] = field(default_factory=dict)

    @classmethod
    def revive(cls, data: dict[str, Any]) -> "Log":
        """From JSON: the store may be on another machine, and open to others."""
        steps = [Step(**step) for step in data["steps"]]
        marks = {s: {n: Mark(*m) for n, m in own.items()} for s, own in data["marks"].items()}
        return cls(data["signature"], data["sharded"], steps, data["final"], marks)

    def states(self) -> set[str | None]:
        return {self.final, *(state for step in self.steps for state in (step.before, step.after))}


@dataclass(frozen=True)
class _Fork:
    ranks: tuple[int, int]
    logs: tuple[Log, Log]
    #: Each side's first step after the last common state; None if it took none.
    indices: tuple[int | None, int | None]

    @property
    def number(self) -> int:
        return 1 + min(index for index in self.indices if index is not None)

    @property
    def steps(self) -> list[Step]:
        pairs = zip(self.logs, self.indices, strict=True)
        return [log.steps[index] for log, index in pairs if index is not None]


def first_fork(logs: Mapping[int, Sequence[Log]]) -> AssertionError | None:
    """`logs` has the models of each rank of one process group."""
    forks = [
        fork
        for rank, own in logs.items()
        for log in own
        for other in logs.keys() - {rank}
        if log.steps and (fork := _fork_from_all((rank, other), log, logs[other]))
    ]
    if not forks:
        return None
    first = min(forks, key=lambda fork: (fork.number, fork.ranks))
    return _failure(first, {fork.ranks[1] for fork in forks if fork.logs[0] is first.logs[0]})


def _fork_from_all(ranks: tuple[int, int], log: Log, others: Sequence[Log]) -> _Fork | None:
    """Models have no name across ranks, so any of the same build may be the twin of `log`."""
    twins = [other for other in others if other.signature == log.signature]
    if not twins or not all(_have_parted(log, twin) for twin in twins):
        return None
    states = log.states()
    twin = max(twins, key=lambda one: (len(states & one.states()), len(one.steps)))
    common = _parting_state(log, twin)
    indices = _first_step_after(log, common), _first_step_after(twin, common)
    if indices == (None, None):
        indices = len(log.steps) - 1, None
    return _Fork(ranks, (log, twin), indices)


def _have_parted(one: Log, other: Log) -> bool:
    if set(_departures(one, other)) & set(_departures(other, one)):
        return True
    return None not in (one.final, other.final) and not _endings(one) & _endings(other)


def _endings(log: Log) -> set[str | None]:
    return {log.final, *(step.after for step in log.steps[-1:])}


def _departures(log: Log, other: Log) -> Iterator[str]:
    """For each step from a state that `other` never had, the last common state before it."""
    known, common = other.states(), ""
    for step in log.steps:
        if step.before in known:
            common = step.before
        else:
            yield common
        common = step.after if step.after in known else common


def _parting_state(one: Log, other: Log) -> str:
    theirs, known = set(_departures(other, one)), other.states()
    forks = (state for state in _departures(one, other) if state in theirs)
    shared = [state for step in one.steps for state in (step.before, step.after) if state in known]
    return next(forks, shared[-1] if shared else "")


def _first_step_after(log: Log, state: str) -> int | None:
    index = 0 if state != log.final else len(log.steps)
    for number, step in enumerate(log.steps):
        if state in (step.before, step.after):
            index = number + (state == step.after)
    return index if index < len(log.steps) else None


def _failure(fork: _Fork, others: set[int]) -> AssertionError:
    steps = fork.steps
    early = len(steps) == 2 and steps[0].before != steps[1].before
    states = [
        log.final if index is None else log.steps[index].before if early else log.steps[index].after
        for log, index in zip(fork.logs, fork.indices, strict=True)
    ]
    marks = [log.marks.get(state or "") for log, state in zip(fork.logs, states, strict=True)]
    when = ""
    if None in marks:
        marks, when = [log.marks.get(log.final or "") for log in fork.logs], "at the test's end, "
    place = f" ({steps[0].place})" if steps[0].place else ""
    lead = f"replicas differ {'before' if early else 'after'} optimizer step {fork.number}{place}"
    gap, *details = _gap(marks[0] or {}, marks[1] or {}, fork.ranks)
    if len(others) > 1:
        details.append(f"The replica of rank {fork.ranks[0]} parted from {name_ranks(others)}.")
    return failure(f"{lead}: {when}{gap}", _cause(fork, early), *details)


def _gap(ours: dict[str, Mark], theirs: dict[str, Mark], ranks: tuple[int, int]) -> list[str]:
    names = [name for name in ours if name in theirs and ours[name].digest != theirs[name].digest]
    if not names:
        return [f"the replicas of {name_ranks(ranks)} are not the same"]
    one, other = ours[names[0]], theirs[names[0]]
    pairs = zip(one.samples, other.samples, strict=False)
    values, what = max(pairs, key=_distance, default=(0.0, 0.0)), ""
    size = f" by {'up to' if one.complete else 'at least'} {_distance(values):.3g}"
    if not _distance(values):
        values, what = (one.total, other.total), "its sum is "
        size = f" by {_distance(values):.3g} in all"
    sides = ", ".join(f"{v:.6g} on rank {rank}" for v, rank in zip(values, ranks, strict=True))
    tally = f"{len(names)} of {len(ours)} parameters are not identical: {abbreviate_list(names)}."
    return [f"parameter {names[0]} differs{size}: {what}{sides}", tally * (len(names) > 1)]


def _distance(pair: tuple[float, float]) -> float:
    if pair[0] == pair[1] or all(map(math.isnan, pair)):
        return 0.0
    return math.inf if math.isnan(apart := abs(pair[0] - pair[1])) else apart


def _cause(fork: _Fork, early: bool) -> LikelyCause:
    steps, counts = fork.steps, [len(log.steps) for log in fork.logs]
    if early:
        return LikelyCause(
            "the replicas started apart, or were changed outside the optimizer on some ranks only",
            "load and initialise on every rank alike, and add no layer after wrapping"
            + "; fully_shard, unlike DDP, broadcasts nothing" * fork.logs[0].sharded,
        )
    same_gradients = len(steps) == 2 and steps[0].gradients == steps[1].gradients
    if len(steps) < 2 or (counts[0] != counts[1] and not same_gradients):
        took = " and ".join(f"rank {r} took {n}" for r, n in zip(fork.ranks, counts, strict=True))
        return LikelyCause(
            f"the ranks took different numbers of optimizer steps: {took}",
            "step on every rank, and let all ranks decide together whether to skip a step",
        )
    if not same_gradients:
        unused = list(dict.fromkeys(name for step in steps for name in step.unused))
        return explain_unreduced(unused, sharded=fork.logs[0].sharded)
    for name, value in steps[0].settings.items():
        if (other := steps[1].settings.get(name)) != value:
            return LikelyCause(
                f"the optimizer's {name} is {value} on rank {fork.ranks[0]} and {other} on rank "
                f"{fork.ranks[1]}",
                "give the optimizer the same settings everywhere, and a scheduler a reduced metric",
            )
    return LikelyCause(
        "equal weights and gradients gave different updates, so the optimizers differ in their "
        "state or draw random numbers",
        "load the optimizer's state on every rank; after uneven inputs under join(), broadcast it",
    )
