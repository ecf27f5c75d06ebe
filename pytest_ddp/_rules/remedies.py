"""Choosing what to advise for a fault.

A cause is stated only where the records single it out. Otherwise the report lists the causes that
fit them, each with its remedy.
"""

from collections.abc import Collection
from typing import NamedTuple

from pytest_ddp._rules import agreement
from pytest_ddp._rules.agreement import Entry, Mismatch
from pytest_ddp._rules.deadlocks import Abandoned, Cycle, Fault, MisusedWork
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace.calls import DDP_BACKWARD, DDP_CONSTRUCTOR, DDP_FORWARD

_JOIN = "distributed/algorithms/join.py"


class Advice(NamedTuple):
    """A cause, and what to do about it."""

    cause: str
    remedy: str
    #: The cause says more than a headline does, and so is shown even where it is the only one.
    shows_cause: bool = False


ESCAPING_ERROR = Advice(
    "a rank raised", "fix the error in the first line; it made that rank skip other calls"
)
_OTHER_CALLS = Advice(
    "the ranks took different paths, so these are not meant to be the same call",
    "make every rank call the same collectives in the same order; look for a branch or a loop "
    "that depends on the rank or on its data",
)
_SKIPPED_CALL = Advice(
    "some ranks skip the call",
    "call it on every rank of the group; look for an early return, or a branch that depends on "
    "the rank",
)
_LEFT_OPEN = Advice(
    "a call is left open",
    "make the matching call on the other ranks, and wait() for it before the test ends",
)
_SHARED_GROUP = Advice(
    "two threads of one rank use the same group, so their calls come in no fixed order",
    "give each thread a group of its own, made with new_group; async_save takes it as "
    "process_group",
    shows_cause=True,
)
_NEW_GROUP = Advice(
    "the ranks make different groups",
    "call new_group on every rank, member or not, with the same ranks in one order",
)
_GROUP_ORDER = Advice(
    "the ranks use their groups in different orders",
    "make every rank enter its groups and calls in one order",
)
_OTHER_GROUP = Advice(
    "a rank skipped a call, or made it on another group",
    "check the group argument of these calls, and the branches before them",
)
_ARGUMENTS = {
    "reduce op": Advice("the ranks pass different ops", "pass the same op on every rank"),
    "root": Advice(
        "the ranks name different roots",
        "pass the same src or dst on every rank; it is a global rank, also in a subgroup",
    ),
    "dtype": Advice("the tensors have different dtypes", "cast the tensors to one dtype first"),
    "shape": Advice(
        "the tensors have different shapes",
        "pad the tensors to one shape, or exchange their sizes first",
    ),
}
_OTHER_TENSOR = Advice(
    "a loop reaches this line with different tensors, as over a dict or over gradients that exist",
    "loop over the same items in the same order on every rank",
)
_SPLITS = Advice(
    "the ranks disagree on the size of a part",
    "give each output the size of the part that the other rank sends; exchange the sizes first",
)
_LIBRARY_INPUT = Advice(
    "the library that made the call was given different inputs or settings",
    "compare what each rank passes to it, at the line in the table",
    shows_cause=True,
)

_UNMATCHED_MESSAGE = Advice(
    "a send or a recv is missing or extra", "give each send one recv with the same group and tag"
)
_OTHER_ADDRESS = Advice(
    "the send and the recv differ in their tag or their group",
    _UNMATCHED_MESSAGE.remedy,
    shows_cause=True,
)
_EXCHANGE = Advice(
    "every rank waits in its half of an exchange before it starts the other half",
    "post isend and irecv together, with batch_isend_irecv, or let one side begin with the other",
)
_MESSAGE_ORDER = Advice(
    "the ranks reach their calls in different orders",
    "make the matching calls in one order on all ranks, or use isend and irecv and wait later",
)
_BUFFER = Advice(
    "the recv's buffer is not like the message",
    "give it the dtype and the shape of the tensor that is sent; send the shape first if it varies",
)
_OTHER_MESSAGE = Advice(
    "the recv took another message than was meant",
    "receive in the order of sending, or give each kind of message a tag of its own",
)
_DROPPED_WORK = Advice(
    "Gloo cancels a send or a recv when its Work is freed",
    "keep what isend or irecv returns, and call wait() on it",
    shows_cause=True,
)
_SECOND_WAIT = Advice(
    "on Gloo, only the first wait() for a send or a recv returns",
    "wait for each once",
    shows_cause=True,
)

