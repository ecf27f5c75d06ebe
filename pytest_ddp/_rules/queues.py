"""Pairing collectives: the nth call of each member of a group belongs with the others' nth.

A backend such as NCCL only queues a call, on a stream where it starts once the earlier ones have
completed. So calls are paired only when they could all start, and two groups that ranks use in
opposite orders never pair up.
"""

from collections import deque

from pytest_ddp._rules.agreement import compare
from pytest_ddp._rules.entries import Entry, Mismatch
from pytest_ddp.trace.calls import GroupId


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

    def mismatch(self) -> Mismatch | None:
        """Compare the next calls of the members that have arrived, without waiting for the rest."""
        heads = self.heads
        return compare(heads, self.paired_count + 1) if len(heads) > 1 else None
