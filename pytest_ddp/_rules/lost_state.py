"""Finding what a resume has lost, by comparing its first iterations with the whole run's.

The resumed run's first weights tell at which iteration of the whole run it goes on. Whatever else
differs there was lost, and all that differs later may follow from that.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_ddp._common.text import distinct_numbers
from pytest_ddp._protocol.resumes import WEIGHT, Iteration, LastState, Sketch
from pytest_ddp.trace import Trace

DIFFERS, RANDOM = "resume-differs", "random-state-not-restored"
_State = Mapping[str, Sketch]
_OPTIMIZER, _SCALE, _EMA_UPDATE = "optimizer state", "loss scale", "update of a copy"
_EMA = (
    "an EMA or another copy of the model",
    "save it in the checkpoint too, and load it from there",
)
#: By the kind of state, in the order in which they are judged: its name, and the remedy.
_KINDS = {
    WEIGHT: (
        "the weights",
        "load all of the model's state_dict() on every rank, before the first step",
    ),
    _OPTIMIZER: (
        "the optimizer's state, such as its momentum",
        "save optimizer.state_dict(), and load it into the optimizer that then takes the steps",
    ),
    "schedule": (
        "the schedule",
        "save the scheduler's state_dict() after its step(), and load it and the optimizer's once "
        "both are made; or compute the rate from the global step",
    ),
    _SCALE: ("the loss scale", "save the GradScaler's state_dict() after update(), and load it"),
    # A lost EMA takes its buffers with it, such as the count of its updates.
    "parameter": _EMA,
    "copy": _EMA,
    "buffer": ("a buffer", "save and load the module's whole state_dict(), with this buffer in it"),
    # No state has this kind. It is for a copy that was right as the resumed run began.
    _EMA_UPDATE: (
        "something that an EMA or another copy of the model is updated by",
        "its values are restored, so also save what its decay depends on, such as its count of "
        "updates",
    ),
}
#: These may be working memory, so a difference counts only if it lasts until the job's end. And a
#: rank may take them over from rank 0, as DDP does with buffers.
_BESIDE_TRAINING = ("buffer", "parameter", "copy")
SAVE_ALL = (
    "save and restore all state together: the model, the optimizer, the scheduler, the position in "
    "the data, the random generators, and whatever else the loop carries from step to step"
)
_POSITION = (
    "save the position in the data, as a count of batches and not of optimizer steps; on a resume "
    "call set_epoch() and skip that many, or restore the generator that picks them"
)
_INPUTS = (
    "restore whatever picks or changes the inputs: a generator of your own, such as a "
    "torch.Generator or NumPy's default_rng(), a value that is carried over, or the position"
)
_COUNT = "save the number of steps taken, and begin with the next"
_WHOLE_STEPS = "save only just after an optimizer step, since a checkpoint holds no gradients"
_GENERATORS = (
    "save each rank's random generators (torch.get_rng_state(), and those of CUDA, NumPy, Python "
    f'and your own), and restore them last; if other numbers will do, pass accept=["{RANDOM}"]'
)


class Loss(NamedTuple):
    """One thing that a resume has lost."""

    code: str
    cause: str
    remedy: str


def _loss(kind: str, evidence: str) -> Loss:
    name, remedy = _KINDS[kind]
    return Loss(DIFFERS, f"the resume lost {name}: {evidence}", remedy)


def _random_loss(evidence: str) -> Loss:
    return Loss(RANDOM, f"the resume lost the random state: {evidence}", _GENERATORS)


class Comparison:
    """A later run beside the whole run. On another number of ranks, only rank 0's state counts."""

    def __init__(self, ours: Trace, whole: Trace, rtol: float) -> None:
        self._rtol, self._is_resized = rtol, len(ours.ranks) != len(whole.ranks)
        self._ours, self._theirs = (self._iterations(trace) for trace in (ours, whole))
        self._our_ends, self._their_ends = (
            [[*rank.records_of(LastState), LastState({})][0].state for rank in trace.ranks]
            for trace in (ours, whole)
        )
        #: The ranks that can be compared. Either all have trained, or none counts.
        self._ranks = range(len(self._ours) if all(self._ours + self._theirs) else 0)
        self._moves = [self._largest_moves(rank) for rank in self._ranks]

    def last_differences(self) -> dict[str, str]:
        """Say, by its label, how each value but the weights differs as the job ends."""
        return {
            f"{label} on rank {rank}": text
            for rank in self._ranks
            for label, sketch in self._their_ends[rank].items()
            if sketch.kind != WEIGHT and (text := self._difference_at_end(rank, label))
        }

    def losses(self, kept: int, *, may_guess: bool = True) -> list[Loss]:
        """List what was lost, the first first. The resumed run has taken `kept` steps fewer.

        With `may_guess`, generators that each iteration uses count even if no draw was seen.
        """
        if not self._ranks:
            return []
        if self._begins_at_the_end():
            cause = (
                "the resume lost the count of steps: it has the weights with which the whole run "
                "has ended, and goes on training"
            )
            return [Loss(DIFFERS, cause, f"{_COUNT}; if none is left, do not train")]
        start, at = self._alignment(kept)
        found: list[Loss] = []
        are_samples_drawn = False
        for offset in range(min(len(self._ours[0]) - start, len(self._theirs[0]) - at)):
            pairs = [
                (rank, ours[start + offset], theirs[at + offset])
                for rank, (ours, theirs) in enumerate(zip(self._ours, self._theirs, strict=True))
                if ours[start + offset :] and theirs[at + offset :]
            ]
            has_diverged = bool(found)
            if not has_diverged:
                found += self._lost_state(pairs, is_first=not offset)
            for rank, ours, theirs in pairs:
                found += _lost_settings(ours, theirs)
                if ours.indices or not are_samples_drawn:
                    lost = list(self._lost_samples(rank, ours, theirs, has_diverged))
                    are_samples_drawn |= any(loss.code == RANDOM for loss in lost)
                    found += lost
            for rank, ours, theirs in () if self._is_resized else pairs:
                if place := _other_draw(ours.model_draws, theirs.model_draws):
                    text = f"in step {theirs.step}, dropout or noise at {place} gets other random"
                    found.append(_random_loss(f"{text} numbers on rank {rank}"))
                elif place := _other_draw(ours.input_draws, theirs.input_draws):
                    text = f"in step {theirs.step}, {place} draws other random numbers"
                    found.append(_random_loss(f"{text} on rank {rank}"))
            found.sort(key=lambda loss: not has_diverged and loss.code == RANDOM)
            if any(loss.code == DIFFERS for loss in found):
                return found
        found += self._lost_count(self._theirs[0][at], kept)
        return found or (list(self._unseen_draws(start, at)) if may_guess else [])

    def _iterations(self, trace: Trace) -> list[list[Iteration]]:
        """On another number of ranks, let rank 0 stand for all, with all of their samples."""
        own = [rank.records_of(Iteration) for rank in trace.ranks]
        if not self._is_resized:
            return own
        joined = ((row[0], sorted(k for i in row for k in i.samples)) for row in zip(*own))  # noqa: B905
        return [[replace(first, samples=keys, indices=[]) for first, keys in joined]]

    def _largest_moves(self, rank: int) -> dict[str, float]:
        """Give for each kind the furthest that the whole run has moved one of its tensors."""
        first, moves = self._theirs[rank][0].state, dict[str, float]()
        for label, last in self._their_ends[rank].items():
            if len(last.projections) > 1 or last.kind == WEIGHT:
                move = _distance(last, first.get(label))
                moves[last.kind] = max(moves.get(last.kind, 0.0), move)
        return moves

    def _difference(self, rank: int, label: str, ours: _State, theirs: _State) -> str:
        own, other = ours.get(label), theirs[label]
        size = _distance(other, None)
        if own is None:  # An optimizer makes its state at its first step.
            is_lost = other.kind == _OPTIMIZER and size and f"parameter {other.name}" in ours
            return "is missing" if is_lost else ""
        scale = self._moves[rank].get(other.kind, 0.0)
        if len(other.projections) == 1 and other.kind != WEIGHT:
            scale = 0.0 if other.projections[0].is_integer() else max(scale, size)
        if own.shape != other.shape or _distance(own, other) <= self._rtol * scale + other.rounding:
            return ""
        if rank and other.kind in _BESIDE_TRAINING and self._is_from_rank_0(rank, label):
            return ""
        if len(other.projections) == 1:
            return _both(own.projections[0], other.projections[0])
        return f"differs by about {_distance(own, other):.1g}, in values of about {size:.1g}"

    def _difference_at_end(self, rank: int, label: str) -> str:
        ours, theirs = self._our_ends[rank], self._their_ends[rank]
        return (
            self._difference(rank, label, ours, theirs) if label in ours and label in theirs else ""
        )

    def _label_at_end(self, rank: int, label: str, sketch: Sketch) -> str:
        """As a pass begins and as a step ends, other variables may lead to one tensor."""
        ends = self._their_ends[rank]
        same = (name for name, last in ends.items() if last.identity == sketch.identity != 0)
        return label if label in ends else next(same, label)

    def _is_from_rank_0(self, rank: int, label: str) -> bool:
        return self._ours[rank][0].state.get(label) == self._ours[0][0].state.get(label)

    def _begins_at_the_end(self) -> bool:
        own, end = self._ours[0][0], Iteration(0, self._their_ends[0])
        has_partner = any(self._has_same_weights(own, other) for other in self._theirs[0])
        return not has_partner and self._has_same_weights(own, end)

    def _alignment(self, kept: int) -> tuple[int, int]:
        """Return the resumed run's first iteration from its checkpoint, and the whole run's."""
        ours, theirs = self._ours[0], self._theirs[0]
        for start, own in enumerate(iteration for iteration in ours if iteration.step == 1):
            # A run that has kept steps cannot go on from the first weights.
            fits = [
                (self._misfit(own, other, kept), at)
                for at, other in enumerate(theirs)
                if (other.step > 1 or kept <= 0) and self._has_same_weights(own, other)
            ]
            if fits:
                return start, min(fits)[1]
        by_count = (at for at, other in enumerate(theirs) if other.step > kept)
        return 0, next(by_count, len(theirs) - 1)

    def _has_same_weights(self, own: Iteration, other: Iteration) -> bool:
        labels = [
            label
            for label, sketch in other.state.items()
            if sketch.kind == WEIGHT and label in own.state
            if own.state[label].shape == sketch.shape
        ]
        return bool(labels) and not any(
            self._difference(0, label, own.state, other.state) for label in labels
        )

    def _misfit(self, own: Iteration, other: Iteration, kept: int) -> tuple[float, ...]:
        """Several iterations have the same weights at a rate of 0, or if a scaler skips steps."""
        count = sum(bool(self._difference(0, k, own.state, other.state)) for k in other.state)
        return abs(other.step - 1 - kept), own.samples != other.samples, count

    def _lost_state(
        self, pairs: Sequence[tuple[int, Iteration, Iteration]], *, is_first: bool
    ) -> Iterator[Loss]:
        """Later on, other weights and moments only follow from something that was not seen."""
        for kind in _KINDS:
            for rank, ours, theirs in pairs:
                for label in (label for label, s in theirs.state.items() if s.kind == kind):
                    text = self._difference(rank, label, ours.state, theirs.state)
                    if text and not is_first and kind in (WEIGHT, _OPTIMIZER):
                        return
                    is_kept = kind not in (*_BESIDE_TRAINING, "schedule")
                    at_end = self._label_at_end(rank, label, theirs.state[label]) if text else ""
                    if text and (is_kept or self._difference_at_end(rank, at_end)):
                        shown = min(label, at_end, key=len).removeprefix("value ")
                        evidence = f"as step {theirs.step} begins on rank {rank}, {shown} {text}"
                        was_right = not is_first and label in self._ours[rank][0].state
                        is_updated = was_right and _KINDS[kind] is _EMA
                        yield _loss(_EMA_UPDATE if is_updated else kind, evidence)
                        return

    def _lost_samples(
        self, rank: int, ours: Iteration, theirs: Iteration, has_diverged: bool
    ) -> Iterator[Loss]:
        """Once the weights have diverged, so have inputs that a model makes, such as a GAN's."""
        if ours.samples == theirs.samples:
            return
        equal = [other.step for other in self._theirs[rank] if other.samples == ours.samples]
        text = f"in step {theirs.step}, {'it' if self._is_resized else f'rank {rank}'} trains on "
        text += "other samples than in the whole run"
        if earlier := [step for step in equal if step < theirs.step]:
            text += f": those of step {earlier[-1]}, which it has already trained on"
        elif equal:
            text += f": those of step {equal[0]}"
        has_indices = bool(ours.indices and theirs.indices)
        has_other_draws = bool(_other_draw(ours.input_draws, theirs.input_draws))
        may_be_drawn = theirs.follows_draws and ours.generators != theirs.generators
        if has_indices and ours.indices != theirs.indices:
            is_drawn = ours.shuffled_position is not None
            is_drawn &= ours.shuffled_position == theirs.shuffled_position
        else:
            is_drawn = has_other_draws or theirs.is_augmented or (may_be_drawn and not equal)
            if has_diverged and not (equal or is_drawn):
                return
        if not is_drawn:
            yield self._lost_place(ours, theirs, text)
        elif not self._is_resized:
            yield _random_loss(f"{text}; it draws other random numbers to pick or to change them")

    def _lost_place(self, ours: Iteration, theirs: Iteration, text: str) -> Loss:
        """Only indices, or samples that the whole run has too, tell of a place in the data."""
        count, total = len(ours.samples), len(theirs.samples)
        if count and not self._is_resized:
            if ours.step == 1 and ours.samples == theirs.samples[-count:]:
                cause = "the resume lost the gradients that a step had accumulated"
                return Loss(DIFFERS, f"{cause}: {text}: the last {count} of {total}", _WHOLE_STEPS)
            known = (key for own in self._theirs for other in own for key in other.samples)
            if ours.indices == theirs.indices and set(ours.samples).isdisjoint(known):
                cause = f"the resume lost what its inputs are made from: {text}"
                return Loss(DIFFERS, f"{cause}, which has these in no step", _INPUTS)
        return Loss(DIFFERS, f"the resume lost its place in the data: {text}", _POSITION)

    def _lost_count(self, first: Iteration, kept: int) -> Iterator[Loss]:
        """A loss scaler may skip other steps, once the runs have diverged."""
        is_scaled = any(sketch.kind == _SCALE for sketch in first.state.values())
        if first.step - 1 != kept and not (is_scaled or self._is_resized):
            cause = (
                f"the resume lost the count of steps: it has the weights from after step "
                f"{first.step - 1}, and goes on as if it had taken {kept}"
            )
            yield Loss(DIFFERS, cause, _COUNT)

    def _unseen_draws(self, start: int, at: int) -> Iterator[Loss]:
        """Single numbers, and those of Python's `random`, show only in the generators' states."""
        for rank in () if self._is_resized else self._ranks:
            states = [iteration.generators for iteration in self._theirs[rank]]
            own = [iteration.generators for iteration in self._ours[rank][start : start + 1]]
            if len(set(states)) == len(states) > 1 and own != states[at : at + 1]:
                text = "each step draws from the global generators, which give other random numbers"
                yield _random_loss(f"{text} on rank {rank}")


def _lost_settings(ours: Iteration, theirs: Iteration) -> Iterator[Loss]:
    for label, other in sorted(theirs.settings.items()):
        own = ours.settings.get(label, other)
        if not math.isclose(own, other, rel_tol=1e-6):
            shown = label.rstrip("'").replace("lr of", "learning rate of")
            text = f"in step {theirs.step}, the optimizer's {shown} {_both(own, other)}"
            yield _loss("schedule", text)


def _other_draw(ours: list[list[str]], theirs: list[list[str]]) -> str:
    """Return the first line that draws other numbers."""
    pairs = zip(ours, theirs, strict=False)
    return next((own[0] for own, other in pairs if own[0] == other[0] and own != other), "")


def _distance(one: Sketch, other: Sketch | None) -> float:
    """None stands for zeros."""
    is_alike = other is not None and other.shape == one.shape
    others = other.projections if other and is_alike else [0.0] * len(one.projections)
    return math.dist(one.projections, others) / math.sqrt(len(others))


def _both(own: float, other: float) -> str:
    ours, theirs = distinct_numbers(own, other)
    return f"is {ours} in this run, and {theirs} in the whole run"
