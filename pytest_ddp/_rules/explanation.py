"""Putting a fault of the collectives into words: a `Finding` with a table of the ranks."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import zip_longest
from textwrap import shorten
from typing import NamedTuple

from pytest_ddp._common.stacks import Frame, short_place
from pytest_ddp._common.text import group_ranks, name_ranks, table
from pytest_ddp._rules import remedies
from pytest_ddp._rules.agreement import (
    CallMismatch,
    Entry,
    OpenCall,
    first_misfit,
    flawed_views,
    views_in_other_orders,
)
from pytest_ddp._rules.deadlocks import (
    Abandoned,
    Cycle,
    Doubt,
    Fault,
    MisusedWork,
    awaited_calls,
    entries_of,
)
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace import codes
from pytest_ddp.trace.calls import (
    DEFAULT_GROUP,
    GATHER_GROUP,
    Call,
    GroupId,
    Model,
    Payload,
    TensorView,
)
from pytest_ddp.trace.events import WorkMisused
from pytest_ddp.trace.finding import Finding, LikelyCause

_MOST_LISTED = 3
OPT_OUT = (
    "If the test does this on purpose, mark it with @pytest.mark.ddp(check_collectives=False)."
)
_DOUBTS = {
    "busy": "a native thread of {ranks} was still running",
    "unseen": "{ranks} stood still with calls open, but was not seen to wait for them",
    "running": "the main thread of {ranks} was not waiting for the call",
}
_MISUSES = {
    "dropped": "dropped the Work of its {call} without waiting for it",
    "never kept": "did not keep the Work of its {call}, so the message is lost",
    "waited twice": "waited a second time for its {call}",
}


_HEADER = ("", "state", "call", "group", "tensors", "where")
_MOST_TENSORS_SHOWN = 4
_ESCAPING_ERROR = LikelyCause(
    "", "fix the error in the first line; it made that rank skip other calls"
)

#: A rank's state in words, and the call that it refers to.
Row = tuple[str, Entry | None]


class _Account(NamedTuple):
    """The parts of a report that depend on the kind of fault."""

    code: str
    #: The rank that is most likely to blame.
    rank: int
    headline: str
    rows: dict[int, Row]
    #: A sentence that says where in the test the ranks first disagree.
    point: str


def explain(
    fault: Fault, ledger: Ledger, finished: Collection[int], phase: str, waited: float = 0.0
) -> Finding:
    """Word the finding. Its one rank is the one that is most likely to blame.

    `phase` is what a finished rank has left, such as "the test". A fault with doubts has stood for
    `waited` seconds.
    """
    causes = remedies.causes_of(fault, ledger)
    if isinstance(fault, MisusedWork):
        stalled = (
            fault.stalled
            and f"Rank {fault.stalled[0]} has waited {waited:.0f} s for a call that has its match."
        )
        message = describe_misuse(fault.rank, fault.misuse)
        return causes[0].finding(codes.MISUSED_WORK, message, stalled or "", ranks=[fault.rank])
    if isinstance(fault, CallMismatch):
        account = _bad_strides(fault) if fault.code == codes.NOT_CONTIGUOUS else _mismatch(fault)
    elif isinstance(fault, Abandoned):
        account = _abandoned(fault, ledger, finished, phase)
    else:
        account = _cycle(fault, ledger, finished)
    entries = entries_of(fault)
    escaping = _escaping_errors(entries)
    rank, headline = account.rank, account.headline
    lines = [
        f"\n{format_rows(account.rows)}\n",
        account.point,
        *_differing_frames({rank: entry for rank, (_, entry) in account.rows.items() if entry}),
        *_differing_progress(entries, ledger),
        *_handled_errors(entries, escaping),
        *_doubts(() if isinstance(fault, CallMismatch) else fault.doubts, waited),
    ]
    if escaping:
        error, ranks = next(iter(group_ranks(escaping).items()))
        lines.insert(0, f"While that was on its way out, {headline}")
        causes, rank, headline = [_ESCAPING_ERROR], ranks[0], f"{name_ranks(ranks)}: {error}"
    if len(causes) > 1:
        lines.append("The records do not show why. These causes fit them:")
        lines += (f"  ({number}) {cause.text}" for number, cause in enumerate(causes, 1))
        listed = (f"({number}) {cause.remedy}" for number, cause in enumerate(causes, 1))
        causes = [LikelyCause("", ";\n  ".join(listed))]
    where = next((e.call.place for e in entries.values() if e.call.place in headline), "")
    return causes[0].finding(account.code, headline, *lines, where=where, ranks=[rank])


def _differing_progress(entries: Mapping[int, Entry], ledger: Ledger) -> Iterator[str]:
    """A rank that is at fault may have run on, so its counts are those of its call."""
    counts = {
        rank: (entries.get(rank) or record).progress for rank, record in enumerate(ledger.ranks)
    }
    progress = group_ranks({rank: str(own) for rank, own in counts.items()})
    if len(progress) > 1:
        yield "What each rank has run so far:"
        yield from (f"  {name_ranks(ranks)}: {counts}" for counts, ranks in progress.items())


def describe_misuse(rank: int, misuse: WorkMisused) -> str:
    return f"rank {rank} {_MISUSES[misuse.how].format(call=misuse.label)}"


def _escaping_errors(entries: Mapping[int, Entry]) -> dict[int, str]:
    """Return the errors that took ranks to a `finally` block, and that they never get to report.

    An error that every rank has does not explain why their calls differ.
    """
    if len(entries) > 1 and len({entry.call.handling for entry in entries.values()}) == 1:
        return {}
    return {rank: e.call.handling for rank, e in entries.items() if e.call.exception_escapes}


def _mismatch(fault: CallMismatch) -> _Account:
    entries, calls = fault.entries, fault.calls
    sides = group_ranks({rank: _side(entry, fault) for rank, entry in entries.items()})
    listed = _first_few((f"{side} on {name_ranks(ranks)}" for side, ranks in sides.items()), ", ")
    misfit = first_misfit(calls) if fault.aspect in ("dtype", "shape") else None
    if misfit and any(call.gives != call.takes or len(call.gives) > 1 for call in calls.values()):
        given, taken = describe_payloads((misfit.given,)), describe_payloads((misfit.taken,))
        listed = f"rank {misfit.giver} gives {given} where rank {misfit.taker} expects {taken}"
    first = next(iter(entries.values()))
    return _Account(
        fault.code,
        min(reversed(sides.values()), key=len)[0],  # The odd one out.
        f"{_problem(list(entries.values()), fault.aspect)}: {listed} ({_places(calls.values())})",
        {rank: ("called", entry) for rank, entry in entries.items()},
        _point(first, fault.position),
    )


def _bad_strides(fault: CallMismatch) -> _Account:
    calls = fault.calls
    if flawed := flawed_views(calls):
        culprits = list(flawed)
        sides = group_ranks({rank: _describe_view(view) for rank, view in flawed.items()})
        listed = (f"{view} on {name_ranks(ranks)}" for view, ranks in sides.items())
        problem = "{} got a tensor that is not contiguous"
    else:
        pair = views_in_other_orders(calls)
        # The one that is not contiguous comes first.
        culprits = [rank for rank, _ in sorted(pair, key=lambda found: not found[1].order)]
        listed = (f"{_describe_view(view)} on rank {rank}" for rank, view in pair)
        problem = "the tensors of {} differ in their memory format"
    first, places = fault.entries[culprits[0]], _places(calls[rank] for rank in culprits)
    return _Account(
        fault.code,
        first.rank,
        f"{problem.format(call_name(first))}: {_first_few(listed, ', ')} ({places})",
        {rank: ("called", entry) for rank, entry in fault.entries.items()},
        _point(first, fault.position, "The call"),
    )


def _describe_view(view: TensorView) -> str:
    role = "" if view.role == "tensor" else f"{view.role} "
    return f"{role}{view.dtype}{list(view.dims)} with strides {view.strides}"


def _places(calls: Iterable[Call]) -> str:
    return _first_few(dict.fromkeys(call.place for call in calls if call.place), ", ")


def _problem(entries: list[Entry], aspect: str) -> str:
    entry = entries[0]
    if aspect == "collective":
        return "ranks call different collectives"
    if aspect == "gradients" and entry.model is not None:
        return f"ranks reduce the gradients of different parameters of {unit_name(entry.model)}"
    if aspect == "model":
        is_fsdp = entry.model is not None and entry.model.kind == "FSDP"
        kinds = " and ".join(dict.fromkeys(other.call.kind for other in entries))
        return f"ranks call {kinds} for different {'FSDP units' if is_fsdp else 'models'}"
    subject = "send and recv" if entry.call.is_point_to_point else entry.call.kind
    return f"ranks disagree on the {aspect} in {subject}"


def _side(entry: Entry, fault: CallMismatch) -> str:
    """Describe a call by the one aspect in which the calls differ."""
    call, model = entry.call, entry.model
    if fault.aspect == "model" and model is not None:
        names = {other.model.name for other in fault.entries.values() if other.model}
        name = readable(model.name)
        return name if len(names) > 1 else f"{name} of {model.root_name}"
    if fault.aspect == "gradients" and model is not None:
        return f"[{shorten(model.gradients, 100)}]" if model.gradients else "all"
    if fault.aspect in ("dtype", "shape"):
        return tensors_of(call)
    by_aspect = {"reduce op": call.reduce_op, "root": str(call.peer)}
    return by_aspect.get(fault.aspect, call_name(entry))


def _abandoned(fault: Abandoned, ledger: Ledger, finished: Collection[int], phase: str) -> _Account:
    entry, position = fault.call.entry, fault.call.position
    partners = {
        other.entry.rank: other
        for other in ledger.open_calls()
        if position and (other.position, other.entry.call.group) == (position, entry.call.group)
    } or {entry.rank: fault.call}
    callers, absent = name_ranks(partners), name_ranks(fault.absent)
    call, culprit = call_with_place(entry), min(fault.absent)
    if fault.awaited:
        headline = f"{absent} left {phase} while {callers} waited in {call}"
    elif entry.rank not in finished:
        headline = f"{absent} left {phase} without matching the {call} of {callers}"
    else:
        kind = "a" if entry.call.thread_name else "an async"
        headline, culprit = f"{callers} left {kind} {call} that {absent} never matched", entry.rank
    rows = current_rows(ledger, finished, partners)
    return _Account(codes.UNMATCHED_CALL, culprit, headline, rows, _point(entry, position))


def _cycle(fault: Cycle, ledger: Ledger, finished: Collection[int]) -> _Account:
    waits = dict(sorted(fault.waits.items()))
    links = {
        rank: f"in {call_with_place(call.entry)} for "
        f"{'' if call.needs_all or len(call.missing) == 1 else 'one of '}{name_ranks(call.missing)}"
        for rank, call in waits.items()
    }
    listed = (f"{name_ranks(ranks)} {link}" for link, ranks in group_ranks(links).items())
    return _Account(
        codes.DEADLOCK,
        min(waits),
        f"deadlock, ranks wait for each other: {_first_few(listed, '; ')}",
        current_rows(ledger, finished, waits),
        "Each of these calls needs a rank that is waiting in another one.",
    )


def _point(entry: Entry, position: int, lead: str = "First disagreement") -> str:
    group = group_name(entry.call.group)
    if entry.call.is_point_to_point:
        tag = "" if entry.call.posted else f" with tag {entry.tag}"  # NCCL has none.
        return f"{lead}: a message{tag} (group: {group})."
    return f"{lead}: collective number {position} (group: {group})."


def _differing_frames(entries: Mapping[int, Entry]) -> Iterator[str]:
    """Where the table shows one line for all ranks, show the first frame that tells them apart."""
    if len({entry.call.place for entry in entries.values()}) != 1:
        return
    for frames in zip_longest(*(entry.call.stack for entry in entries.values())):
        sides = group_ranks(dict(zip(entries, map(_describe_frame, frames), strict=True)))
        if len(sides) > 1:
            yield "The calls come from one line of yours. Their stacks first differ here:"
            yield from (f"  {name_ranks(ranks)}: {frame}" for frame, ranks in sides.items())
            return


def _describe_frame(frame: Frame | None) -> str:
    if frame is None:
        return "the call itself"
    return f"{short_place(frame)} in {frame.function}"


def _handled_errors(entries: Mapping[int, Entry], escaping: Collection[int]) -> Iterator[str]:
    handled = {
        rank: entry.call.handling
        for rank, entry in entries.items()
        if entry.call.handling and rank not in escaping
    }
    for error, ranks in group_ranks(handled).items():
        yield f"On {name_ranks(ranks)} the call was made while handling {error}."


def _doubts(doubts: Collection[Doubt], waited: float) -> Iterator[str]:
    reasons = []
    for kind in dict.fromkeys(doubt.kind for doubt in doubts):
        alike = [doubt for doubt in doubts if doubt.kind == kind]
        ranks = name_ranks({doubt.rank for doubt in alike})
        if kind == "thread":
            names = _first_few(dict.fromkeys(doubt.name or "native" for doubt in alike), ", ")
            reasons.append(f"another thread of {ranks} could still have made the call ({names})")
        else:
            reasons.append(_DOUBTS[kind].format(ranks=ranks))
    if reasons:
        yield f"This was reported after waiting {waited:.0f} s, since {'; and '.join(reasons)}."


def _first_few(texts: Iterable[str], separator: str) -> str:
    return separator.join(list(texts)[:_MOST_LISTED])


def current_rows(
    ledger: Ledger, finished: Collection[int], focus: Mapping[int, OpenCall] | None = None
) -> dict[int, Row]:
    """Say what each rank is doing. `focus` chooses among the open calls of a rank."""
    oldest = {call.entry.rank: call for call in reversed(ledger.open_calls())}
    waits = awaited_calls(ledger)
    shown = {**oldest, **waits, **(focus or {})}
    rows: dict[int, Row] = {}
    for rank, record in enumerate(ledger.ranks):
        if call := shown.get(rank):
            rows[rank] = _state(call, rank in finished, waits.get(rank) == call), call.entry
        else:
            state = "finished" if rank in finished else "running"
            rows[rank] = f"{state} after" if record.last else state, record.last
    return rows


def format_rows(rows: Mapping[int, Row]) -> str:
    """Lay the rows out as a table, with one line for ranks that are alike."""
    cells = {rank: (state, *_cells(entry)) for rank, (state, entry) in sorted(rows.items())}
    return table(_HEADER, [(name_ranks(ranks), *row) for row, ranks in group_ranks(cells).items()])


def call_name(entry: Entry, details: str = "") -> str:
    """Name a call, with the wrapper that made it and the thread that it ran in."""
    call, model = entry.call, entry.model
    owner = unit_name(model) if model and model.kind == "FSDP" else call.via
    name = f"{owner}'s {call.kind}" if owner else call.kind
    if "," in owner:  # It is a root, named with the line that wrapped it.
        name = f"{call.kind} of {owner}"
    name = f"{name} ({details})" if details else name
    return f"{name} in thread {call.thread_name}" if call.thread_name else name


def unit_name(model: Model) -> str:
    return f"FSDP unit {readable(model.name)}"


def readable(name: str) -> str:
    """Put a module's name in brackets if it is only a number, as those in a `Sequential` are."""
    return f"[{name}]" if name.isdigit() else name


