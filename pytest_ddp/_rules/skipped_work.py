"""Naming the part of a training loop that one rank left out, when the ranks' calls have parted.

Each rank tells of its forward and backward passes, and `PassCounts` counts them. Every call keeps
the counts of the moment at which it was made, since its rank may run on before a fault is seen.

Counts alone can mislead. A rank that stands in a barrier with one batch less than its peer has
either run out of batches, or is alone in calling the barrier while the peer begins the next epoch.
So the rules also read the program's source: has the rank left the loop that its peer is in, and
does its call stand under an `if`?
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from pytest_ddp._common.stacks import Frame
from pytest_ddp._common.text import abbreviate_list, group_ranks, name_ranks
from pytest_ddp._rules.control_flow import Stack, conditions_met, loops_left, rank_condition
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import DDP_BACKWARD, DDP_FORWARD, Call, Model
from pytest_ddp.trace.finding import LikelyCause

#: The frames through which an optimizer's `step()` is called.
_STEPS = ("torch/optim/optimizer.py", "wrapper"), ("torch/amp/grad_scaler.py", "_maybe_opt_step")
_EVALUATES = re.compile(r"(run_)?(eval|valid)")
#: Stands for the ranks at fault in a cause's text, so that ranks with the same text are joined.
_RANKS = "<ranks>"


class PassCounts(NamedTuple):
    """How far one rank has come with its training in the current request."""

    #: Its latest forward pass of each kind. An evaluation counts only if it communicates.
    training: events.ForwardBegan | None = None
    evaluation: events.ForwardBegan | None = None
    #: Its latest evaluation, whether that communicates or not.
    any_evaluation: events.ForwardBegan | None = None
    #: Its latest forward pass, until a backward pass begins.
    pending: events.ForwardBegan | None = None
    #: Its forward passes in training, of all models and from all lines.
    forwards: int = 0
    evaluations: int = 0
    unsynced_forwards: int = 0
    #: Forward passes whose line ran again before any backward pass.
    unfollowed_forwards: int = 0
    backwards: int = 0
    #: Backward passes that followed no forward pass of a wrapper.
    bare_backwards: int = 0
    scaler_skips: int = 0
    #: What its latest backward pass has left out.
    missing: events.GradientsMissing | None = None

    @property
    def batches(self) -> int:
        """How often the line of its latest training pass has run."""
        return self.training.number if self.training else 0

    def after(self, event: events.Event) -> "PassCounts":
        """Return the progress once this event of a training loop has happened."""
        if isinstance(event, events.ForwardBegan):
            return self._after_forward(event)._replace(pending=event)
        if isinstance(event, events.GradientsMissing):
            return self._replace(missing=event)
        if isinstance(event, events.ScalerSkipped):
            return self._replace(scaler_skips=self.scaler_skips + 1)
        after, forward = self, self.pending
        if forward is None:
            after = self._replace(bare_backwards=self.bare_backwards + 1)
        elif forward.mode == "eval" and forward is not self.training:  # It trains after all.
            evaluations = self.evaluations - forward.communicates
            after = self._replace(
                training=forward, forwards=self.forwards + 1, evaluations=evaluations
            )
        return after._replace(pending=None, missing=None, backwards=self.backwards + 1)

    def _after_forward(self, event: events.ForwardBegan) -> "PassCounts":
        trained_here = self.training is not None and self.training.place == event.place
        if event.mode == "no_grad" or (event.mode == "eval" and not trained_here):
            if not event.communicates:
                return self._replace(any_evaluation=event)
            return self._replace(
                evaluation=event, any_evaluation=event, evaluations=self.evaluations + 1
            )
        # DDP does not miss a backward pass that would have reduced nothing.
        is_due = self.training is not None and self.training.mode != "no_sync"
        is_unfollowed = is_due and event.repeats_without_backward
        return self._replace(
            training=event,
            forwards=self.forwards + 1,
            unsynced_forwards=self.unsynced_forwards + (event.mode == "no_sync"),
            unfollowed_forwards=self.unfollowed_forwards + is_unfollowed,
        )

    def __str__(self) -> str:
        counts = {
            "batches" if self.batches == self.forwards else "forward passes": self.forwards,
            "backward passes": self.backwards,
            "evaluations": self.evaluations,
            "steps skipped by a GradScaler": self.scaler_skips,
        }
        return ", ".join(f"{name} {count}" for name, count in counts.items() if count) or "nothing"


class Position(NamedTuple):
    """Where one rank stands at a fault."""

    progress: PassCounts
    #: None if the rank has finished.
    call: Call | None = None
    model: Model | None = None
    #: The call that it made before that one.
    previous: Call | None = None
    #: For each stack, after how many batches it last made a call from there.
    batches_at: Mapping[Stack, int] = {}

    @property
    def stack(self) -> Stack:
        return self.call.stack if self.call else ()

    @property
    def wrapper(self) -> str:
        """Is "DDP" or "FSDP" if the call is one that those make in a forward or backward pass."""
        if self.call and self.call.via in (DDP_FORWARD, DDP_BACKWARD):
            return "DDP"
        return self.model.kind if self.model else ""

    @property
    def is_in_backward(self) -> bool:
        return bool(self.wrapper) and self.progress.pending is None

    @property
    def is_in_step(self) -> bool:
        return any(map(_calls_step, self.stack))


def _batches(own: Position, peer: Position) -> tuple[int, int]:
    """Return counts that can be compared. Those of two lines may not show which rank is ahead."""
    ours, theirs = own.progress, peer.progress
    if ours.training and theirs.training and ours.training.place != theirs.training.place:
        by_line, in_all = ours.batches - theirs.batches, ours.forwards - theirs.forwards
        if by_line * in_all <= 0:
            return ours.forwards, theirs.forwards
    return ours.batches, theirs.batches


def _lead(own: Position, peer: Position) -> int:
    ours, theirs = _batches(own, peer)
    return ours - theirs


def _calls_step(frame: Frame) -> bool:
    return any(frame.path.endswith(path) and frame.function == name for path, name in _STEPS)


class Suspect(NamedTuple):
    """A cause that the counts suggest."""

    cause: LikelyCause
    #: False if an extra call on one rank would leave the same records.
    is_proven: bool = True


def suspects(positions: Mapping[int, Position]) -> Iterator[Suspect]:
    """Yield what the ranks may have left out, up to the first cause that is proven."""
    for rule in _RULES:
        for rank, peer in positions.items():
            others = (other for other in positions if other != rank and peer.call)
            found = {other: rule(positions[other], peer, f"rank {rank}") for other in others}
            if groups := [(s, ranks) for s, ranks in group_ranks(found).items() if s]:
                suspect, ranks = groups[0]
                text = suspect.cause.text.replace(_RANKS, name_ranks(ranks))
                yield suspect._replace(cause=replace(suspect.cause, text=text))
                if suspect.is_proven:
                    return
                break


# Each rule asks whether `own` has left out what `peer`, which is in a call, is doing.


def _unused_parameters(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    missing = own.progress.missing
    if missing is None or peer.wrapper != "DDP":
        return None
    names = abbreviate_list(missing.parameters) or "a parameter"
    text = f"on {_RANKS}, {names} got no gradient in batch {own.progress.batches}"
    remedy = (
        "find_unused_parameters looks only at the model's outputs, so let the loss use all of those"
        if missing.looks_for_unused
        else "pass find_unused_parameters=True to DDP, or use every parameter on every rank"
    )
    return Suspect(LikelyCause(f"{text}, so DDP never finished its reduction there", remedy))


def _no_sync(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    ours, theirs = own.progress, peer.progress
    is_level = _lead(own, peer) >= 0
    if not (peer.wrapper and is_level and ours.unsynced_forwards > theirs.unsynced_forwards):
        return None
    switch = "no_sync()" if peer.wrapper == "DDP" else "no_sync() or set_requires_gradient_sync"
    text = (
        f"{switch} turned the reduction off for {ours.unsynced_forwards} of the forward passes of "
        f"{_RANKS}, and for {theirs.unsynced_forwards} of those of {peer_name}"
    )
    return Suspect(LikelyCause(text, "turn it off for the same batches on every rank"))


def _inner_module(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    ours, theirs = own.progress, peer.progress
    is_behind = _lead(own, peer) < 0
    if not (peer.wrapper and is_behind and ours.bare_backwards > theirs.bare_backwards):
        return None
    bypass = "model.module" if peer.wrapper == "DDP" else "model.forward"
    text = (
        f"{_RANKS} ran a backward pass that followed no forward pass of the {peer.wrapper} "
        f"wrapper, as after a call of `{bypass}`, and so reduced no gradients"
    )
    return Suspect(LikelyCause(text, "call the wrapper itself on every rank when training"))


def _runs_alone(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    forward = peer.progress.pending
    if not (
        peer.wrapper and forward and forward.number == 1 and forward is not peer.progress.evaluation
    ):
        return None
    if (condition := rank_condition(peer.stack, own.stack)) is None:
        return None
    text = f"{peer_name} runs the model under `if {condition}`, and {_RANKS} did not"
    return _alone(text, peer)


def _uneven_batches(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    ours, theirs = _batches(own, peer)
    if not theirs:  # There is no wrapper, and the loop reduces by hand.
        ours, theirs = own.progress.backwards, peer.progress.backwards
    is_training = own.wrapper and own.progress.pending in (None, own.progress.training)
    if ours >= theirs or is_training or rank_condition(own.stack, peer.stack):
        return None
    if _has_passed(peer, own):
        return None
    loops = loops_left(own.stack, peer.stack)
    has_just_entered = peer.previous and loops_left(peer.previous.stack, peer.stack) == loops
    if ours and loops and has_just_entered and loops_left(peer.stack, own.stack):
        return None  # The peer has begun a new epoch, and `own` has more to do in another loop.
    if rank_condition(peer.stack, own.stack):  # The peer has an extra batch, or only an extra call.
        if not peer.wrapper:
            return None
    elif not loops and (own.call or not peer.wrapper):
        return None
    remedy = "give every rank the same number of batches"
    if peer.wrapper == "DDP":
        remedy += ", or wrap the loop in `with model.join():`"
    if any(loop.has_exit for loop in loops):
        remedy += ". If a rank decides by itself, agree on when to stop or skip, with an all_reduce"
    text = (
        f"the ranks have different numbers of batches: {_RANKS} ran {ours}, and {peer_name} "
        f"at least {theirs}"
    )
    has_trained = bool(peer.wrapper or ours)
    return Suspect(
        LikelyCause(text, remedy), has_trained and not conditions_met(own.stack, peer.stack)
    )


def _has_passed(peer: Position, own: Position) -> bool:
    """Say whether `peer` made the call that `own` is in, after as many batches, and trains on."""
    batches = own.progress.batches
    is_level = batches and own.stack and peer.batches_at.get(own.stack) == batches
    return bool(is_level and _lead(own, peer) < 0 and loops_left(own.stack, peer.stack))


def _extra_calls(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    if not (peer.wrapper and _has_passed(peer, own)):
        return None
    text = (
        f"after batch {own.progress.batches}, {_RANKS} made more calls than {peer_name}, which is "
        "past this one and trains again"
    )
    apart = (frame for frame in own.stack if frame not in peer.stack)
    if frame := next((frame for frame in apart if _EVALUATES.match(frame.function)), None):
        text += f": {_RANKS} evaluated once more, or on more batches, in {frame.function}()"
    remedy = "let all ranks evaluate, log and save at the same steps; broadcast what one decides"
    return Suspect(LikelyCause(text, remedy))


def _evaluation(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    ours, theirs = own.progress.evaluation, peer.progress.evaluation
    if not (peer.wrapper and theirs and peer.progress.evaluations > own.progress.evaluations):
        return None
    is_evaluating = ours is own.progress.pending or not own.wrapper
    if ours and is_evaluating and ours.place == theirs.place and ours.number < theirs.number:
        return _fewer_evaluations(ours, theirs, peer_name)
    mode = "under no_grad" if theirs.mode == "no_grad" else "in eval mode"
    return _alone(f"{peer_name} evaluated the model alone, {mode} ({theirs.place})", peer)


def _uneven_evaluation(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    """The loop that evaluates makes a call of its own for each batch, as to gather the outputs."""
    ours, theirs = own.progress.any_evaluation, peer.progress.any_evaluation
    if not (ours and theirs and ours.place == theirs.place and ours.number < theirs.number):
        return None
    line = int(theirs.place.rpartition(":")[2] or 0)
    is_in_loop = any(line in loop.lines for loop in loops_left(own.stack, peer.stack))
    if peer.wrapper or not is_in_loop or conditions_met(peer.stack, own.stack):
        return None
    return _fewer_evaluations(ours, theirs, peer_name)


def _fewer_evaluations(
    ours: events.ForwardBegan, theirs: events.ForwardBegan, peer_name: str
) -> Suspect:
    text = (
        f"the ranks evaluate different numbers of batches ({theirs.place}): {_RANKS} ran "
        f"{ours.number}, and {peer_name} at least {theirs.number}"
    )
    remedy = "give every rank the same number, with dummy batches where a rank has too few"
    return Suspect(LikelyCause(text, remedy))


def _alone(text: str, peer: Position) -> Suspect:
    if peer.wrapper == "DDP":
        why = "DDP's forward pass communicates too, as when it broadcasts the buffers"
        remedy = "run it on every rank, or evaluate on one rank through `model.module`"
    else:
        why = "FSDP gathers the parameters in each forward pass"
        remedy = "run each pass on every rank, evaluation too"
    return Suspect(LikelyCause(f"{text}; {why}", remedy))


def _skipped_backward(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    ours, theirs = own.progress, peer.progress
    if not ours.training or _lead(own, peer) < 0:
        return None
    text = f"{_RANKS} ran the forward pass ({ours.training.place}) and skipped the backward pass"
    remedy = "call backward() on every rank, or agree to skip it, with an all_reduce of a flag"
    cause = LikelyCause(text, remedy)
    # A rank in a loop of forward passes that its peer has left has only run more of those.
    has_gone_on = ours.unfollowed_forwards > theirs.unfollowed_forwards
    if has_gone_on and (peer.wrapper or theirs.pending) and not loops_left(peer.stack, own.stack):
        return Suspect(cause)
    if peer.is_in_backward and ours.backwards < theirs.backwards and not own.wrapper:
        return _if_past(own, peer, cause)
    return None


def _scaler_skipped(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    ours, theirs = own.progress, peer.progress
    if ours.scaler_skips <= theirs.scaler_skips or theirs.backwards > ours.backwards:
        return None
    text = f"the GradScaler of {_RANKS} found an inf or a NaN and skipped the step"
    if peer.is_in_step:
        text += f", while {peer_name} communicates inside optimizer.step()"
    remedy = "use ShardedGradScaler, in which the ranks agree on an overflow before any skips"
    return Suspect(LikelyCause(text, remedy), peer.is_in_step)


def _skipped_step(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    ours, theirs = own.progress, peer.progress
    if not peer.is_in_step or own.is_in_step or ours.backwards < theirs.backwards:
        return None
    inside = tuple(takewhile(lambda frame: not _calls_step(frame), reversed(peer.stack)))
    if rank_condition(inside, ()):
        return None  # The optimizer itself makes the call on some ranks only.
    cause = LikelyCause(
        f"{_RANKS} skipped an optimizer step, while {peer_name} communicates inside it",
        "call step() on every rank, or agree to skip it, with an all_reduce of a flag",
    )
    if _lead(own, peer) > 0 or ours.backwards > theirs.backwards:
        return Suspect(cause)
    return None if own.wrapper else _if_past(own, peer, cause)


def _detached_loss(own: Position, peer: Position, peer_name: str) -> Suspect | None:
    """With all counts alike, DDP stays silent only in a backward pass that never reaches it."""
    ours, theirs = own.progress, peer.progress
    is_level = theirs.batches and _lead(own, peer) >= 0 and ours.backwards >= theirs.backwards
    if not (is_level and peer.wrapper == "DDP" and peer.is_in_backward) or own.is_in_backward:
        return None
    cause = LikelyCause(
        f"a backward pass of {_RANKS} reached no parameter of the DDP model, as when the loss is "
        "replaced by a constant",
        "let the loss depend on the model's output on every rank, if only as `output.sum() * 0`",
    )
    return Suspect(cause) if _lead(own, peer) > 0 else _if_past(own, peer, cause)


#: A later rule may take for granted that the earlier ones have found nothing.
_RULES: tuple[Callable[[Position, Position, str], Suspect | None], ...] = (
    _unused_parameters,
    _no_sync,
    _inner_module,
    _runs_alone,
    _uneven_batches,
    _evaluation,
    _uneven_evaluation,
    _extra_calls,
    _skipped_backward,
    _scaler_skipped,
    _skipped_step,
    _detached_loss,
)


def _if_past(own: Position, peer: Position, cause: LikelyCause) -> Suspect | None:
    """Suspect `cause` if `own` seems to have passed the line that `peer` is at."""
    if own.call is None:
        return Suspect(cause)
    pairs = zip(own.stack, peer.stack, strict=False)
    is_later = next((ours.line > theirs.line for ours, theirs in pairs if ours != theirs), False)
    if rank_condition(own.stack, peer.stack) or not (is_later or loops_left(own.stack, peer.stack)):
        return None
    return Suspect(cause, not conditions_met(own.stack, peer.stack))
