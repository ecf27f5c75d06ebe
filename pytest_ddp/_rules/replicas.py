"""`check_sync`: deciding from the ranks' records whether their replicas diverged, where and why.

Ranks need not step equally often, so steps are never paired by number. They are compared by their
states instead, and two replicas have diverged if

- after the last state that they share, each took a step from a state that the other never had; or
- neither their last steps nor the end of the test left them in a common state.

So a rank may skip steps and catch up, as under join(), and ranks may each update a part of the
weights and exchange the results, as ZeRO does.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pytest_ddp._common.text import abbreviate_list, distinct_numbers, name_ranks
from pytest_ddp._rules.unreduced import explain_unreduced
from pytest_ddp.trace import Finding, RankTrace, Trace, events
from pytest_ddp.trace.calls import Call
from pytest_ddp.trace.codes import UNCHECKED
from pytest_ddp.trace.finding import LikelyCause
from pytest_ddp.trace.records import ParameterSample, Replica, ReplicaSample, ReplicaUpdate

#: Stands for the last common state of two replicas that have not had one.
_NO_COMMON_STATE = ""
_NOTHING_COMPARED = (
    "no optimizer stepped a parameter that has a replica on another rank; train a replicated "
    "model, or leave check_sync off"
)
_SEVERAL_WORLDS = "the processes made several default groups, whose ranks cannot be told apart"
SAME_SETTINGS = (
    "give the optimizer the same settings on every rank; if a scheduler follows a metric, "
    "all_reduce that metric first"
)
_IF_LOCAL = "If it is meant to differ, as an expert or a shard is, name it in local_parameters=."

_Samples = Mapping[str, ParameterSample]


@dataclass(eq=False)
class _History:
    """One rank's replica, with its updates joined into steps."""

    replica: Replica
    steps: list[ReplicaUpdate] = field(default_factory=list)
    #: Its state when the test ended, or None if the recording stopped before that.
    final: str | None = None
    samples: dict[str, _Samples] = field(default_factory=dict)

    @cached_property
    def states(self) -> set[str | None]:
        return {self.final, *(state for step in self.steps for state in (step.before, step.after))}

    def add(self, update: ReplicaUpdate) -> None:
        if not self.steps or self.steps[-1].step != update.step:
            self.steps.append(update)
            return
        first = self.steps[-1]
        self.steps[-1] = replace(
            first,
            after=update.after,
            gradients=first.gradients + update.gradients,
            names=first.names + update.names,
            settings=update.settings | first.settings,
            unused=[*first.unused, *update.unused],
        )


@dataclass(frozen=True)
class _Divergence:
    """The point at which two replicas stopped being equal."""

    histories: tuple[_History, _History]
    #: Of each, the first step after their last common state, if it took one.
    first_steps: tuple[ReplicaUpdate | None, ReplicaUpdate | None]

    @property
    def ranks(self) -> tuple[int, int]:
        return self.histories[0].replica.rank, self.histories[1].replica.rank

    @property
    def steps(self) -> list[ReplicaUpdate]:
        return [step for step in self.first_steps if step is not None]

    @property
    def number(self) -> int:
        return min(step.step for step in self.steps)

    @property
    def is_before_step(self) -> bool:
        """Whether the replicas already differed when those steps began."""
        return len(self.steps) == 2 and self.steps[0].before != self.steps[1].before

    @property
    def is_in_ddp_gradients(self) -> bool:
        """Whether two DDP replicas began those steps with equal weights and different gradients."""
        return (
            self.histories[0].replica.wrapper == "DDP"
            and len(self.steps) == 2
            and not self.is_before_step
            and self.steps[0].gradients != self.steps[1].gradients
        )


