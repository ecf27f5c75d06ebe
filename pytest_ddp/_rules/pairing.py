"""Which calls belong together, by the backends' own rules.

`GroupQueue` pairs collectives: the nth call of each member of a group belongs with the others' nth.

`Mailbox` pairs sends with recvs. Messages from one rank to another, with one group and tag, arrive
in order. A recv from any source breaks that certainty: its source is known only once it has
completed, and until then it may take the message that a later recv would otherwise get.

`Streams` adds the rules of a backend such as NCCL, which only queues a call. The call starts once
the earlier collectives and recvs of its stream have completed, so two groups that ranks use in
opposite orders never pair up. A send holds nothing up, since NCCL may buffer it. But its recv
completes only once the send has started. Outside a batch, a send also starts only after the earlier
recvs from its peer.
"""

from bisect import insort
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import islice, takewhile
from operator import attrgetter

from pytest_ddp._rules.agreement import CallMismatch, Entry, OpenCall, compare
from pytest_ddp.trace.calls import GroupId
from pytest_ddp.trace.events import MessagePassed


class GroupQueue:
    """The unpaired collectives of one group."""

    def __init__(self, group: GroupId) -> None:
        self.by_rank: dict[int, deque[Entry]] = {member: deque() for member in group.members}
        #: How many of this test's collectives have been paired.
        self.paired_count = 0

    @property
    def heads(self) -> list[Entry]:
        """The oldest unpaired call of each member that has one."""
        return [queue[0] for queue in self.by_rank.values() if queue]

    def take_pairing(self) -> list[Entry] | None:
        """Remove and return the next call of every member, if all are there and can start."""
        queues = self.by_rank.values()
        if not all(queues):
            return None
        for queue in queues:
            if queue[0].after and queue[0].obstacles():
                return None
        self.paired_count += 1
        return [queue.popleft() for queue in queues]

    def mismatch(self) -> CallMismatch | None:
        """Compare the next calls of the members that have arrived, without waiting for the rest."""
        heads = self.heads
        return compare(heads, self.paired_count + 1) if len(heads) > 1 else None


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

    def misfit(self, *, aborted: bool) -> CallMismatch | None:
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


class MessageTurns:
    """One rank's sends and recvs on NCCL, where each turn waits for the one before it.

    A turn is a batch on a group, or a single message between two ranks.
    """

    def __init__(self) -> None:
        #: For each queue, the calls that its latest turn waits for, and those that hold the next.
        self._queues: dict[Hashable, tuple[tuple[Entry, ...], list[Entry]]] = {}
        self._connections: set[Hashable] = set()

    def add(self, entry: Entry) -> None:
        """Put this message behind those that must complete before it starts."""
        call, is_alone = entry.call, entry.call.posted == "alone"
        connection = call.group, call.kind, call.peer, is_alone
        entry.connects = connection not in self._connections
        self._connections.add(connection)
        # The batches of two threads may be recorded among each other.
        key = call.group, is_alone, call.peer if is_alone else entry.thread
        awaited, holding = self._queues.get(key, ((), []))
        if call.posted != "later in a batch" and holding:
            awaited, holding = tuple(holding), []
        entry.after += awaited
        entry.sends_ahead = tuple(earlier for earlier in awaited if earlier.call.is_unbuffered)
        if call.kind == "recv" or call.is_unbuffered:
            holding.append(entry)
        self._queues[key] = awaited, holding


#: What a call can stand behind: the next collective of a group, or one recv.
_Turn = GroupId | Entry


class HeldRecvs:
    """The recvs whose send is queued, while either of the two stands behind another call."""

    def __init__(self) -> None:
        #: By one of the calls that they stand behind.
        self._behind: dict[Entry, list[Entry]] = {}

    def hold(self, recv: Entry) -> bool:
        """Keep the recv if it stands behind any call, and say whether it does."""
        recv.after = recv.obstacles()
        if recv.after:
            self._behind.setdefault(recv.after[0], []).append(recv)
        return bool(recv.after)

    def release(self, completed: Entry) -> list[Entry]:
        """Return the recvs for which this call was the last one in the way."""
        return [recv for recv in self._behind.pop(completed, ()) if not self.hold(recv)]

    def oldest(self) -> Iterable[Entry]:
        """Return the first one of each rank that has any."""
        recvs = (recv for waiting in self._behind.values() for recv in waiting)
        newest_first = sorted(recvs, key=attrgetter("serial"), reverse=True)
        return {recv.rank: recv for recv in newest_first}.values()


class Streams:
    """Answers questions about the collectives and the held recvs of all ranks, as they are now."""

    def __init__(self, queues: Mapping[GroupId, GroupQueue], held: HeldRecvs) -> None:
        self._queues = queues
        self._recvs = held.oldest()

    def open_calls(self) -> Iterator[OpenCall]:
        """Yield every unpaired collective, and each rank's first held recv."""
        for group, queue in self._queues.items():
            behind = self._needed_first(group) if queue.heads else frozenset()
            for entries in queue.by_rank.values():
                for index, entry in enumerate(entries):
                    absent = (rank for rank, other in queue.by_rank.items() if len(other) <= index)
                    yield OpenCall(entry, behind.union(absent), queue.paired_count + index + 1)
        for recv in self._recvs:
            yield OpenCall(recv, self._needed_first(recv) - {recv.rank} or _peer_of(recv))

    def cycle(self) -> dict[int, OpenCall]:
        """Find calls that are queued behind each other, and so can never start.

        Return, for each rank in the cycle, the call that its stream stands in.
        """
        found: dict[int, OpenCall] = {}
        for group in sorted(group for group in self._queues if group in self._ahead(group)):
            queue = self._queues[group]
            held_back = frozenset(entry.rank for entry in queue.heads if entry.obstacles())
            for entry in queue.heads:
                if entry.rank not in held_back:
                    found[entry.rank] = OpenCall(entry, held_back, queue.paired_count + 1)
        for recv in self._recvs:
            if recv in self._ahead(recv):
                found.setdefault(recv.rank, OpenCall(recv, _peer_of(recv)))
        return found

    def _ahead(self, turn: _Turn) -> set[_Turn]:
        """Return all that must complete before this can."""
        ahead: set[_Turn] = set()
        pending = [turn]
        while pending:
            turn = pending.pop()
            entries = [turn] if isinstance(turn, Entry) else self._queues[turn].heads
            found = {_turn_of(other) for entry in entries for other in entry.obstacles()} - ahead
            ahead |= found
            pending += found
        return ahead

    def _needed_first(self, turn: _Turn) -> frozenset[int]:
        """Return the ranks that have yet to match a call which is queued ahead of this one."""
        needed: set[int] = set()
        for earlier in self._ahead(turn):
            if not isinstance(earlier, Entry):
                needed.update(
                    rank for rank, calls in self._queues[earlier].by_rank.items() if not calls
                )
            elif not earlier.has_send:
                needed |= _peer_of(earlier)
        return frozenset(needed)


def _turn_of(entry: Entry) -> _Turn:
    return entry if entry.call.is_point_to_point else entry.call.group


def _peer_of(message: Entry) -> frozenset[int]:
    peer = message.call.peer if message.call.kind == "send" else message.source
    return frozenset(() if peer is None else (peer,))
