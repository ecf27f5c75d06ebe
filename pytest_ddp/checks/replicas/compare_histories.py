"""Deciding from the ranks' step histories whether their replicas diverged, and at which step.

Ranks need not step equally often, so steps are never paired by number. They are compared by their
states instead, and two replicas have diverged if

- after the last state that they share, each took a step from a state that the other never had; or
- neither their last steps nor the end of the test left them in a common state.

So a rank may skip steps and catch up, as under join(), and ranks may each update a part of the
weights and exchange the results, as ZeRO does.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_ddp.checks.replicas.step_history import StepHistory, StepRecord

#: Stands for the last common state of two replicas that have not had one.
_NO_COMMON_STATE = ""


@dataclass(frozen=True)
class Divergence:
    """The point at which the replicas on two ranks stopped being equal."""

    ranks: tuple[int, int]
    histories: tuple[StepHistory, StepHistory]
    #: In each history, the index of the first step after the last common state, if it has one.
    step_indices: tuple[int | None, int | None]

    @property
    def step_number(self) -> int:
        """The earlier of those steps, counted from 1."""
        return 1 + min(index for index in self.step_indices if index is not None)

    @property
    def steps(self) -> list[StepRecord]:
        """Those steps themselves: two, or one if only one of the replicas went on."""
        pairs = zip(self.histories, self.step_indices, strict=True)
        return [history.steps[index] for history, index in pairs if index is not None]

    @property
    def is_before_step(self) -> bool:
        """Whether the replicas already differed when those steps began."""
        steps = self.steps
        return len(steps) == 2 and steps[0].before != steps[1].before


def find_divergences(histories: Mapping[int, Sequence[StepHistory]]) -> list[Divergence]:
    """Compare each replica that took a step with its counterpart on every other rank.

    `histories` has, for each rank of one process group, a history for each of its models.
    """
    return [
        divergence
        for rank, own in histories.items()
        for history in own
        if history.steps
        for other in histories.keys() - {rank}
        if (divergence := _compare_with_rank((rank, other), history, histories[other]))
    ]


def _compare_with_rank(
    ranks: tuple[int, int], history: StepHistory, other_ranks_histories: Sequence[StepHistory]
) -> Divergence | None:
    """Compare one replica with the models of another rank.

    Nothing identifies a model across ranks, so any with the same signature may be the counterpart.
    The replica must have diverged from all of those, and is then paired with the most similar.
    """
    candidates = [one for one in other_ranks_histories if one.signature == history.signature]
    if not candidates or not all(_have_diverged(history, one) for one in candidates):
        return None
    states = history.states()
    counterpart = max(candidates, key=lambda one: (len(states & one.states()), len(one.steps)))
    common = _last_common_state(history, counterpart)
    indices = _first_step_after(history, common), _first_step_after(counterpart, common)
    if indices == (None, None):
        indices = len(history.steps) - 1, None
    return Divergence(ranks, (history, counterpart), indices)


def _have_diverged(one: StepHistory, other: StepHistory) -> bool:
    """Apply the two rules at the top of this module."""
    if set(_branch_points(one, other)) & set(_branch_points(other, one)):
        return True
    both_finished = one.final is not None and other.final is not None
    return both_finished and _end_states(one).isdisjoint(_end_states(other))


def _end_states(history: StepHistory) -> set[str | None]:
    """Return the states at the end of the test and after the last step."""
    return {history.final, history.steps[-1].after} if history.steps else {history.final}


def _branch_points(history: StepHistory, other: StepHistory) -> Iterator[str]:
    """For each step from a state that `other` never had, yield the last common state before it."""
    other_states, last_common = other.states(), _NO_COMMON_STATE
    for step in history.steps:
        if step.before in other_states:
            last_common = step.before
        else:
            yield last_common
        if step.after in other_states:
            last_common = step.after


def _last_common_state(one: StepHistory, other: StepHistory) -> str:
    """Return the first state from which both replicas branched off, or else the last they share."""
    other_branch_points = set(_branch_points(other, one))
    for state in _branch_points(one, other):
        if state in other_branch_points:
            return state
    other_states = other.states()
    in_order = (state for step in one.steps for state in (step.before, step.after))
    shared = [state for state in in_order if state in other_states]
    return shared[-1] if shared else _NO_COMMON_STATE


def _first_step_after(history: StepHistory, state: str) -> int | None:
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
