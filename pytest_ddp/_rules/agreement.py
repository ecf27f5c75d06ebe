"""Whether the calls that ranks pair with each other agree.

An `Entry` is one call by one rank. `compare` takes the entries that a backend would treat as one
collective, or as a send and its recv, and returns a `Mismatch` if their arguments, their models or
the strides of their tensors do not fit together.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from pytest_ddp._common.text import group_ranks, name_ranks
from pytest_ddp.trace.calls import OWN_PART, Call, GroupId, Model, Payload, TensorSpec, View
from pytest_ddp.trace.events import ThreadsSampled, WaitBegan, WorkMisused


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
    step: int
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

    def obstacles(self) -> tuple["Entry", ...]:
        """Return the earlier calls that still keep this one from completing."""
        return tuple(earlier for earlier in self.after if not earlier.paired)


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


class Mismatch(NamedTuple):
    """Paired calls that differ, or that have tensors which the backend misreads."""

    entries: dict[int, Entry]
    #: What they differ in: "collective", "model", "gradients", "reduce op", "root", "dtype",
    #: "shape", or one of those in `strides`.
    aspect: str
    position: int = 0


@dataclass
class RankRecord:
    """What one rank's journal has told so far."""

    step: int = 0
    #: When it last ended a step.
    ended_at: int = 0
    #: By serial, the calls whose operator has not returned, which may yet be refused.
    begun: dict[int, Entry] = field(default_factory=dict)
    #: By serial, the calls that were made and have no match.
    unpaired: dict[int, Entry] = field(default_factory=dict)
    #: By thread, the waits that it is in, innermost last.
    waits: dict[int, list[WaitBegan]] = field(default_factory=dict)
    sample: ThreadsSampled | None = None
    #: How many samples it has written.
    sample_count: int = 0
    #: By stream, the calls that whatever is queued next has to wait for.
    streams: dict[int, list[Entry]] = field(default_factory=dict)

    #: The first misuse of each kind, for each line.
    misuses: dict[tuple[str, str], WorkMisused] = field(default_factory=dict)

    # The rest is of the current test alone.
    last: Entry | None = None
    #: The threads that have used each group, with their names.
    users: dict[GroupId, dict[int, str]] = field(default_factory=dict)
    #: The forward passes of DDP models after which gradients were to be reduced.
    reductions_prepared: int = 0


class Transfer(NamedTuple):
    """What one rank gives to another, and what that one expects."""

    giver: int
    given: Payload
    taker: int
    taken: Payload


def compare(entries: Sequence[Entry], position: int = 0) -> Mismatch | None:
    """Return the first aspect in which calls that are paired with each other differ, if any."""
    aspect = _disagreement(tuple([(entry.rank, entry.call) for entry in entries]))
    # FSDP's units follow each other within one pass, so there the collectives tell more.
    if (model := entries[0].model) is not None and (aspect != "collective" or model.kind == "DDP"):
        aspect = _difference_of_models(entries) or aspect
    return None if aspect is None else Mismatch({e.rank: e for e in entries}, aspect, position)


@lru_cache(maxsize=1024)
def _disagreement(ranked: tuple[tuple[int, Call], ...]) -> str | None:
    calls = [call for _, call in ranked]
    if not calls[0].is_point_to_point:
        for aspect, name in (("collective", "kind"), ("reduce op", "reduce_op"), ("root", "peer")):
            if len({getattr(call, name) for call in calls}) > 1:
                return aspect
    misfit = first_misfit(dict(ranked))
    if misfit is None:
        return fault_in(dict(ranked))
    return "shape" if _dtypes(misfit.given) == _dtypes(misfit.taken) else "dtype"


def _difference_of_models(entries: Sequence[Entry]) -> str | None:
    first, *rest = [entry.model for entry in entries if entry.model is not None]
    if any(_is_other_model(first, model) for model in rest):
        return "model"
    return "gradients" if any(model.gradients != first.gradients for model in rest) else None


def _is_other_model(one: Model, other: Model) -> bool:
    """Say whether two ranks are known to mean different models."""
    if (one.kind, one.path) != (other.kind, other.path):
        return True
    if one.order is None or other.order is None:
        return False
    if one.order.step != other.order.step:
        return True
    # A rank that has wrapped a model more than the others numbers its models differently.
    return one.order.total == other.order.total and one.order.number != other.order.number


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


