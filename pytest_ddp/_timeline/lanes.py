"""Turning one rank's events into the items of its lane."""

import functools
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from pytest_ddp._common.errors import is_peer_loss
from pytest_ddp._common.stacks import Frame, short_place
from pytest_ddp._common.text import first_line
from pytest_ddp._rules import explanation
from pytest_ddp._rules.agreement import Entry
from pytest_ddp._rules.races import VERBS
from pytest_ddp._rules.recording import Collector, Ending, Recording, sequence_of
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import Call, Model

Kind = Literal[
    "collective", "send", "recv", "wait", "step", "file", "fault", "finished", "failed", "stopped"
]  # fmt: skip
_MOST_FRAMES = 12
_HELD = "paused here to force this order"


class Caption(NamedTuple):
    """What many items may have in common."""

    kind: Kind
    label: str
    #: The user's line, as a report shows it, and with its whole path where that is known.
    place: str = ""
    site: Frame | None = None
    #: Names and values, for whoever selects the item.
    facts: tuple[tuple[str, str], ...] = ()


@dataclass(eq=False, slots=True)
class Item:
    """One thing that one rank did."""

    rank: int
    #: In nanoseconds since the epoch.
    time: float
    description: Caption
    #: Equal for the calls of different ranks that meet, with the ranks that must make one.
    meeting: Hashable = None
    needs: tuple[int, ...] = ()
    #: The nanoseconds for which it was seen to be waited for.
    waited: float = 0.0
    #: What only this item has to say, such as the number of a step or an error.
    note: str = ""
    is_marked: bool = False


def lanes_of(recording: Recording) -> dict[int, list[Item]]:
    """Return each rank's items, in order. The last says how the rank has ended."""
    lanes = {}
    unobserved = Collector(max(recording.endings, default=-1) + 1)
    log = recording.log if recording.log.events else unobserved
    for rank, (own, dropped) in enumerate(zip(log.events, log.dropped, strict=True)):
        blamed = {serial for caller, serial in recording.blamed_calls if caller == rank}
        lanes[rank] = _Lane(rank, own, dropped, blamed).finish(recording.endings.get(rank))
    _describe_call.cache_clear()
    return lanes


