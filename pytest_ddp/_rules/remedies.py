"""Choosing the cause and the remedy for a fault of the collectives.

A cause is stated only where the records single it out. Otherwise the report lists the causes that
fit them, each with its remedy.
"""

from pytest_ddp._common.text import group_ranks, name_ranks
from pytest_ddp._rules import skipped_work
from pytest_ddp._rules.agreement import CONTIGUITY, MEMORY_FORMAT, CallMismatch, Entry, flawed_views
from pytest_ddp._rules.deadlocks import Abandoned, Fault, MisusedWork, entries_of
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp._rules.skipped_work import Position
from pytest_ddp.trace.calls import DDP_CONSTRUCTOR, TensorView
from pytest_ddp.trace.finding import LikelyCause

_JOIN = "distributed/algorithms/join.py"

_OTHER_CALLS = LikelyCause(
    "the ranks took different paths, so these are not meant to be the same call",
    "make every rank call the same collectives in the same order; look for a branch or a loop "
    "that depends on the rank or on its data",
)
_SKIPPED_CALL = LikelyCause(
    "some ranks skip the call",
    "call it on every rank of the group; look for an early return, or a branch that depends on "
    "the rank",
)
_LEFT_OPEN = LikelyCause(
    "a call is left open",
    "make the matching call on the other ranks, and wait() for it before the test ends",
)
_SHARED_GROUP = LikelyCause(
    "two threads of one rank use the same group, so their calls come in no fixed order",
    "give each thread a group of its own, made with new_group; async_save takes it as "
    "process_group",
)
_NEW_GROUP = LikelyCause(
    "the ranks make different groups",
    "call new_group on every rank, member or not, with the same ranks in one order",
)
_GROUP_ORDER = LikelyCause(
    "the ranks use their groups in different orders",
    "make every rank enter its groups and calls in one order",
)
_OTHER_GROUP = LikelyCause(
    "a rank skipped a call, or made it on another group",
    "check the group argument of these calls, and the branches before them",
)
_ARGUMENTS = {
    "reduce op": LikelyCause("the ranks pass different ops", "pass the same op on every rank"),
    "root": LikelyCause(
        "the ranks name different roots",
        "pass the same src or dst on every rank; it is a global rank, also in a subgroup",
    ),
    "dtype": LikelyCause(
        "the tensors have different dtypes", "cast the tensors to one dtype first"
    ),
    "shape": LikelyCause(
        "the tensors have different shapes",
        "pad the tensors to one shape, or exchange their sizes first",
    ),
}
_OTHER_TENSOR = LikelyCause(
    "a loop reaches this line with different tensors, as over a dict or over gradients that exist",
    "loop over the same items in the same order on every rank",
)
_SPLITS = LikelyCause(
    "the ranks disagree on the size of a part",
    "give each output the size of the part that the other rank sends; exchange the sizes first",
)
_LIBRARY_INPUT = LikelyCause(
    "the library that made the call was given different inputs or settings",
    "compare what each rank passes to it, at the line in the table",
)