def check_sync(
    trace: Trace, *, is_named: bool = True, infers_local: bool = True
) -> Iterator[Finding]:
    """Yield a finding for each model whose replicas diverged, and one for all unwrapped parameters.

    Unless the test `is_named` for the check, training with no wrapper at all is not judged, since
    each rank may train a model of its own.
    """
    by_rank = list(map(_histories, trace.ranks))
    claimed = Counter(
        r for own in by_rank for r in {h.replica.rank for h in own if len(h.replica.ranks) > 1}
    )
    if max(claimed.values(), default=1) > 1:
        yield Finding(UNCHECKED, _SEVERAL_WORLDS)
        return
    histories = [history for own in by_rank for history in own]
    has_wrapper = any(
        h.replica.wrapper or h.replica.tensor_parallel or (h.steps and not h.replica.unwrapped)
        for h in histories
    )
    local = _local_by_design(trace, histories) if infers_local else {}
    judged = [
        h
        for h in histories
        if h not in local and (is_named or has_wrapper or not h.replica.unwrapped)
    ]
    peers = _Peers(judged)
    by_model: dict[str, list[_Divergence]] = {}
    for divergence in sorted(_divergences(judged, peers), key=lambda d: (d.number, d.ranks)):
        replica = divergence.histories[0].replica
        by_model.setdefault("" if replica.unwrapped else replica.signature, []).append(divergence)
    yield from (_report(divergences, trace) for divergences in by_model.values())
    if not any(h.steps and (not h.replica.unwrapped or any(peers.of(h))) for h in judged):
        yield Finding(UNCHECKED, _NOTHING_COMPARED)


def left_out(trace: Trace) -> str:
    """Return the remark on the parameters that `check_sync` takes for shards, if there are any."""
    histories = [history for rank in trace.ranks for history in _histories(rank)]
    names = list(dict.fromkeys(h.replica.unwrapped for h in _local_by_design(trace, histories)))
    return (
        f"check_sync left out {abbreviate_list(names)}: no wrapper covers them, and they seem to "
        "be experts, shards or pipeline stages. To decide that yourself, give local_parameters="
        if names
        else ""
    )


def _histories(rank: RankTrace) -> list[_History]:
    found: dict[int, _History] = {}
    for record in (event.record for event in rank.events_of(events.Recorded)):
        if isinstance(record, Replica):
            found[record.number] = _History(record)
        elif isinstance(record, ReplicaUpdate):
            found[record.replica].add(record)
        elif isinstance(record, ReplicaSample):
            history = found[record.replica]
            history.samples[record.state] = record.parameters
            history.final = record.state if record.is_final else history.final
    return list(found.values())


class _Peers:
    """Finds a replica's possible counterparts. Only its signature identifies it across ranks."""

    def __init__(self, histories: Sequence[_History]) -> None:
        self._alike: dict[tuple[object, ...], list[_History]] = {}
        for history in histories:
            self._alike.setdefault(self._key(history, history.replica.rank), []).append(history)

    def of(self, history: _History) -> Iterator[list[_History]]:
        """Yield the candidates on each other rank that has some."""
        others = (rank for rank in history.replica.ranks if rank != history.replica.rank)
        yield from filter(None, (self._alike.get(self._key(history, rank)) for rank in others))

    @staticmethod
    def _key(history: _History, rank: int) -> tuple[object, ...]:
        return (
            history.replica.signature,
            bool(history.replica.unwrapped),
            rank,
            *history.replica.ranks,
        )


def _local_by_design(trace: Trace, histories: list[_History]) -> dict[_History, None]:
    """Return the unwrapped parameters that are experts, hand-made shards or pipeline stages.

    An expert or a shard begins with other values on each rank. So does a head that nobody has
    broadcast, which is why the ranks must also be seen to work on one model together. A parameter
    whose gradient is equal on two ranks was reduced, and so is meant to be a replica.
    """
    peers, calls = _Peers(histories), [call for rank in trace.ranks for call in _first_calls(rank)]
    is_data_parallel = any(history.replica.wrapper for history in histories)
    made = (event.call for rank in trace.ranks for event in rank.events_of(events.CallBegan))
    gathers = (call for call in made if call.kind == "all_gather" and not call.via)
    gathered = {_elements(c) for c in gathers if not c.is_on_activations}
    shares_activations = any(call.is_on_activations for call in calls)
    unreduced, apart, has_reduced = [], set(), False
    for history in (h for h in histories if h.replica.unwrapped and h.steps):
        replica, first = history.replica, history.steps[0]
        others = [[other.steps[0] for other in own if other.steps] for own in peers.of(history)]
        if any(
            first.gradients == step.gradients and not step.unused for own in others for step in own
        ):
            has_reduced = True
            continue
        unreduced.append(history)
        # Beside a wrapper, activations are as a rule gathered for a loss, as CLIP's is.
        is_shard = replica.elements in gathered or (shares_activations and not is_data_parallel)
        starts_apart = any(all(first.before != step.before for step in own) for own in others)
        if starts_apart and (replica.may_be_expert or is_shard):
            apart.add((replica.rank, replica.layer))
    if any(call.is_point_to_point for call in calls) and not (is_data_parallel or has_reduced):
        return dict.fromkeys(unreduced)
    return dict.fromkeys(h for h in unreduced if (h.replica.rank, h.replica.layer) in apart)


