"""Working out which of a step's file accesses are put in order by collectives.

An access comes before another if a chain of calls leads from its thread to the other's. Each thread
has a vector clock, which counts in the times of events (Lamport, "Time, clocks, and the ordering of
events in a distributed system", 1978). Where the journal leaves doubt, as for async calls, no order
is assumed: that costs a run of the test, and never hides a race.
"""

import heapq
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import repeat

from pytest_ddp.trace.calls import Call
from pytest_ddp.trace.events import MAIN_THREAD, CallBegan, Event, FileAccessed

#: A rank, and one of its threads.
Actor = tuple[int, int]
#: For each actor, the time up to which all that it did is known to be over.
Clock = dict[Actor, int]

_FROM_ROOT, _TO_ROOT = ("broadcast", "scatter"), ("reduce", "gather")
#: These need not wait for the other members, and a send need not wait for its receiver.
_ORDER_NOTHING = ("init_process_group", "new_group", "send")


@dataclass(frozen=True, eq=False)
class Access:
    """A file access, with what is known to have come before it."""

    rank: int
    event: FileAccessed
    clock: Clock = field(default_factory=dict)

    @property
    def actor(self) -> Actor:
        return self.rank, self.event.thread

    def precedes(self, other: "Access") -> bool:
        """Say whether this access is over before the other begins, however fast each rank runs."""
        if self.actor == other.actor:
            return self.event.time < other.event.time
        return self.event.time <= other.clock.get(self.actor, 0)


def order_accesses(journals: Sequence[Sequence[Event]]) -> list[Access]:
    """Return the accesses among each rank's events of one step, in the order of their times."""
    clocks, accesses = _Clocks(), []
    by_rank = (zip(repeat(rank), events) for rank, events in enumerate(journals))
    for rank, event in heapq.merge(*by_rank, key=lambda pair: pair[1].time):
        if isinstance(event, CallBegan):
            clocks.enter_call(rank, event)
        elif isinstance(event, FileAccessed):
            accesses.append(Access(rank, event, clocks.at_access(rank, event)))
    return accesses


class _Clocks:
    """The clocks of all threads. A clock is replaced and never changed, so accesses share them."""

    def __init__(self) -> None:
        self._clocks: dict[Actor, Clock] = {}
        self._calls_made: Counter[Hashable] = Counter()
        #: For each set of calls that pair up, the clock with which each rank has entered it.
        self._entries: defaultdict[Hashable, dict[int, Clock]] = defaultdict(dict)
        #: The entries of a blocking call that the actor is in, and whose of them it waits for.
        self._waiting: dict[Actor, tuple[dict[int, Clock], Sequence[int]]] = {}
        #: The clock of each rank's main thread at each of its events, for threads that it starts.
        self._history: defaultdict[int, list[tuple[int, Clock]]] = defaultdict(list)

    def enter_call(self, rank: int, event: CallBegan) -> None:
        actor, call = (rank, event.thread), event.call
        clock = self._advance(actor, event.time)
        lane: Hashable = call.group
        if call.is_point_to_point:
            ends = (rank, call.peer) if call.kind == "send" else (call.peer, rank)
            lane = call.group, event.tag, ends
        self._calls_made[lane, rank] += 1
        entries = self._entries[lane, self._calls_made[lane, rank]]
        entries[rank] = {**clock, actor: event.time}
        self._waiting[actor] = entries, _awaited_ranks(rank, call)

    def at_access(self, rank: int, event: FileAccessed) -> Clock:
        actor = rank, event.thread
        if actor not in self._clocks and event.thread_age is not None:
            history = self._history[rank]
            began = event.time - event.thread_age
            earlier = bisect_right(history, began, key=lambda entry: entry[0])
            inherited = history[earlier - 1][1] if earlier else {}
            self._clocks[actor] = {**inherited, (rank, MAIN_THREAD): began}
        return self._advance(actor, event.time)

    def _advance(self, actor: Actor, time: int) -> Clock:
        """A thread that acts again has left the blocking call that it was in."""
        clock = self._clocks.get(actor, {})
        entries, ranks = self._waiting.pop(actor, ({}, ()))
        if learned := [entries[rank] for rank in ranks if rank in entries]:
            clock = dict(clock)
            for other in learned:
                clock.update({one: at for one, at in other.items() if at > clock.get(one, 0)})
            if actor[1] == MAIN_THREAD:
                self._history[actor[0]].append((time, clock))
        self._clocks[actor] = clock
        return clock


def _awaited_ranks(rank: int, call: Call) -> Sequence[int]:
    """Return the ranks that must have made their calls before this one returns."""
    only_queues = call.stream is not None and call.kind != "barrier" and "_object" not in call.via
    if call.is_async or only_queues or call.kind in _ORDER_NOTHING:
        return ()
    if call.kind in (*_FROM_ROOT, "recv"):
        return () if call.peer is None else (call.peer,)
    return () if call.kind in _TO_ROOT and call.peer != rank else call.group.members