_UNMATCHED_MESSAGE = LikelyCause(
    "a send or a recv is missing or extra", "give each send one recv with the same group and tag"
)
_OTHER_ADDRESS = LikelyCause(
    "the send and the recv differ in their tag or their group",
    _UNMATCHED_MESSAGE.remedy,
)
_BATCH_AND_SINGLE = LikelyCause(
    "one rank posts the message in a batch and the other by itself, and NCCL keeps those apart",
    "use batch_isend_irecv on both ranks, or on neither",
)
_EXCHANGE = LikelyCause(
    "every rank waits in its half of an exchange before it starts the other half",
    "post isend and irecv together, with batch_isend_irecv, or let one side begin with the other",
)
_UNBATCHED = LikelyCause(
    "NCCL runs the messages between two ranks in turn, so each rank's send stands behind its irecv",
    "post isend and irecv together, with batch_isend_irecv, or let one side begin with its send",
)
_FIRST_MESSAGE = LikelyCause(
    "NCCL connects two ranks in the first message each way, so that call blocks until the peer "
    "makes its own, even if it is an isend or an irecv",
    "let the two ranks come to that message together; post an exchange with batch_isend_irecv",
)
_SEPARATE_BATCHES = LikelyCause(
    "NCCL runs a group's batches in turn, so each rank's send stands behind its earlier recv",
    "put the isend and the irecv into one call of batch_isend_irecv",
)
_LARGE_SEND = LikelyCause(
    "each rank's irecv stands behind its isend, which is too large for NCCL's buffers",
    "put the isend and the irecv into one call of batch_isend_irecv",
)
_MESSAGE_ORDER = LikelyCause(
    "the ranks reach their calls in different orders",
    "make the matching calls in one order on all ranks, or use isend and irecv and wait later",
)
_BUFFER = LikelyCause(
    "the recv's buffer is not like the message",
    "give it the dtype and the shape of the tensor that is sent; send the shape first if it varies",
)
_OTHER_MESSAGE = LikelyCause(
    "the recv took another message than was meant",
    "receive in the order of sending, or on Gloo give each kind of message a tag of its own",
)
_DROPPED_WORK = LikelyCause(
    "Gloo cancels a send or a recv when its Work is freed",
    "keep what isend or irecv returns, and call wait() on it",
)
_SECOND_WAIT = LikelyCause(
    "on Gloo, only the first wait() for a send or a recv returns",
    "wait for each once",
)

_INSIDE_JOIN = LikelyCause(
    "a rank that has run out of batches in join() answers only DDP's own collectives",
    "move your collectives out of the join() block, or give every rank the same number of batches",
)
_NOT_WRAPPED = LikelyCause(
    "only some ranks wrap the model here", "wrap it on every rank, at the same point"
)
_OTHER_MODEL = LikelyCause(
    "the ranks built different models",
    "build the same model on every rank, with the same dtypes, frozen parameters and settings",
)
_OTHER_DDP_MODEL = LikelyCause(
    "DDP pairs its calls by their order alone, so it mixes up the two models",
    "run the models in one order on every rank, or give each a process group of its own",
)
_OTHER_UNIT = LikelyCause(
    "FSDP pairs its calls by their order alone, so it mixes up the shards of the two units",
    "run the same units in the same order on every rank, with a dummy input where a rank has none",
)
_FSDP_BRANCH = LikelyCause(
    "a branch in the model leaves a unit or its gradients out on some ranks",
    "run every unit on every rank, with a dummy input where a rank has none",
)
_MEMORY_FORMAT = LikelyCause(
    "the backend pairs elements by their place in memory, so it mixes them up",
    "make these tensors contiguous on every rank, or channels_last on every rank",
)
_FLAWS = {
    "gaps": "is a view whose elements are not side by side in memory",
    "overlap": "is expanded, so its elements share memory",
    "permuted": "is transposed or permuted",
}
_ON_NCCL = {"refused": "NCCL refuses it", "unsupported": "NCCL does not honour its strides"}


def causes_of(fault: Fault, ledger: Ledger) -> list[LikelyCause]:
    """Return the one cause that the records support, or else those that fit them."""
    if isinstance(fault, MisusedWork):
        return [_SECOND_WAIT if fault.misuse.how == "waited twice" else _DROPPED_WORK]
    entries = list(entries_of(fault).values())
    if isinstance(fault, CallMismatch) and (certain := _certain_cause(fault, ledger)):
        return [certain]
    if any(frame.path.endswith(_JOIN) for entry in entries for frame in entry.call.stack):
        return [_INSIDE_JOIN, _OTHER_CALLS]
    suspects = list(skipped_work.suspects(_positions(fault, ledger)))
    causes = [suspect.cause for suspect in suspects]
    if suspects and suspects[-1].is_proven:
        return causes
    if isinstance(fault, CallMismatch):
        shared = [_SHARED_GROUP] if _is_shared_by_threads(entries[0], ledger) else []
        return [*causes, *_for_mismatch(fault, entries), *shared]
    if isinstance(fault, Abandoned):
        return [*causes, *_for_abandoned(fault, ledger)]
    return [*causes, *_for_cycle(entries, ledger)]