def _first_calls(rank: RankTrace) -> Iterator[Call]:
    """Yield the program's own calls before its first update, but those on a single number."""
    for event in itertools.takewhile(
        lambda e: not isinstance(e, events.OptimizerStepped), rank.events
    ):
        if (
            isinstance(event, events.CallBegan)
            and not (call := event.call).via
            and _elements(call) > 1
        ):
            yield call


def _elements(call: Call) -> int:
    return sum(math.prod(spec.dims) for spec in next(iter(call.gives), ()))


def _divergences(histories: Sequence[_History], peers: _Peers) -> Iterator[_Divergence]:
    """A replica must have diverged from all candidates, and is paired with the most similar."""
    for history in (history for history in histories if history.steps):
        for candidates in peers.of(history):
            if all(_have_diverged(history, candidate) for candidate in candidates):
                other = max(
                    candidates, key=lambda c: (len(history.states & c.states), len(c.steps))
                )
                yield _Divergence((history, other), _first_steps_apart(history, other))


def _first_steps_apart(
    one: _History, other: _History
) -> tuple[ReplicaUpdate | None, ReplicaUpdate | None]:
    common = _last_common_state(one, other)
    own, theirs = _first_step_after(one, common), _first_step_after(other, common)
    if own is None and theirs is None:
        own = len(one.steps) - 1
    # Steps that change nothing leave a replica in the common state, although it did take them.
    if len(one.steps) == len(other.steps) and None in (own, theirs):
        own = theirs = theirs if own is None else own
    return None if own is None else one.steps[own], None if theirs is None else other.steps[theirs]


def _have_diverged(one: _History, other: _History) -> bool:
    """Apply the two rules at the top of this module."""
    if set(_branch_points(one, other)) & set(_branch_points(other, one)):
        return True
    both_finished = one.final is not None and other.final is not None
    return both_finished and _end_states(one).isdisjoint(_end_states(other))


def _end_states(history: _History) -> set[str | None]:
    """Return the states at the end of the test and after the last step."""
    return {history.final, history.steps[-1].after} if history.steps else {history.final}


def _branch_points(history: _History, other: _History) -> Iterator[str]:
    """For each step from a state that `other` never had, yield the last common state before it."""
    other_states, last_common = other.states, _NO_COMMON_STATE
    for step in history.steps:
        if step.before in other_states:
            last_common = step.before
        else:
            yield last_common
        if step.after in other_states:
            last_common = step.after


def _last_common_state(one: _History, other: _History) -> str:
    """Return the first state from which both replicas branched off, or else the last they share."""
    other_branch_points = set(_branch_points(other, one))
    for state in _branch_points(one, other):
        if state in other_branch_points:
            return state
    other_states = other.states
    in_order = (state for step in one.steps for state in (step.before, step.after))
    shared = [state for state in in_order if state in other_states]
    return shared[-1] if shared else _NO_COMMON_STATE


def _first_step_after(history: _History, state: str) -> int | None:
    """Return the index of the step that followed the last occurrence of `state`, if any did.

    For a state that the replica never had, that is its first step.
    """
    first = len(history.steps) if state == history.final else 0
    for index, step in enumerate(history.steps):
        if state == step.after:
            first = index + 1
        elif state == step.before:
            first = index
    return first if first < len(history.steps) else None


