"""Following what queued calls stand behind, on a backend such as NCCL.

A call starts once the earlier collectives and recvs of its stream have completed. A send holds
nothing up, since NCCL may buffer it. But its recv completes only once the send has started.
"""

from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter

from pytest_ddp._rules.entries import Entry, OpenCall
from pytest_ddp._rules.queues import GroupQueue
from pytest_ddp.trace.calls import GroupId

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
            yield OpenCall(recv, self._needed_first(recv) - {recv.rank} or _source_of(recv))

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
                found.setdefault(recv.rank, OpenCall(recv, _source_of(recv)))
        return found

    def _ahead(self, turn: _Turn) -> set[_Turn]:
        """Return all that must complete before this can."""
        ahead: set[_Turn] = set()
        pending = [turn]
        while pending:
            one = pending.pop()
            entries = [one] if isinstance(one, Entry) else self._queues[one].heads
            found = {_turn_of(other) for entry in entries for other in entry.obstacles()} - ahead
            ahead |= found
            pending += found
        return ahead

    def _needed_first(self, turn: _Turn) -> frozenset[int]:
        """Return the ranks that have yet to match a call which is queued ahead of this one."""
        needed: set[int] = set()
        for one in self._ahead(turn):
            if not isinstance(one, Entry):
                needed.update(
                    rank for rank, calls in self._queues[one].by_rank.items() if not calls
                )
            elif not one.has_send:
                needed |= _source_of(one)
        return frozenset(needed)


def _turn_of(entry: Entry) -> _Turn:
    return entry if entry.call.is_point_to_point else entry.call.group


def _source_of(recv: Entry) -> frozenset[int]:
    return frozenset(() if recv.source is None else (recv.source,))