def _positions(fault: Fault, ledger: Ledger) -> dict[int, Position]:
    """Return where the ranks at fault stand. The stages of a pipeline are not compared."""
    entries = entries_of(fault)
    if all(entry.call.is_point_to_point for entry in entries.values()):
        return {}
    positions = {
        rank: Position(e.progress, e.call, e.model, e.previous, ledger.ranks[rank].batches_at)
        for rank, e in entries.items()
    }
    for rank in fault.absent if isinstance(fault, Abandoned) else ():
        positions[rank] = Position(ledger.ranks[rank].progress)
    return dict(sorted(positions.items()))


def for_view(view: TensorView) -> LikelyCause:
    """Say what is wrong with a tensor that is not contiguous."""
    on_gloo = "Gloo silently uses the wrong elements, and " if view.wrong_on_gloo else "on GPUs, "
    return LikelyCause(
        f"the {view.role} {_FLAWS[view.flaw]}; {on_gloo}{_ON_NCCL[view.on_nccl]}",
        "pass `tensor.contiguous()`"
        if view.role == "input"
        else "pass `buffer = tensor.contiguous()`, and read the result from that buffer or copy it "
        "back with `tensor.copy_(buffer)`",
    )


def _certain_cause(fault: CallMismatch, ledger: Ledger) -> LikelyCause | None:
    """Return a cause that the calls show by themselves, whatever the ranks did before."""
    entries, calls = list(fault.entries.values()), fault.calls.values()
    if fault.aspect == CONTIGUITY:
        return for_view(next(iter(flawed_views(fault.calls).values())))
    if fault.aspect == MEMORY_FORMAT:
        return _MEMORY_FORMAT
    in_other_threads = len({bool(call.thread_name) for call in calls}) > 1
    on_other_lines = (
        len({call.site for call in calls}) > 1 and not entries[0].call.is_point_to_point
    )
    if in_other_threads and on_other_lines and _is_shared_by_threads(entries[0], ledger):
        return _SHARED_GROUP
    unused = {entry.rank: entry.model.unused for entry in entries if entry.model}
    if fault.aspect == "gradients":
        sides = [
            f"{names} on {name_ranks(ranks)}"
            for names, ranks in group_ranks(unused).items()
            if names
        ]
        return LikelyCause(
            f"there was no gradient for {', and for '.join(sides) or 'some parameters'}; FSDP "
            "reduces the gradients that a rank has, so it adds up those of different parameters",
            "use the same parameters on every rank, with a dummy input where a rank has none",
        )
    return None


def _for_mismatch(fault: CallMismatch, entries: list[Entry]) -> list[LikelyCause]:
    if entries[0].call.is_point_to_point:
        return [_BUFFER, _OTHER_MESSAGE]
    if fault.aspect == "model":
        return [_OTHER_UNIT if _has_fsdp(entries) else _OTHER_DDP_MODEL]
    if len({(entry.call.kind, entry.call.via, bool(entry.model)) for entry in entries}) > 1:
        return [*_for_wrappers(entries), _OTHER_CALLS]
    if _has_fsdp(entries):
        return [_OTHER_MODEL, _FSDP_BRANCH]
    if (via := entries[0].call.via).startswith("DDP"):
        return [_OTHER_MODEL] if via == DDP_CONSTRUCTOR else [_OTHER_MODEL, _OTHER_CALLS]
    return _for_arguments(entries, fault.aspect)


def _for_arguments(entries: list[Entry], aspect: str) -> list[LikelyCause]:
    """Calls of one kind that come from different lines may not belong together at all."""
    call = entries[0].call
    cause = _ARGUMENTS[aspect]
    if aspect == "shape" and call.kind.startswith("all_to_all"):
        cause = _SPLITS
    if not all(entry.call.direct for entry in entries):
        cause = _LIBRARY_INPUT
    if not _have_one_stack(entries):
        return [cause, _OTHER_CALLS]
    # Equal stacks do not show that the ranks are in the same turn of a loop.
    is_of_tensors = cause in (_ARGUMENTS["dtype"], _ARGUMENTS["shape"])
    return [cause, _OTHER_TENSOR] if is_of_tensors else [cause]


def _have_one_stack(entries: list[Entry]) -> bool:
    return len({tuple((f.line, f.function) for f in entry.call.stack) for entry in entries}) == 1


