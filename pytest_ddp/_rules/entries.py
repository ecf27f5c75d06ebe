"""What the analysis keeps of each call, and of each rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_ddp.trace.calls import Call, GroupId, Model
from pytest_ddp.trace.events import ThreadsSampled, WaitBegan, WorkMisused


@dataclass(eq=False, slots=True)
class Entry:
    """One call by one rank. The first fields are those of its `CallBegan`."""

    time: int
    thread: int
    serial: int
    call: Call
    tag: int
    model: Model | None
    rank: int
    step: int
    #: Every rank that it needs has made the matching call.
    paired: bool = False
    #: It has raised, or its timeout has passed. It may still be paired, but it need not be.
    closed: bool = False
    #: The first line of what it raised.
    error: str = ""
    #: The time from which it could no longer complete.
    failed_at: int | None = None
    #: When a send or a recv was seen to have completed.
    completed_at: int | None = None
    #: For a recv, the rank whose message it takes; None while that may be any.
    source: int | None = None
    #: On a backend that queues, the earlier calls that must complete before this one starts.
    after: tuple["Entry", ...] = ()
    #: On a backend that queues, a stream of its rank can go on only once it has completed.
    holds_stream: bool = False
    #: It is a recv whose send is queued, and `after` also holds what that send stands behind.
    has_send: bool = False

    def obstacles(self) -> tuple["Entry", ...]:
        """Return the earlier calls that still keep this one from completing."""
        return tuple(earlier for earlier in self.after if not earlier.paired)


class OpenCall(NamedTuple):
    """A call that has no match yet."""

    entry: Entry
    #: The ranks that have yet to make a call before this one can complete.
    missing: frozenset[int]
    #: Its number among the test's collectives on its group; 0 for send and recv.
    position: int = 0

    @property
    def needs_all(self) -> bool:
        """False for a recv from any source, where one of the missing ranks would do."""
        call = self.entry.call
        return not (call.kind == "recv" and call.peer is None)


class Mismatch(NamedTuple):
    """Paired calls that differ, or that have tensors which the backend misreads."""

    entries: dict[int, Entry]
    #: What they differ in: "collective", "model", "gradients", "reduce op", "root", "dtype",
    #: "shape", or one of those in `strides`.
    aspect: str
    position: int = 0


@dataclass
class RankRecord:
    """What one rank's journal has told so far."""

    step: int = 0
    #: When it last ended a step.
    ended_at: int = 0
    #: By serial, the calls whose operator has not returned, which may yet be refused.
    begun: dict[int, Entry] = field(default_factory=dict)
    #: By serial, the calls that were made and have no match.
    unpaired: dict[int, Entry] = field(default_factory=dict)
    #: By thread, the waits that it is in, innermost last.
    waits: dict[int, list[WaitBegan]] = field(default_factory=dict)
    sample: ThreadsSampled | None = None
    #: How many samples it has written.
    sample_count: int = 0
    #: By stream, the calls that whatever is queued next has to wait for.
    streams: dict[int, list[Entry]] = field(default_factory=dict)

    #: The first misuse of each kind, for each line.
    misuses: dict[tuple[str, str], WorkMisused] = field(default_factory=dict)

    # The rest is of the current test alone.
    last: Entry | None = None
    #: The threads that have used each group, with their names.
    users: dict[GroupId, dict[int, str]] = field(default_factory=dict)
    #: The forward passes of DDP models after which gradients were to be reduced.
    reductions_prepared: int = 0
