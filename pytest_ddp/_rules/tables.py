"""Naming calls, groups and tensors in a report, and the table of what each rank is doing."""

from collections.abc import Collection, Mapping

from pytest_ddp._common.text import group_ranks, name_ranks, table
from pytest_ddp._rules.deadlocks import awaited_calls
from pytest_ddp._rules.entries import Entry, OpenCall
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace.calls import DEFAULT_GROUP, GATHER_GROUP, Call, GroupId, Model, Payload

_HEADER = ("", "state", "call", "group", "tensors", "where")
_MOST_TENSORS_SHOWN = 4

#: A rank's state in words, and the call that it refers to.
Row = tuple[str, Entry | None]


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
    if entry.tag:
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
    texts = [_first_few([f"{t.dtype}{list(t.dims)}" for t in one], " + ") for one in payloads]
    return texts[0] if len(set(texts)) == 1 else _first_few(texts, " | ")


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


def _first_few(texts: list[str], separator: str) -> str:
    if len(texts) > _MOST_TENSORS_SHOWN:
        texts = [*texts[:_MOST_TENSORS_SHOWN], "..."]
    return separator.join(texts)