_UNEVEN_BATCHES = Advice(
    "the ranks have different numbers of batches",
    "give every rank the same number of backward passes, or wrap the loop in `with model.join():`",
)
_EARLY_STOP = Advice(
    "a rank decides by itself to stop or to skip a step, as on its own loss or clock",
    "agree on when to stop, with an all_reduce of a flag; join() would only hide that",
)
_INSIDE_JOIN = Advice(
    "a rank that has run out of batches in join() answers only DDP's own collectives",
    "move your collectives out of the join() block, or give every rank the same number of batches",
)
_NO_SYNC = Advice(
    "only some ranks are inside no_sync(), or call the inner module",
    "synchronize at the same steps on every rank",
)
_SKIPPED_BACKWARD = Advice(
    "a rank ran the forward pass and skipped the backward pass, as for a loss that is NaN",
    "call backward() on every rank, or agree to skip it with an all_reduce of a flag",
)
_UNUSED_PARAMETER = Advice(
    "on some rank a parameter got no gradient, so DDP never reduced its bucket",
    "pass find_unused_parameters=True to DDP, or use every parameter on every rank",
)
_EVALUATION = Advice(
    "only some ranks run the model, and DDP's forward pass communicates too",
    "run it on every rank, or evaluate on one rank through `model.module`",
)
_NOT_WRAPPED = Advice(
    "only some ranks wrap the model here", "wrap it on every rank, at the same point"
)
_OTHER_MODEL = Advice(
    "the ranks built different models",
    "build the same model on every rank, with the same dtypes, frozen parameters and settings",
)
_OTHER_DDP_MODEL = Advice(
    "DDP pairs its calls by their order alone, so it mixes up the two models",
    "run the models in one order on every rank, or give each a process group of its own",
    shows_cause=True,
)
_OTHER_UNIT = Advice(
    "FSDP pairs its calls by their order alone, so it mixes up the shards of the two units",
    "run the same units in the same order on every rank, with a dummy input where a rank has none",
    shows_cause=True,
)
_OTHER_GRADIENTS = Advice(
    "FSDP reduces the gradients that a rank has, so it adds up those of different parameters",
    "use the same parameters on every rank, with a dummy input where a rank has none",
    shows_cause=True,
)
_FSDP_PASSES = Advice(
    "the ranks run different numbers of forward or backward passes",
    "run each pass on every rank, evaluation too, and agree on when to stop",
)
_FSDP_BRANCH = Advice(
    "a branch in the model leaves a unit or its gradients out on some ranks",
    "run every unit on every rank, with a dummy input where a rank has none",
)


def advise(fault: Fault, ledger: Ledger) -> list[Advice]:
    """Return the one cause that the records support, or else those that fit them."""
    if isinstance(fault, MisusedWork):
        return [_SECOND_WAIT if fault.misuse.how == "waited twice" else _DROPPED_WORK]
    if isinstance(fault, Mismatch):
        return _for_mismatch(fault, ledger)
    if isinstance(fault, Abandoned):
        return _for_abandoned(fault, ledger)
    return _for_cycle(fault, ledger)


def _for_mismatch(fault: Mismatch, ledger: Ledger) -> list[Advice]:
    if fault.aspect in agreement.ASPECTS:
        calls = {rank: entry.call for rank, entry in sorted(fault.entries.items())}
        return [Advice(*agreement.cause_and_remedy(calls), shows_cause=True)]
    entries = list(fault.entries.values())
    if entries[0].call.is_point_to_point:
        return [_BUFFER, _OTHER_MESSAGE]
    shared = [_SHARED_GROUP] if _is_shared_by_threads(entries[0], ledger) else []
    in_other_threads = len({bool(entry.call.thread_name) for entry in entries}) > 1
    if shared and in_other_threads and len({entry.call.site for entry in entries}) > 1:
        return shared
    models = {entry.model.kind for entry in entries if entry.model}
    if fault.aspect == "gradients":
        return [_OTHER_GRADIENTS]
    if fault.aspect == "model" and "FSDP" in models:
        return [_OTHER_UNIT, *([] if _have_one_stack(entries) else [_FSDP_PASSES]), *shared]
    if fault.aspect == "model":
        return [_OTHER_DDP_MODEL, *shared]
    if any(frame.path.endswith(_JOIN) for entry in entries for frame in entry.call.stack):
        return [_INSIDE_JOIN, _OTHER_CALLS, *shared]
    if len({(entry.call.kind, entry.call.via, bool(entry.model)) for entry in entries}) > 1:
        return [*_for_wrappers(entries, ledger), _OTHER_CALLS, *shared]
    if models or entries[0].call.via.startswith("DDP"):
        return [_OTHER_MODEL, *(_for_wrappers(entries, ledger, same_call=True)), *shared]
    return [*_for_arguments(entries, fault.aspect), *shared]


def _for_arguments(entries: list[Entry], aspect: str) -> list[Advice]:
    """Calls of one kind that come from different lines may not belong together at all."""
    call = entries[0].call
    advice = _ARGUMENTS[aspect]
    if aspect == "shape" and call.kind.startswith("all_to_all"):
        advice = _SPLITS
    if not all(entry.call.direct for entry in entries):
        advice = _LIBRARY_INPUT
    if not _have_one_stack(entries):
        return [advice, _OTHER_CALLS]
    # Equal stacks do not show that the ranks are in the same turn of a loop.
    return (
        [advice, _OTHER_TENSOR]
        if advice in (_ARGUMENTS["dtype"], _ARGUMENTS["shape"])
        else [advice]
    )