def _for_abandoned(fault: Abandoned, ledger: Ledger) -> list[LikelyCause]:
    entry = fault.call.entry
    if entry.call.is_point_to_point:
        if not entry.call.direct:
            return [_LIBRARY_INPUT, _UNMATCHED_MESSAGE]
        return [_near_miss([entry], ledger) or _UNMATCHED_MESSAGE]
    if entry.call.kind == "new_group":
        return [_NEW_GROUP]
    if entry.call.via == DDP_CONSTRUCTOR:
        return [_NOT_WRAPPED]
    return [*_for_wrappers([entry]), _SKIPPED_CALL if fault.awaited else _LEFT_OPEN]


def _for_cycle(entries: list[Entry], ledger: Ledger) -> list[LikelyCause]:
    kinds = {entry.call.kind for entry in entries}
    if "new_group" in kinds:
        return [_NEW_GROUP] if len(kinds) == 1 else [_NEW_GROUP, _OTHER_CALLS]
    if all(entry.has_send and entry.call.posted and entry.call.is_async for entry in entries):
        if any(not send.is_done for entry in entries for send in entry.sends_ahead):
            return [_LARGE_SEND]
        is_unbatched = all(entry.call.posted == "alone" for entry in entries)
        return [_UNBATCHED if is_unbatched else _SEPARATE_BATCHES]
    if kinds <= {"send", "recv"} and not any(entry.call.direct for entry in entries):
        return [_LIBRARY_INPUT, _UNMATCHED_MESSAGE, _MESSAGE_ORDER]
    if cause := _near_miss(entries, ledger):
        return [cause] if cause is _BATCH_AND_SINGLE else [cause, _MESSAGE_ORDER]
    may_connect = any(e.connects and (e.call.is_async or e.call.kind == "send") for e in entries)
    connecting = [_FIRST_MESSAGE] if may_connect else []
    if kinds in ({"send"}, {"recv"}):
        return [*connecting, _EXCHANGE, _UNMATCHED_MESSAGE]
    if kinds & {"send", "recv"}:
        return [*connecting, _UNMATCHED_MESSAGE, _MESSAGE_ORDER]
    if ledger.stream_cycle():
        return [_GROUP_ORDER]
    return [*_for_wrappers(entries), _GROUP_ORDER, _OTHER_GROUP]


def _for_wrappers(entries: list[Entry]) -> list[LikelyCause]:
    """Return what, besides skipped work, can put only some ranks into a call of DDP's or FSDP's."""
    functions = {frame.function for entry in entries for frame in entry.call.stack}
    if _has_fsdp(entries) and functions & {"forward", "backward"}:
        return [_FSDP_BRANCH]
    if any(entry.call.via == DDP_CONSTRUCTOR for entry in entries):
        return [_NOT_WRAPPED, _OTHER_MODEL]
    return []


def _has_fsdp(entries: list[Entry]) -> bool:
    return any(entry.model and entry.model.kind == "FSDP" for entry in entries)


def _is_shared_by_threads(entry: Entry, ledger: Ledger) -> bool:
    """Say whether, on some rank, threads of two names have used the group of this call."""
    users = (record.users.get(entry.call.group, {}) for record in ledger.ranks)
    return any(len(set(threads.values())) > 1 for threads in users)


def _near_miss(entries: list[Entry], ledger: Ledger) -> LikelyCause | None:
    """Say why a send or recv misses the opposite call that its partner has open, if it has one."""
    messages = [call.entry for call in ledger.open_calls() if call.entry.call.is_point_to_point]
    pairs = [
        (entry.call, other.call)
        for entry in entries
        for other in messages
        if entry.call.is_point_to_point
        and other.call.kind != entry.call.kind
        and entry.call.peer in (other.rank, None)
        and other.call.peer in (entry.rank, None)
        and other.rank != entry.rank
    ]
    for one, other in pairs:
        posted = {one.posted, other.posted}
        if one.group == other.group and "alone" in posted and posted - {"alone", None}:
            return _BATCH_AND_SINGLE
    return _OTHER_ADDRESS if pairs else None
