"""Pairing sends with recvs.

Messages from one rank to another, with one group and tag, arrive in order. A recv from any source
breaks that certainty: its source is known only once it has completed, and until then it may take
the message that a later recv, from a named source, would otherwise get.
"""

from bisect import insort
from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from operator import attrgetter

from pytest_ddp._rules.agreement import compare
from pytest_ddp._rules.entries import Entry, Mismatch, OpenCall
from pytest_ddp.trace.events import MessagePassed


class Mailbox:
    """The unpaired sends to one rank, and its unpaired recvs, for one group and tag."""

    def __init__(self) -> None:
        #: By source, oldest first.
        self._sends: dict[int, deque[Entry]] = {}
        self._recvs: dict[int, deque[Entry]] = {}
        #: The recvs whose source is not known yet, oldest first.
        self._undecided: list[Entry] = []
        #: Whether a recv from any source has been open since the mailbox was last empty.
        self._contested = False

    @property
    def is_empty(self) -> bool:
        return not (self._sends or self._recvs or self._undecided)

    def add(self, entry: Entry) -> list[tuple[Entry, Entry]]:
        """File a send or a recv. Return the pairs of a send and a recv that are now certain."""
        if entry.call.kind == "send":
            self._sends.setdefault(entry.rank, deque()).append(entry)
            return self._pair(entry.rank)
        entry.source = entry.call.peer
        if entry.source is None:
            self._undecided.append(entry)
            self._contested = True
            return []
        self._recvs.setdefault(entry.source, deque()).append(entry)
        return self._pair(entry.source)

    def complete(self, entry: Entry, event: MessagePassed) -> list[tuple[Entry, Entry]]:
        """Note that a call has completed, and return the pairs that are now certain."""
        entry.completed_at, source = event.time, event.source
        if source is not None and entry in self._undecided:
            self._undecided.remove(entry)
            entry.source = source
            insort(self._recvs.setdefault(source, deque()), entry, key=attrgetter("serial"))
        return [pair for sender in list(self._recvs) for pair in self._pair(sender)]

    def open_calls(self) -> Iterator[OpenCall]:
        """Yield the calls that are left over, however those still in doubt turn out."""
        served = {entry for pair in self.likely_pairs() for entry in pair}
        for entry in (*self._all_sends(), *self._all_recvs()):
            if entry not in served:
                call = entry.call
                peer = call.peer if call.kind == "send" else entry.source
                partners = set(call.group.members) - {entry.rank} if peer is None else {peer}
                yield OpenCall(entry, frozenset(partners or {entry.rank}))

    def likely_pairs(self) -> list[tuple[Entry, Entry]]:
        """Pair off what is not certain: calls that have completed first, then the oldest."""
        if not self._contested:
            return []
        sends, pairs = sorted(self._all_sends(), key=_precedence), []
        for recv in sorted(self._all_recvs(), key=_precedence):
            if send := next(_candidates(recv, sends), None):
                sends.remove(send)
                pairs.append((send, recv))
        return pairs

    def misfit(self, *, aborted: bool) -> Mismatch | None:
        """Find a recv in doubt that fits none of the messages it may have taken.

        If Gloo has `aborted` the receiver, one message that does not fit is evidence enough.
        """
        sends = sorted(self._all_sends(), key=_precedence)
        for _, recv in self.likely_pairs():
            found = [compare((send, recv)) for send in _candidates(recv, sends)]
            if all(found) or (aborted and any(found)):
                return next(filter(None, found))
        return None

    def _pair(self, source: int) -> list[tuple[Entry, Entry]]:
        sends, recvs, pairs = self._sends.get(source), self._recvs.get(source), []
        while sends and recvs and (send := self._choose(sends, recvs)):
            sends.remove(send)
            pairs.append((send, recvs.popleft()))
        for table in (self._sends, self._recvs):
            if source in table and not table[source]:
                del table[source]
        return pairs

    def _choose(self, sends: deque[Entry], recvs: deque[Entry]) -> Entry | None:
        """Return the send that the first of these recvs takes, if that is certain by now."""
        if not self._contested:
            return sends[0]
        recv = recvs[0]
        # Each recv that may have been served first moves this one's message back by one.
        rivals = sum(1 for other in self._undecided if other.serial < recv.serial)
        if recv.completed_at is None and rivals:
            return None
        if recv.call.peer is None and (end := recv.completed_at) is not None:
            overlapping = takewhile(lambda other: other.time < end, recvs)
            rivals += sum(1 for other in overlapping if other.call.peer is not None)
        fitting = (send for send in islice(sends, rivals + 1) if not compare((send, recv)))
        return next(fitting, sends[0] if len(sends) > rivals else None)

    def _all_sends(self) -> list[Entry]:
        return [entry for queue in self._sends.values() for entry in queue]

    def _all_recvs(self) -> list[Entry]:
        return [*self._undecided, *(entry for queue in self._recvs.values() for entry in queue)]


def _precedence(entry: Entry) -> tuple[bool, int]:
    return entry.completed_at is None, entry.time


def _candidates(recv: Entry, sends: list[Entry]) -> Iterator[Entry]:
    return (send for send in sends if recv.source in (None, send.rank))
