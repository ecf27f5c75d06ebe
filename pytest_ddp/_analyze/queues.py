"""Pairing collectives: the nth call of each member of a group belongs with the others' nth.

A backend such as NCCL only queues a call, on a stream where it starts once the earlier ones have
completed. So calls are paired only when they could all start, and two groups that ranks use in
opposite orders never pair up.
"""

from collections import deque
from collections.abc import Iterator

from pytest_ddp._analyze.agreement import compare
from pytest_ddp._analyze.entries import Entry, Mismatch, OpenCall
from pytest_ddp._observe.calls import GroupId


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
            if queue[0].after and _obstacles(queue[0]):
                return None
        self.paired_count += 1
        return [queue.popleft() for queue in queues]

    def mismatch(self) -> Mismatch | None:
        """Compare the next calls of the members that have arrived, without waiting for the rest."""
        heads = self.heads
        return compare(heads, self.paired_count + 1) if len(heads) > 1 else None


def open_calls(queues: dict[GroupId, GroupQueue]) -> Iterator[OpenCall]:
    """Yield every unpaired collective."""
    for group, queue in queues.items():
        behind = frozenset(_needed_first(queues, group)) if queue.heads else frozenset()
        for entries in queue.by_rank.values():
            for index, entry in enumerate(entries):
                absent = (rank for rank, other in queue.by_rank.items() if len(other) <= index)
                yield OpenCall(entry, behind.union(absent), queue.paired_count + index + 1)


def stream_cycle(queues: dict[GroupId, GroupQueue]) -> dict[int, OpenCall]:
    """Find groups whose next calls are queued behind each other's, and so can never start.

    Return, for each rank in the cycle, the call that its stream stands in.
    """
    ring = {group for group in queues if group in _groups_ahead(queues, group)}
    found: dict[int, OpenCall] = {}
    for group in sorted(ring):
        heads = queues[group].heads
        held_back = frozenset(entry.rank for entry in heads if _obstacles(entry))
        for entry in heads:
            if entry.rank not in held_back:
                found[entry.rank] = OpenCall(entry, held_back, queues[group].paired_count + 1)
    return found


def _obstacles(entry: Entry) -> list[Entry]:
    return [earlier for earlier in entry.after if not earlier.paired]


def _groups_ahead(queues: dict[GroupId, GroupQueue], group: GroupId) -> set[GroupId]:
    """Return the groups whose next collective must complete before this group's can start."""
    ahead: set[GroupId] = set()
    pending = [group]
    while pending:
        heads = queues[pending.pop()].heads
        found = {earlier.call.group for head in heads for earlier in _obstacles(head)} - ahead
        ahead |= found
        pending += found
    return ahead


def _needed_first(queues: dict[GroupId, GroupQueue], group: GroupId) -> Iterator[int]:
    """Yield the ranks that have yet to make a call which is queued ahead of this group's."""
    for ahead in _groups_ahead(queues, group):
        yield from (rank for rank, entries in queues[ahead].by_rank.items() if not entries)