def call_with_arguments(entry: Entry) -> str:
    """Name a call with its reduce op, its peer and its tag."""
    call = entry.call
    details = [call.reduce_op] if call.reduce_op else []
    if call.peer is not None or call.kind == "recv":
        role = {"send": "to", "recv": "from"}.get(call.kind, "root")
        details.append(f"{role} {'any' if call.peer is None else call.peer}")
    if entry.tag and not entry.call.posted:
        details.append(f"tag {entry.tag}")
    return call_name(entry, ", ".join(details))


def call_with_place(entry: Entry) -> str:
    place = entry.call.place
    return f"{call_name(entry)} ({place})" if place else call_name(entry)


def group_name(group: GroupId) -> str:
    if group.label in (DEFAULT_GROUP, GATHER_GROUP):
        return group.label
    return f"{name_ranks(group.members)} (no. {group.label[:8]})"


def tensors_of(call: Call) -> str:
    """Describe what a call gives and takes, once if the two are alike."""
    gives, takes = describe_payloads(call.gives), describe_payloads(call.takes)
    return f"gives {gives}, takes {takes}" if gives and takes and gives != takes else gives or takes


def describe_payloads(payloads: tuple[Payload, ...]) -> str:
    """Join the tensors for one member with `+`, and those for different members with `|`."""
    texts = [_abbreviated([f"{t.dtype}{list(t.dims)}" for t in part], " + ") for part in payloads]
    return texts[0] if len(set(texts)) == 1 else _abbreviated(texts, " | ")


def _state(call: OpenCall, finished: bool, waits: bool) -> str:
    if call.entry.error:
        return "raised in"
    if finished:
        return "left open"
    return "waits in" if waits else "started"


def _cells(entry: Entry | None) -> tuple[str, ...]:
    if entry is None:
        return "", "", "", ""
    call = entry.call
    return call_with_arguments(entry), group_name(call.group), tensors_of(call), call.place


def _abbreviated(texts: list[str], separator: str) -> str:
    if len(texts) > _MOST_TENSORS_SHOWN:
        texts = [*texts[:_MOST_TENSORS_SHOWN], "..."]
    return separator.join(texts)
