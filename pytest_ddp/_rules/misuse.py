"""Deciding when a misused `Work` of a send or a recv has broken a test.

To drop one without waiting for it does no harm if its message has passed by then. So that alone is
no fault, unless the message had no time to.
"""

from dataclasses import dataclass

from pytest_ddp._rules.entries import RankRecord
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace.events import WaitBegan, WorkMisused


@dataclass(frozen=True)
class MisusedWork:
    """A send or a recv that has its match, and still never completes."""

    rank: int
    misuse: WorkMisused
    #: A rank and its wait that does not end. That counts only once it has lasted.
    stalled: tuple[int, WaitBegan] | None = None


def lost_message(ledger: Ledger) -> MisusedWork | None:
    """Find a recv that was cancelled as soon as it was posted, and to which a message was sent."""
    for rank, misuse in ledger.misuses():
        if misuse.how == "never kept":
            unmatched = {(call.entry.rank, call.entry.serial) for call in ledger.open_calls()}
            if (rank, misuse.serial) not in unmatched:
                return MisusedWork(rank, misuse)
    return None


def stall_after_misuse(ledger: Ledger) -> MisusedWork | None:
    """Find a thread that sleeps in a wait whose calls have their match, after any misuse."""
    if misuses := ledger.misuses():
        for rank, record in enumerate(ledger.ranks):
            if wait := _wait_for_paired_calls(record):
                culprit, misuse = max(misuses, key=lambda one: one[1].how == "waited twice")
                return MisusedWork(culprit, misuse, (rank, wait))
    return None


def _wait_for_paired_calls(record: RankRecord) -> WaitBegan | None:
    if record.sample is None or not record.sample.quiet:
        return None
    waits = (stack[-1] for stack in record.waits.values())
    return next((wait for wait in waits if record.unpaired.keys().isdisjoint(wait.serials)), None)
