"""Putting a fault into words: a headline, a table of the ranks, and a remedy."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from pytest_ddp._analyze.agreement import first_misfit
from pytest_ddp._analyze.deadlocks import Abandoned, Cycle, Fault, awaited
from pytest_ddp._analyze.ledger import Ledger, Mismatch, Unpaired
from pytest_ddp._common.text import name_ranks, table
from pytest_ddp._observe.events import Call, GroupId, Payload

DEFAULT_GROUP = "default"
GATHER_GROUP = "ddp.gather"
DDP_BACKWARD, DDP_FORWARD, DDP_INIT = "DDP backward", "DDP forward", "DDP constructor"

_REMEDIES = {
    "collective": "make every rank call the same collectives in the same order; look for a "
    "branch or a loop that depends on the rank or on its data",
    "reduce op": "pass the same op on every rank",
    "root": "pass the same src or dst on every rank; it is a global rank, also in a subgroup",
    "dtype": "cast the tensors to one dtype first",
    "shape": "pad the tensors to one shape, or exchange their sizes first",
    "absent": "call it on every rank of the group; look for an early return, or a branch that "
    "depends on the rank",
    "left": "make the matching call on the other ranks, and wait() for it before the test ends",
    "cycle": "make every rank enter its groups and calls in one order",
    "exchange": "give each send one recv with the same group and tag; for an exchange, post "
    "isend and irecv before waiting",
    "new_group": "call new_group on every rank, member or not, with the same ranks in one order",
    DDP_BACKWARD: "give every rank the same number of backward passes, or wrap the loop in "
    "`with model.join():`",
    DDP_FORWARD: "DDP's forward communicates too: give every rank the same number of batches or "
    "use `with model.join():`, and evaluate on one rank through `model.module`",
    DDP_INIT: "build the same model on every rank, and wrap it on all of them",
}


@dataclass(frozen=True)
class Explanation:
    #: The rank that is most likely to blame.
    rank: int
    headline: str
    body: str


def explain(fault: Fault, ledger: Ledger, finished: Collection[int], phase: str) -> Explanation:
    """`phase` is what a finished rank has left, such as "the test"."""
    if isinstance(fault, Mismatch):
        said, calls = _mismatch(fault), fault.calls
    elif isinstance(fault, Abandoned):
        said = _abandoned(fault, ledger, finished, phase)
        calls = {fault.call.entry.rank: fault.call.entry.call}
    else:
        said = _cycle(fault, ledger, finished)
        calls = {rank: wait.entry.call for rank, wait in fault.waits.items()}
    # A rank that communicates in a `finally` block never gets to report what it raised.
    errors = _fold({rank: call.handling for rank, call in calls.items() if call.handling})
    for error, ranks in errors.items():
        body = f"While that was being handled, {said.headline}\n{said.body}"
        return Explanation(ranks[0], f"{name_ranks(ranks)}: {error}", body)
    return said


def activity(
    ledger: Ledger, finished: Collection[int], focus: Mapping[int, Unpaired] | None = None
) -> str:
    """The table of what each rank is doing. `focus` chooses among a rank's unpaired calls."""
    unpaired = sorted(ledger.unpaired(), key=lambda u: u.entry.serial, reverse=True)
    earliest = {u.entry.rank: u for u in unpaired}
    waits = {rank: calls[-1] for rank, calls in awaited(ledger, unpaired).items()}
    shown = {**earliest, **waits, **(focus or {})}
    rows = {}
    for rank, record in enumerate(ledger.ranks):
        if rank in shown:
            state = "left open" if rank in finished else "waits in" if rank in waits else "started"
            rows[rank] = _row(state, shown[rank].entry.call)
        else:
            state = "finished" if rank in finished else "running"
            rows[rank] = _row(f"{state} after", record.last) if record.last else (state, *[""] * 4)
    return _table(rows)


def _mismatch(fault: Mismatch) -> Explanation:
    sides = _fold({rank: _side(call, fault.aspect) for rank, call in fault.calls.items()})
    first = next(iter(fault.calls.values()))
    subject = "send and recv" if first.is_point_to_point else first.kind
    problem = (
        "ranks call different collectives"
        if fault.aspect == "collective"
        else f"ranks disagree on the {fault.aspect} in {subject}"
    )
    listed = ", ".join(f"{side} on {name_ranks(ranks)}" for side, ranks in list(sides.items())[:3])
    misfit = first_misfit(fault.calls) if fault.aspect in ("dtype", "shape") else None
    if misfit and any(
        call.gives != call.takes or len(call.gives) > 1 for call in fault.calls.values()
    ):
        given, taken = _payloads((misfit.given,)), _payloads((misfit.taken,))
        listed = f"rank {misfit.giver} gives {given} where rank {misfit.taker} expects {taken}"
    rows = {rank: _row("called", call) for rank, call in sorted(fault.calls.items())}
    remedy = _remedy(fault.calls.values(), fault.aspect)
    body = _body(_table(rows), _point(first, fault.position), remedy)
    odd = min(reversed(sides.values()), key=len)[0]
    places = dict.fromkeys(call.place for call in fault.calls.values() if call.place)
    return Explanation(odd, f"{problem}: {listed} ({', '.join(list(places)[:3])})", body)