def _same_layout(one: TensorSpec, other: TensorSpec) -> bool:
    """Shapes fit if one only merges neighbouring dimensions of the other, as flattening does."""
    size = math.prod(one.dims)
    if one.dtype != other.dtype or size != math.prod(other.dims):
        return False
    first, second = ({1, *accumulate(shape.dims, mul)} for shape in (one, other))
    return size == 0 or first <= second or second <= first


#: The values of `Mismatch.aspect` that this module finds.
NOT_CONTIGUOUS, MEMORY_FORMAT = "contiguity", "memory format"
ASPECTS = (NOT_CONTIGUOUS, MEMORY_FORMAT)
_FLAWS = {
    "gaps": "is a view whose elements are not side by side in memory",
    "overlap": "is expanded, so its elements share memory",
    "permuted": "is transposed or permuted",
}
_ON_NCCL = {"refused": "NCCL refuses it", "unsupported": "NCCL does not honour its strides"}
_MOST_LISTED = 3


def fault_in(calls: Mapping[int, Call]) -> str | None:
    """Return the aspect in which the tensors of these paired calls are at fault, if any."""
    if _flawed(calls):
        return NOT_CONTIGUOUS
    return MEMORY_FORMAT if _in_other_orders(calls) else None


def ranks_at_fault(calls: Mapping[int, Call]) -> list[int]:
    """Of two ranks whose memory formats differ, the one that is not contiguous comes first."""
    pair = sorted(_in_other_orders(calls), key=lambda found: not found[1].order)
    return list(_flawed(calls)) or [rank for rank, _ in pair]


def describe(calls: Mapping[int, Call], name: str) -> str:
    """Return the headline for calls that have a fault. `name` is what to call them."""
    if flawed := _flawed(calls):
        sides = group_ranks({rank: _shown(view) for rank, view in flawed.items()})
        listed = [f"{view} on {name_ranks(ranks)}" for view, ranks in sides.items()]
        return f"{name} got a tensor that is not contiguous: {', '.join(listed[:_MOST_LISTED])}"
    listed = [f"{_shown(view)} on rank {rank}" for rank, view in _in_other_orders(calls)]
    return f"the tensors of {name} differ in their memory format: {', '.join(listed)}"


def cause_and_remedy(calls: Mapping[int, Call]) -> tuple[str, str]:
    view = next(iter(_flawed(calls).values()), None)
    if view is None:
        return (
            "the backend pairs elements by their place in memory, so it mixes them up",
            "make these tensors contiguous on every rank, or channels_last on every rank",
        )
    on_gloo = "Gloo silently uses the wrong elements, and " if view.wrong_on_gloo else "on GPUs, "
    return (
        f"the {view.role} {_FLAWS[view.flaw]}; {on_gloo}{_ON_NCCL[view.on_nccl]}",
        "pass `tensor.contiguous()`"
        if view.role == "input"
        else "pass `buffer = tensor.contiguous()`, and read the result from that buffer or copy it "
        "back with `tensor.copy_(buffer)`",
    )


def _flawed(calls: Mapping[int, Call]) -> dict[int, View]:
    """Return the first tensor of each rank that is at fault by itself."""
    found = {rank: [view for view in call.views if view.flaw] for rank, call in calls.items()}
    return {rank: views[0] for rank, views in found.items() if views}


def _in_other_orders(calls: Mapping[int, Call]) -> list[tuple[int, View]]:
    """Return two tensors, with their ranks, that meet in memory and differ in order; or none."""
    first: dict[int, tuple[int, View]] = {}
    for rank, call in calls.items():
        for view in call.views:
            part = call.group.members.index(rank) if view.part == OWN_PART else view.part
            if first.setdefault(part, (rank, view))[1].order != view.order:
                return [first[part], (rank, view)]
    return []


def _shown(view: View) -> str:
    role = "" if view.role == "tensor" else f"{view.role} "
    return f"{role}{view.dtype}{list(view.dims)} with strides {view.strides}"
