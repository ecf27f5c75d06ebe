"""Deciding, from the ledger, whether the ranks can never agree or never go on.

That every rank waits proves nothing: one may be slow to wake. What does prove a fault is a
mismatch, a call that needs a rank which has finished, or a ring of ranks that need each other.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from pytest_ddp._analyze.ledger import ANY, Ledger, Mismatch, Unpaired

#: Which calls must be paired by the end of the step, even if nobody waits for them.
Due = Literal["none", "own", "all"]


@dataclass(frozen=True)
class Abandoned:
    """A call that needs ranks which have finished."""

    call: Unpaired
    #: Those ranks.
    absent: frozenset[int]


@dataclass(frozen=True)
class Cycle:
    #: What each rank of the ring, or behind it, waits for.
    waits: dict[int, Unpaired]


Fault = Mismatch | Abandoned | Cycle


def diagnose(ledger: Ledger, finished: Collection[int], due: Due) -> Fault | None:
    """`finished` are the ranks that will make no further call in this step."""
    if not ledger.usable:
        return None
    if mismatch := ledger.mismatch():
        return mismatch
    unpaired = sorted(ledger.unpaired(), key=lambda u: (u.entry.serial, u.entry.rank))
    blocked = _stuck(ledger, unpaired, finished)
    candidates = [*blocked.values(), *(u for u in unpaired if _is_due(u, ledger.step, due))]
    for candidate in candidates:
        if _is_held_up(candidate, finished):
            return Abandoned(candidate, candidate.missing.intersection(finished))
    return Cycle(blocked) if blocked else None


def stuck(ledger: Ledger, finished: Collection[int]) -> dict[int, Unpaired]:
    """The ranks that wait for what can never come, with the call that each waits for."""
    return _stuck(ledger, list(ledger.unpaired()), finished) if ledger.usable else {}


def awaited(ledger: Ledger, unpaired: list[Unpaired]) -> dict[int, list[Unpaired]]:
    """For each waiting rank, the calls of which any one might wake it."""
    found = defaultdict(list)
    for call in unpaired:
        if ledger.ranks[call.entry.rank].waits_for in (ANY, call.entry.serial):
            found[call.entry.rank].append(call)
    return dict(found)


def _stuck(
    ledger: Ledger, unpaired: list[Unpaired], finished: Collection[int]
) -> dict[int, Unpaired]:
    # Suppose that all who wait are stuck, and free those whom a free rank could serve.
    waiting = {r: calls for r, calls in awaited(ledger, unpaired).items() if r not in finished}
    while True:
        still = {*waiting, *finished}
        freed = [r for r, calls in waiting.items() if not all(_is_held_up(c, still) for c in calls)]
        if not freed:
            return {r: min(calls, key=lambda c: c.entry.serial) for r, calls in waiting.items()}
        for rank in freed:
            del waiting[rank]


def _is_held_up(call: Unpaired, still: Collection[int]) -> bool:
    return (any if call.needs_all else all)(rank in still for rank in call.missing)


def _is_due(call: Unpaired, step: int, due: Due) -> bool:
    if due == "own":
        return call.entry.step == step and not call.entry.call.background
    return due == "all"
