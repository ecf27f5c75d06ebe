"""Keeping the events that come home from the ranks: for rules, for steering and for a timeline."""

import copy
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, get_args

from pytest_ddp._common.stacks import Frame
from pytest_ddp.trace import Trace, events
from pytest_ddp.trace.calls import Call
from pytest_ddp.trace.events import CallBegan, Event

_WAITS = frozenset((events.WaitBegan, events.WaitEnded))
#: Only the diagnosis needs the others, and they are most of a journal.
_FOR_RULES = frozenset(get_args(Event)) - _WAITS - {
    events.CallReturned, events.StreamWaits, events.ThreadsSampled, events.BackwardBegan,
}  # fmt: skip
_FOR_TIMELINES = frozenset((
    CallBegan, events.CallFailed, events.CallRefused, events.FaultInjected, events.FileAccessed,
    events.MessagePassed, events.OptimizerStepped, events.RequestEnded, events.AccessResumed,
))  # fmt: skip
#: How many events of each rank a timeline has at least. A report shows eight rows, and every test
#: pays for these. A page has as many as a browser opens in seconds, shared out among many ranks.
_IN_A_REPORT, _ON_A_PAGE, _ON_A_PAGE_IN_ALL = 200, 100_000, 1_000_000


class Collector:
    """Keeps each rank's events of some `kinds`, while they pass on to the diagnosis.

    With a `limit` it keeps that many of a rank's latest events, and up to as many again. Without
    `all_calls` it keeps only the first call from each line, which is all that our own rules read.
    """

    def __init__(
        self,
        world_size: int,
        kinds: frozenset[type] = _FOR_RULES,
        *,
        limit: int = sys.maxsize,
        all_calls: bool = True,
    ) -> None:
        self.all_calls, self._kinds, self._limit = all_calls, kinds, limit
        self.events: list[list[Event]] = [[] for _ in range(world_size)]
        #: For each rank, how many calls of each `sequence_of` were dropped to keep to the limit.
        self.dropped: list[Counter[Hashable]] = [Counter() for _ in range(world_size)]
        self._seen: set[Call] = set()

    @classmethod
    def for_timeline(cls, world_size: int, *, is_for_page: bool) -> "Collector":
        if not is_for_page:
            return cls(world_size, _FOR_TIMELINES, limit=_IN_A_REPORT)
        limit = min(_ON_A_PAGE, _ON_A_PAGE_IN_ALL // world_size)
        return cls(world_size, _FOR_TIMELINES | _WAITS, limit=limit)

    def trace(self) -> Trace:
        """Return a trace of the events. Its ranks' `events` go on growing as more are kept."""
        return Trace(self.events)

    def tap(self, rank: int, news: Iterable[Event]) -> Iterator[Event]:
        """Pass a rank's next events on, and keep those that are wanted."""
        kept, kinds, most = self.events[rank], self._kinds, 2 * self._limit
        for event in news:
            if type(event) in kinds and self._is_wanted(event):
                kept.append(event)
                if len(kept) > most:
                    calls = (old for old in kept[: self._limit] if type(old) is CallBegan)
                    self.dropped[rank].update(sequence_of(rank, call) for call in calls)
                    del kept[: self._limit]
            yield event

    def clear(self) -> None:
        self.events = [[] for _ in self.events]
        self.dropped = [Counter() for _ in self.dropped]

    def copy(self) -> "Collector":
        twin = copy.copy(self)
        twin.events = [own.copy() for own in self.events]
        twin.dropped = [own.copy() for own in self.dropped]
        return twin

    def _is_wanted(self, event: Event) -> bool:
        if type(event) is events.ForwardBegan:  # Rules look only for a skipped backward pass.
            return event.repeats_without_backward and event.mode in ("train", "no_sync")
        if self.all_calls or type(event) is not CallBegan:
            return True
        is_new = event.call not in self._seen
        self._seen.add(event.call)
        return is_new


class Ending(NamedTuple):
    """How a rank ended a request."""

    #: "finished", "failed" or "stopped".
    status: str
    text: str
    place: Frame | None
    #: In seconds since the epoch; 0 if that is not known.
    at: float
    is_first_cause: bool


@dataclass(frozen=True)
class Recording:
    """What all ranks did in a test, up to the end of one request. A timeline is drawn from it."""

    #: It has no ranks if they were not observed.
    log: Collector
    endings: dict[int, Ending]
    #: The rank and the serial of each call that a diagnosis is about.
    blamed_calls: set[tuple[int, int]]
    has_failed: bool


def sequence_of(rank: int, event: CallBegan, source: int | None = None) -> Hashable:
    """Name the calls among which the nth of one rank meets the nth of another.

    `source` is the rank whose message a recv from any source has taken.
    """
    call = event.call
    if not call.is_point_to_point:
        return call.group
    peer = source if call.peer is None else call.peer
    return call.group, event.tag, (rank, peer) if call.kind == "send" else (peer, rank)