def _report(divergences: Sequence[_Divergence], trace: Trace) -> Finding:
    """Word the earliest of the divergences of one model, or of all unwrapped parameters."""
    first = divergences[0]
    history, place = first.histories[0], first.steps[0].place
    moment = "before" if first.is_before_step else "after"
    message = (
        f"replicas differ {moment} optimizer step {first.number}{f' ({place})' * bool(place)}: "
    )
    states = [
        own.final if step is None else step.before if first.is_before_step else step.after
        for own, step in zip(first.histories, first.first_steps, strict=True)
    ]
    if states[0] == states[1] or any(
        state not in own.samples for own, state in zip(first.histories, states, strict=True)
    ):
        states, message = [own.final for own in first.histories], f"{message}at the test's end, "
    ours, theirs = (
        own.samples.get(state or "", {}) for own, state in zip(first.histories, states, strict=True)
    )
    names = [name for name in ours if name in theirs and ours[name].digest != theirs[name].digest]
    if names:
        message += (
            f"parameter {names[0]} differs {_gap(ours[names[0]], theirs[names[0]], first.ranks)}"
        )
    else:
        message += f"the replicas of {name_ranks(first.ranks)} are not the same"
    details = []
    if history.replica.unwrapped:
        names = list(dict.fromkeys(d.histories[0].replica.unwrapped for d in divergences))
        details += [f"Outside any wrapper, these differ: {abbreviate_list(names)}."] * (
            len(names) > 1
        )
        details.append(_IF_LOCAL)
    elif len(names) > 1:
        details.append(
            f"{len(names)} of {len(ours)} parameters are not identical: {abbreviate_list(names)}."
        )
    others = {d.ranks[1] for d in divergences if d.histories[0] is history}
    if len(others) > 1:
        details.append(f"The replica of rank {first.ranks[0]} diverged from {name_ranks(others)}.")
    code = "unwrapped-parameter" if history.replica.unwrapped else "replicas-differ"
    cause = _unfrozen_late(first, names) or _skipped_backward(first, trace) or _cause(first)
    return cause.finding(code, message, *details, where=place, ranks=first.ranks, step=first.number)


def _gap(one: ParameterSample, other: ParameterSample, ranks: tuple[int, int]) -> str:
    """Give the largest gap in the two excerpts or, if those are equal, that between the sums."""
    values = max(zip(one.excerpt, other.excerpt, strict=False), key=_distance, default=(0.0, 0.0))
    amount = f"by {'up to' if one.is_whole else 'at least'} {_distance(values):.3g}"
    if not _distance(values):
        values = one.total, other.total
        amount = f"by {_distance(values):.3g} in the sum of its elements"
    if not _distance(values):
        return f"in its bits between {name_ranks(ranks)}"
    ours, theirs = distinct_numbers(*values)
    return f"{amount}: {ours} on rank {ranks[0]}, {theirs} on rank {ranks[1]}"


def _distance(pair: tuple[float, float]) -> float:
    """Return the absolute difference. Two NaNs are equal, and one is infinitely far away."""
    if pair[0] == pair[1] or all(map(math.isnan, pair)):
        return 0.0
    apart = abs(pair[0] - pair[1])
    return math.inf if math.isnan(apart) else apart


def _unfrozen_late(divergence: _Divergence, differing: Sequence[str]) -> LikelyCause | None:
    """Blame a late unfreezing if only parameters that the first state lacks have diverged.

    A state covers every parameter that has been trainable at the wrapping or at a step since.
    """
    at_first = next(iter(divergence.histories[0].samples.values()), {})
    if not (divergence.is_in_ddp_gradients and differing and at_first.keys().isdisjoint(differing)):
        return None
    return LikelyCause(
        f"{abbreviate_list(differing)} became trainable after the model was wrapped, and DDP "
        "reduces only the gradients of parameters that were trainable then",
        "unfreeze before wrapping the model, or wrap it in a new DDP after unfreezing",
    )