def _have_one_stack(entries: list[Entry]) -> bool:
    return len({tuple((f.line, f.function) for f in entry.call.stack) for entry in entries}) == 1


def _for_abandoned(fault: Abandoned, ledger: Ledger) -> list[Advice]:
    entry = fault.call.entry
    if entry.call.is_point_to_point:
        if not entry.call.direct:
            return [_LIBRARY_INPUT, _UNMATCHED_MESSAGE]
        return [_OTHER_ADDRESS if _has_near_miss(entry, ledger) else _UNMATCHED_MESSAGE]
    if entry.call.kind == "new_group":
        return [_NEW_GROUP]
    if found := _for_wrappers([entry], ledger, absent=fault.absent):
        return found
    return [_SKIPPED_CALL if fault.awaited else _LEFT_OPEN]


def _for_cycle(fault: Cycle, ledger: Ledger) -> list[Advice]:
    entries = [call.entry for call in fault.waits.values()]
    kinds = {entry.call.kind for entry in entries}
    if "new_group" in kinds:
        return [_NEW_GROUP] if len(kinds) == 1 else [_NEW_GROUP, _OTHER_CALLS]
    if kinds <= {"send", "recv"} and not any(entry.call.direct for entry in entries):
        return [_LIBRARY_INPUT, _UNMATCHED_MESSAGE, _MESSAGE_ORDER]
    if any(_has_near_miss(entry, ledger) for entry in entries):
        return [_OTHER_ADDRESS, _MESSAGE_ORDER]
    if kinds in ({"send"}, {"recv"}):
        return [_EXCHANGE, _UNMATCHED_MESSAGE]
    if kinds & {"send", "recv"}:
        return [_UNMATCHED_MESSAGE, _MESSAGE_ORDER]
    if ledger.stream_cycle():
        return [_GROUP_ORDER]
    return [*_for_wrappers(entries, ledger), _GROUP_ORDER, _OTHER_GROUP]


def _for_wrappers(
    entries: list[Entry], ledger: Ledger, absent: Collection[int] = (), *, same_call: bool = False
) -> list[Advice]:
    """Return what can put some ranks into a call of DDP's or FSDP's while others are elsewhere."""
    vias = {entry.call.via for entry in entries}
    if any(entry.model and entry.model.kind == "FSDP" for entry in entries):
        return [_FSDP_BRANCH] if same_call else [_FSDP_PASSES, _FSDP_BRANCH]
    if same_call:
        return [_UNUSED_PARAMETER] if DDP_BACKWARD in vias else []
    if DDP_CONSTRUCTOR in vias:
        return [_NOT_WRAPPED, _OTHER_MODEL] if len(entries) > 1 else [_NOT_WRAPPED]
    if DDP_BACKWARD in vias:
        return _for_ddp_backward(entries, ledger, absent)
    return [_EVALUATION, _UNEVEN_BATCHES, _EARLY_STOP] if DDP_FORWARD in vias else []


def _for_ddp_backward(
    entries: list[Entry], ledger: Ledger, absent: Collection[int]
) -> list[Advice]:
    """A rank that does not reduce has either not run the forward pass, or not followed it up."""
    reducing = [entry.rank for entry in entries if entry.call.via == DDP_BACKWARD]
    others = [*absent, *(entry.rank for entry in entries if entry.rank not in reducing)]
    passes = min(ledger.ranks[rank].reductions_prepared for rank in reducing)
    if others and all(ledger.ranks[rank].reductions_prepared >= passes for rank in others):
        return [_SKIPPED_BACKWARD, _UNUSED_PARAMETER]
    return [_UNEVEN_BATCHES, _EARLY_STOP, _NO_SYNC]


def _is_shared_by_threads(entry: Entry, ledger: Ledger) -> bool:
    """Say whether, on some rank, threads of two names have used the group of this call."""
    users = (record.users.get(entry.call.group, {}) for record in ledger.ranks)
    return any(len(set(threads.values())) > 1 for threads in users)


def _has_near_miss(entry: Entry, ledger: Ledger) -> bool:
    """Say whether the partner of a send or recv has the opposite call open, at another address."""
    if not entry.call.is_point_to_point:
        return False
    return any(
        other.entry.call.is_point_to_point
        and other.entry.call.kind != entry.call.kind
        and entry.call.peer in (other.entry.rank, None)
        and other.entry.call.peer in (entry.rank, None)
        and other.entry.rank != entry.rank
        for other in ledger.open_calls()
    )