def _abandoned(
    fault: Abandoned, ledger: Ledger, finished: Collection[int], phase: str
) -> Explanation:
    entry = fault.call.entry
    call, absent = entry.call, name_ranks(fault.absent)
    alike = [
        other.entry.rank
        for other in ledger.unpaired()
        if fault.call.position
        and (other.position, other.entry.call.group) == (fault.call.position, call.group)
    ] or [entry.rank]
    if entry.rank in finished:
        headline = f"{name_ranks(alike)} left an async {_at(call)} that {absent} never matched"
        default = "left"
    else:
        headline = f"{absent} left {phase} while {name_ranks(alike)} waited in {_at(call)}"
        default = "absent"
    rows = activity(ledger, finished, {entry.rank: fault.call})
    remedy = _remedy([call], "exchange" if call.is_point_to_point else default)
    body = _body(rows, _point(call, fault.call.position), remedy)
    return Explanation(entry.rank if entry.rank in finished else min(fault.absent), headline, body)


def _cycle(fault: Cycle, ledger: Ledger, finished: Collection[int]) -> Explanation:
    calls = {rank: wait.entry.call for rank, wait in sorted(fault.waits.items())}
    links = _fold(
        {
            rank: f"in {_at(call)} for {name_ranks(fault.waits[rank].missing)}"
            for rank, call in calls.items()
        }
    )
    listed = "; ".join(f"{name_ranks(ranks)} {link}" for link, ranks in list(links.items())[:3])
    exchange = any(call.is_point_to_point for call in calls.values())
    point = "each of these calls needs a rank that waits in another"
    body = _body(
        activity(ledger, finished, fault.waits),
        point,
        _remedy(calls.values(), "exchange" if exchange else "cycle"),
    )
    return Explanation(min(calls), f"deadlock, ranks wait for each other: {listed}", body)


def _body(rows: str, point: str, remedy: str) -> str:
    return f"\n{rows}\n\nFirst disagreement: {point}.\nRemedy: {remedy}."


def _remedy(calls: Iterable[Call], default: str) -> str:
    causes = {cause for call in calls for cause in (call.via, call.kind)}
    special = (c for c in (DDP_INIT, DDP_FORWARD, DDP_BACKWARD, "new_group") if c in causes)
    return _REMEDIES[next(special, default)]


def _point(call: Call, position: int) -> str:
    group = _group(call.group)
    if call.is_point_to_point:
        return f"a message with tag {call.tag} (group: {group})"
    return f"this test's collective number {position} (group: {group})"


def _side(call: Call, aspect: str) -> str:
    if aspect in ("dtype", "shape"):
        return _tensors(call)
    return {"collective": _name(call), "reduce op": call.reduce_op, "root": str(call.peer)}[aspect]


def _at(call: Call) -> str:
    return f"{_name(call)} ({call.place})" if call.place else _name(call)


def _name(call: Call) -> str:
    return f"{call.via}'s {call.kind}" if call.via else call.kind


def _row(state: str, call: Call) -> tuple[str, ...]:
    peer = {"send": "to", "recv": "from"}.get(call.kind, "root")
    details = [call.reduce_op] * bool(call.reduce_op)
    if call.peer is not None or call.kind == "recv":
        details.append(f"{peer} {'any' if call.peer is None else call.peer}")
    details += [f"tag {call.tag}"] * bool(call.tag)
    name = _name(call) + (f" ({', '.join(details)})" if details else "")
    return state, name, _group(call.group), _tensors(call), call.place


def _table(rows: Mapping[int, tuple[str, ...]]) -> str:
    folded: dict[tuple[str, ...], list[int]] = {}
    for rank, row in rows.items():
        folded.setdefault(row, []).append(rank)
    header = ("", "state", "call", "group", "tensors", "where")
    return table(header, [(name_ranks(ranks), *row) for row, ranks in folded.items()])


def _group(group: GroupId) -> str:
    label = group.name.partition("#")[0]
    if label in (DEFAULT_GROUP, GATHER_GROUP):
        return label
    return f"{name_ranks(group.members)} (no. {label[:8]})"


def _tensors(call: Call) -> str:
    gives, takes = _payloads(call.gives), _payloads(call.takes)
    return f"gives {gives}, takes {takes}" if gives and takes and gives != takes else gives or takes


def _payloads(payloads: tuple[Payload, ...]) -> str:
    texts = [_few([f"{s.dtype}{list(s.dims)}" for s in payload], " + ") for payload in payloads]
    return texts[0] if len(set(texts)) == 1 else _few(texts, " | ")


def _few(texts: list[str], separator: str) -> str:
    return separator.join(texts[:4] + ["..."] * (len(texts) > 4))


def _fold(texts: Mapping[int, str]) -> dict[str, list[int]]:
    folded: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        folded.setdefault(text, []).append(rank)
    return folded