def _skipped_backward(divergence: _Divergence, trace: Trace) -> LikelyCause | None:
    """Blame a backward pass that only one of the two ranks skipped before they diverged."""
    if not divergence.is_in_ddp_gradients:
        return None
    skips = {
        rank.rank: _forwards_without_backward(rank, divergence.number)
        for rank in trace.ranks
        if rank.rank in divergence.ranks
    }
    if len(skips) != 2:
        return None
    for rank, other in itertools.permutations(skips):
        if alone := skips[rank] - skips[other]:
            return LikelyCause(
                f"rank {rank} ran a forward pass ({min(alone)[1]}) and skipped its backward pass, "
                f"which rank {other} did not skip; so their reductions no longer match",
                "call backward() on every rank, or agree to skip it, with an all_reduce of a flag",
            )
    return None


def _forwards_without_backward(rank: RankTrace, step: int) -> set[tuple[int, str]]:
    """Return the number and line of each training pass before `step` that had no backward pass."""
    before = itertools.takewhile(
        lambda e: not (isinstance(e, events.OptimizerStepped) and e.number >= step), rank.events
    )
    return {
        (event.number - 1, event.place)
        for event in before
        if isinstance(event, events.ForwardBegan)
        and event.mode in ("train", "no_sync")
        and event.repeats_without_backward
    }


def _cause(divergence: _Divergence) -> LikelyCause:
    """Find the first input of the step that differed: weights, step count, gradients, settings."""
    steps, replica = divergence.steps, next(h.replica for h in divergence.histories if h.steps)
    if divergence.is_before_step:
        return _changed_outside_optimizer(replica)
    rank, other_rank = divergence.ranks
    count, other_count = (len(history.steps) for history in divergence.histories)
    same_gradients = len(steps) == 2 and steps[0].gradients == steps[1].gradients
    if count != other_count and not same_gradients:
        return LikelyCause(
            "the ranks took different numbers of optimizer steps: "
            f"rank {rank} took {count} and rank {other_rank} took {other_count}",
            "step on every rank, and let all ranks decide together whether to skip a step",
        )
    if len(steps) == 2 and steps[0].names != steps[1].names:
        return LikelyCause(
            "the ranks' optimizers update different parameters, and the results do not reach all",
            "after the step, broadcast each parameter from the rank that updates it; or give "
            "every rank's optimizer all of them",
        )
    if not same_gradients:
        return explain_unreduced(
            list(dict.fromkeys(name for step in steps for name in step.unused)), replica
        )
    if steps[0].after == steps[1].after:
        return _changed_outside_optimizer(replica)
    for name, value in steps[0].settings.items():
        if (other_value := steps[1].settings.get(name)) != value:
            return LikelyCause(
                f"the optimizer's {name} is {value} on rank {rank} and {other_value} on rank "
                f"{other_rank}",
                SAME_SETTINGS,
            )
    return LikelyCause(
        "equal weights and gradients gave different updates, so the optimizers differ in their "
        "state or draw random numbers",
        "load the optimizer's state on every rank"
        + "; after uneven inputs under join(), broadcast it" * (replica.wrapper == "DDP"),
    )


def _changed_outside_optimizer(replica: Replica) -> LikelyCause:
    if replica.unwrapped:
        return LikelyCause(
            "no wrapper covers the parameter, so nothing broadcasts its values or reduces its "
            "gradient unless your code does",
            "wrap every trained module, and add each layer before wrapping; or broadcast the "
            "parameter once, and all_reduce its gradient before each step",
        )
    remedy = (
        "load and initialise the model in the same way on every rank, and add no layer after "
        "wrapping"
    )
    if replica.tensor_parallel:
        remedy += "; parallelize_module broadcasts only the layers in its plan"
    elif replica.wrapper == "FSDP":
        remedy += "; fully_shard broadcasts nothing, and FSDP1 only with sync_module_states=True"
    return LikelyCause(
        "the replicas started apart, or were changed outside the optimizer on some ranks only",
        remedy,
    )
