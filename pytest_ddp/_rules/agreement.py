"""Whether the calls that ranks pair with each other agree.

An `Entry` is one call by one rank. `compare` takes the entries that a backend would treat as one
collective, or as a send and its recv, and returns a `CallMismatch` if their arguments, their models
or the strides of their tensors do not fit together.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter, mul
from typing import NamedTuple

from pytest_ddp._rules.skipped_work import PassCounts
from pytest_ddp.trace import codes
from pytest_ddp.trace.calls import OWN_PART, Call, GroupId, Model, Payload, TensorSpec, TensorView

CONTIGUITY, MEMORY_FORMAT = "contiguity", "memory format"


@dataclass(eq=False, slots=True)
class Entry:
    """One call by one rank. The first fields are those of its `CallBegan`."""

    time: int
    thread: int
    serial: int
    call: Call
    tag: int
    model: Model | None
    rank: int
    request: int
    #: How far its rank had come with its training.
    progress: PassCounts = PassCounts()  # noqa: RUF009
    #: The call that its rank had begun before it.
    previous: Call | None = None
    #: Every rank that it needs has made the matching call.
    paired: bool = False
    #: It has raised, or its timeout has passed. It may still be paired, but it need not be.
    closed: bool = False
    #: The first line of what it raised.
    error: str = ""
    #: The time from which it could no longer complete.
    failed_at: int | None = None
    #: When a send or a recv was seen to have completed.
    completed_at: int | None = None
    #: For a recv, the rank whose message it takes; None while that may be any.
    source: int | None = None
    #: On a backend that queues, the earlier calls that must complete before this one starts.
    after: tuple["Entry", ...] = ()
    #: On a backend that queues, a stream of its rank can go on only once it has completed.
    holds_stream: bool = False
    #: It is a recv whose send is queued, and `after` also holds what that send stands behind.
    has_send: bool = False
    #: On NCCL, it is the first send to its peer or the first recv from it, and so connects the two.
    connects: bool = False
    #: For a send that has its match, the recv. What stands behind the send waits for that.
    taken_by: "Entry | None" = None
    #: The sends of its rank, too large for NCCL's buffers, that it was queued behind.
    sends_ahead: tuple["Entry", ...] = ()

    @property
    def is_done(self) -> bool:
        """Whether what is queued behind it can start."""
        return (self.taken_by or self).paired

    def obstacles(self) -> tuple["Entry", ...]:
        """Return the earlier calls that still keep this one from completing."""
        return tuple(earlier.taken_by or earlier for earlier in self.after if not earlier.is_done)


class OpenCall(NamedTuple):
    """A call that has no match yet."""

    entry: Entry
    #: The ranks that have yet to make a call before this one can complete.
    missing: frozenset[int]
    #: Its number among the test's collectives on its group; 0 for send and recv.
    position: int = 0

    @property
    def needs_all(self) -> bool:
        """False for a recv from any source, where one of the missing ranks would do."""
        call = self.entry.call
        return not (call.kind == "recv" and call.peer is None)


class CallMismatch(NamedTuple):
    """Paired calls that differ, or that have tensors which the backend misreads."""

    #: In the order of their ranks.
    entries: dict[int, Entry]
    #: What they differ in: "collective", "model", "gradients", "reduce op", "root", "dtype",
    #: "shape", `CONTIGUITY` or `MEMORY_FORMAT`.
    aspect: str
    code: str
    #: As in `OpenCall`.
    position: int = 0

    @property
    def calls(self) -> dict[int, Call]:
        return {rank: entry.call for rank, entry in self.entries.items()}

    @property
    def group(self) -> GroupId:
        return next(iter(self.entries.values())).call.group


class Transfer(NamedTuple):
    """What one rank gives to another, and what that one expects."""

    giver: int
    given: Payload
    taker: int
    taken: Payload


def compare(entries: Sequence[Entry], position: int = 0) -> CallMismatch | None:
    """Return the first aspect in which calls that are paired with each other differ, if any."""
    aspect = _disagreement(tuple([(entry.rank, entry.call) for entry in entries]))
    code = codes.NOT_CONTIGUOUS if aspect in (CONTIGUITY, MEMORY_FORMAT) else codes.CALLS_DIFFER
    # FSDP's units follow each other within one pass, so there the collectives tell more.
    is_models = (model := entries[0].model) and (aspect != "collective" or model.kind == "DDP")
    if is_models and (difference := _difference_of_models(entries)):
        # The backend notices nothing if the two models' tensors fit each other.
        code, aspect = codes.CALLS_DIFFER if aspect else codes.MODELS_DIFFER, difference
    if aspect is None:
        return None
    return CallMismatch(
        {entry.rank: entry for entry in sorted(entries, key=attrgetter("rank"))},
        aspect,
        code,
        position,
    )


@lru_cache(maxsize=1024)
def _disagreement(ranked: tuple[tuple[int, Call], ...]) -> str | None:
    calls = [call for _, call in ranked]
    if not calls[0].is_point_to_point:
        for aspect, name in (("collective", "kind"), ("reduce op", "reduce_op"), ("root", "peer")):
            if len({getattr(call, name) for call in calls}) > 1:
                return aspect
    misfit = first_misfit(dict(ranked))
    if misfit is None:
        return stride_fault(dict(ranked))
    return "shape" if _dtypes(misfit.given) == _dtypes(misfit.taken) else "dtype"


def _difference_of_models(entries: Sequence[Entry]) -> str | None:
    first, *rest = [entry.model for entry in entries if entry.model is not None]
    if any(_is_other_model(first, model) for model in rest):
        return "model"
    return "gradients" if any(model.gradients != first.gradients for model in rest) else None


def _is_other_model(model: Model, other: Model) -> bool:
    """Say whether two ranks are known to mean different models."""
    if (model.kind, model.path) != (other.kind, other.path):
        return True
    if model.order is None or other.order is None:
        return False
    if model.order.request != other.order.request:
        return True
    # A rank that has wrapped a model more than the others numbers its models differently.
    return model.order.total == other.order.total and model.order.number != other.order.number


def first_misfit(calls: Mapping[int, Call]) -> Transfer | None:
    """Return the first transfer in which one rank gives what another does not expect."""
    fitting = set()
    for transfer in _transfers(sorted(calls.items())):
        pair = transfer.given, transfer.taken
        if pair not in fitting and not _fits(*pair):
            return transfer
        fitting.add(pair)
    return None


def _dtypes(payload: Payload) -> set[str]:
    return {shape.dtype for shape in payload}


def _transfers(ranked: list[tuple[int, Call]]) -> Iterator[Transfer]:
    members = ranked[0][1].group.members
    for giver, giving in ranked:
        for taker, taking in ranked:
            given = _payload_for(giving.gives, members, taker)
            taken = _payload_for(taking.takes, members, giver)
            if giver != taker and given is not None and taken is not None:
                yield Transfer(giver, given, taker, taken)


def _payload_for(
    payloads: tuple[Payload, ...], members: tuple[int, ...], rank: int
) -> Payload | None:
    """Pick the payload that concerns `rank`, if the call has one."""
    if len(payloads) == 1:
        return payloads[0]
    return payloads[members.index(rank)] if len(payloads) == len(members) else None


def _fits(given: Payload, taken: Payload) -> bool:
    return len(given) == len(taken) and all(map(_same_layout, given, taken))


def _same_layout(spec: TensorSpec, other: TensorSpec) -> bool:
    """Shapes fit if one only merges neighbouring dimensions of the other, as flattening does."""
    size = math.prod(spec.dims)
    if spec.dtype != other.dtype or size != math.prod(other.dims):
        return False
    first, second = ({1, *accumulate(shape.dims, mul)} for shape in (spec, other))
    return size == 0 or first <= second or second <= first


def stride_fault(calls: Mapping[int, Call]) -> str | None:
    """Return the aspect in which the tensors of these paired calls are at fault, if any."""
    if flawed_views(calls):
        return CONTIGUITY
    return MEMORY_FORMAT if views_in_other_orders(calls) else None


def flawed_views(calls: Mapping[int, Call]) -> dict[int, TensorView]:
    """Return the first tensor of each rank that is at fault by itself."""
    found = {rank: [view for view in call.views if view.flaw] for rank, call in calls.items()}
    return {rank: views[0] for rank, views in found.items() if views}


def views_in_other_orders(calls: Mapping[int, Call]) -> list[tuple[int, TensorView]]:
    """Return two tensors, with their ranks, that meet in memory and differ in order; or none."""
    first: dict[int, tuple[int, TensorView]] = {}
    for rank, call in calls.items():
        for view in call.views:
            part = call.group.members.index(rank) if view.part == OWN_PART else view.part
            if first.setdefault(part, (rank, view))[1].order != view.order:
                return [first[part], (rank, view)]
    return []
