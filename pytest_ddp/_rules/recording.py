"""Keeping a test's latest events, from which a failure's timeline is drawn."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_ddp._common.stacks import Frame
from pytest_ddp.trace import events
from pytest_ddp.trace.events import CallBegan, Event

#: How many events of each rank are kept at least: for a report, and for a page. A page's are
#: shared out, if there are many ranks.
_FEW, _MANY, _MANY_IN_ALL = 200, 100_000, 1_000_000
_SHOWN = frozenset((
    CallBegan, events.CallFailed, events.CallRefused, events.FaultInjected, events.FileAccessed,
    events.MessagePassed, events.OptimizerStepped, events.RequestEnded, events.AccessResumed,
))  # fmt: skip
_WAITS = frozenset((events.WaitBegan, events.WaitEnded))


@dataclass
class RankLog:
    """One rank's events."""

    events: list[Event] = field(default_factory=list)
    #: How many calls of each `sequence_of` came before those, and were dropped.
    dropped: Counter[Hashable] = field(default_factory=Counter)


class Ending(NamedTuple):
    """How a rank ended a step."""

    #: "finished", "failed" or "stopped".
    status: str
    text: str
    place: Frame | None
    #: In seconds since the epoch; 0 if that is not known.
    at: float
    is_first_cause: bool


@dataclass(frozen=True)
class Recording:
    """What all ranks did in a test, up to the end of one step."""

    #: Empty if the ranks were not observed.
    logs: list[RankLog]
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


class EventLog:
    """The `RankLog` of each rank of a group, in bounded memory."""

    def __init__(self, world_size: int, *, is_full: bool) -> None:
        self._logs = [RankLog() for _ in range(world_size)]
        self._kinds = _SHOWN | _WAITS if is_full else _SHOWN
        self._limit = min(_MANY, _MANY_IN_ALL // world_size) if is_full else _FEW

    def tap(self, rank: int, news: Iterable[Event]) -> Iterator[Event]:
        """Pass a rank's next events on, and keep those that a timeline shows."""
        log, kinds, most = self._logs[rank], self._kinds, 2 * self._limit
        for event in news:
            if type(event) in kinds:
                log.events.append(event)
                if len(log.events) > most:
                    calls = (one for one in log.events[: self._limit] if type(one) is CallBegan)
                    log.dropped.update(sequence_of(rank, call) for call in calls)
                    del log.events[: self._limit]
            yield event

    def clear(self) -> None:
        self._logs = [RankLog() for _ in self._logs]

    def copy(self) -> list[RankLog]:
        return [RankLog(log.events[:], log.dropped.copy()) for log in self._logs]