class _Lane:
    """Reads one rank's events."""

    def __init__(
        self, rank: int, own: list[events.Event], dropped: Counter[Hashable], blamed: set[int]
    ) -> None:
        self._rank, self._blamed = rank, blamed
        self._items: list[Item] = []
        self._calls: dict[int, Item] = {}
        self._async_serials: set[int] = set()
        #: For each thread, when each of its open waits began, and the items that show it.
        self._waits: dict[int, list[tuple[int, list[Item]]]] = {}
        self._held: Item | None = None
        #: The item of the latest optimizer step, and those that a later update has replaced.
        self._step: Item | None = None
        self._replaced: set[Item] = set()
        self._ended_at, self._counts = math.inf, dropped.copy()
        self._sources = {e.serial: e.source for e in own if isinstance(e, events.MessagePassed)}
        self._refused = {e.serial for e in own if isinstance(e, events.CallRefused)}
        for event in own:
            self._read(event)

    def finish(self, ending: Ending | None) -> list[Item]:
        if self._held is not None:
            self._held.note, self._held.time = f"{_HELD}, and never let go", math.inf
        if ending is not None:
            ending = self._as_stopped(ending) if ending.status == "stopped" else ending
            last = self._items[-1].time if self._items else math.inf
            at = ending.at * 1e9 or (self._ended_at if math.isfinite(self._ended_at) else last)
            at = math.inf if ending.status == "stopped" else at
            facts = (("message", ending.text),) if ending.status == "failed" else ()
            label, place = first_line(ending.text, 120), short_place(ending.place)
            kind: Kind = ending.status  # type: ignore[assignment]
            description = Caption(kind, label, place, ending.place, facts)
            self._items.append(Item(self._rank, at, description, is_marked=ending.is_first_cause))
        return [item for item in self._items if item not in self._replaced]

    def _as_stopped(self, ending: Ending) -> Ending:
        """How a rank was stopped, and what its calls then raised, says nothing of the fault."""
        for item in self._calls.values():
            item.note = "" if is_peer_loss(RuntimeError(item.note)) else item.note
        if ending.text.endswith("on being stopped") and math.isfinite(self._ended_at):
            return ending._replace(status="finished", text="finished")  # It was only exiting.
        return ending._replace(text="stopped, since the test had failed", place=None)

    def _read(self, event: events.Event) -> None:
        if isinstance(event, events.CallBegan):
            self._add_call(event)
        elif isinstance(event, events.WaitBegan):
            self._begin_wait(event)
        elif isinstance(event, events.WaitEnded) and self._waits.get(event.thread):
            began, items = self._waits[event.thread].pop()
            for item in items:
                item.waited += event.time - began
        elif isinstance(event, events.CallFailed) and event.serial in self._calls:
            self._calls[event.serial].note = f"raised {event.error}"
        elif isinstance(event, events.OptimizerStepped):
            self._add_step(event)
        elif isinstance(event, events.FaultInjected):
            self._add(event, Caption("fault", f"injected {event.kind}"))
        elif isinstance(event, events.FileAccessed):
            self._add_access(event)
        elif isinstance(event, events.AccessResumed) and self._held is not None:
            held, self._held = self._held, None
            held.waited, held.time, held.note = event.time - held.time, event.time, _HELD
        elif isinstance(event, events.RequestEnded):
            self._ended_at, self._step = event.time, None  # The next request counts afresh.

    def _add(self, event: events.Event, description: Caption) -> Item:
        self._ended_at = math.inf
        self._items.append(Item(self._rank, event.time, description))
        return self._items[-1]

    def _add_step(self, event: events.OptimizerStepped) -> None:
        """Several optimizers may share a step. It is shown once, where the last of them updates."""
        if self._step is not None and self._step.note == str(event.number):
            self._replaced.add(self._step)
        self._step = self._add(event, Caption("step", "optimizer step", event.place))
        self._step.note = str(event.number)

    def _add_access(self, event: events.FileAccessed) -> None:
        """One item stands for a line's many reads, or writes, of one file."""
        if event.kind != "write" and event.path.endswith(".py") and not event.stops:
            return  # An import, or the writing of a traceback.
        description = _describe_access(event)
        if event.stops or not self._items or self._items[-1].description != description:
            item = self._add(event, description)
            if event.stops:
                item.is_marked, self._held = True, item

    def _add_call(self, event: events.CallBegan) -> None:
        call = event.call
        item = self._calls[event.serial] = self._add(
            event, _describe_call(call, event.tag, event.model)
        )
        item.is_marked = event.serial in self._blamed
        if call.is_async:
            self._async_serials.add(event.serial)
        if event.serial in self._refused:
            item.note = "refused by torch"
            return
        source = self._sources.get(event.serial)
        sequence = sequence_of(self._rank, event, source)
        self._counts[sequence] += 1
        item.meeting, item.needs = (sequence, self._counts[sequence]), call.group.members
        if call.is_point_to_point:
            peer = source if call.peer is None else call.peer
            item.needs = () if peer is None else (self._rank, peer)

    def _begin_wait(self, event: events.WaitBegan) -> None:
        """The wait for an async call is an item of its own, if other things have come between."""
        items = [self._calls[serial] for serial in event.serials if serial in self._calls]
        if items and items[-1] is not self._items[-1] and self._async_serials & {*event.serials}:
            call = items[0].description
            items = [self._add(event, call._replace(kind="wait", label=f"waits for {call.label}"))]
        self._waits.setdefault(event.thread, []).append((event.time, items))


@functools.cache
def _describe_call(call: Call, tag: int, model: Model | None) -> Caption:
    label = explanation.call_with_arguments(Entry(0, 0, 0, call, tag, model, 0, 0))
    stack = "\n".join(
        f"{short_place(frame)} in {frame.function}" for frame in call.stack[-_MOST_FRAMES:]
    )
    facts = {
        "tensors": explanation.tensors_of(call),
        "group": explanation.group_name(call.group),
        "model": model.name if model else "",
        "stack": stack,
    }
    kind: Kind = "send" if call.kind == "send" else "recv" if call.kind == "recv" else "collective"
    return Caption(kind, label, call.place, call.site, tuple((k, v) for k, v in facts.items() if v))


def _describe_access(event: events.FileAccessed) -> Caption:
    name, old_name = (PurePosixPath(path).name for path in (event.path, event.source))
    label = f"renames {old_name} to {name}" if event.source else f"{VERBS[event.kind]} {name}"
    facts = ("path", event.path), ("file existed", "yes" if event.existed else "no")
    return Caption(
        "file", label, event.place, Frame(*event.users_line) if event.users_line else None, facts
    )
