"""What the observer keeps in memory about threads, and about calls that they may wait for."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_ddp._common.stacks import Frame
from pytest_ddp._probe.groups import KnownGroup
from pytest_ddp.trace.calls import TEST_SCOPE

#: How the caller will wait for a call:
#:   at_once  torch.distributed waits for its `Work` before it returns to the user
#:   work     the user gets the `Work`
#:   tensor   it is a functional collective, whose result goes to `wait_tensor`
#:   native   C++ made the call, and may wait for it in any way
Waiting = Literal["at_once", "work", "tensor", "native"]
#: A call, for as long as somebody may wait for it: its serial, its time and its site.
MadeCall = tuple[int, int, "CallSite"]
#: A wait that a thread is in: its calls, when it began, and the seconds of its own timeout.
OpenWait = tuple[tuple[MadeCall, ...], int, float | None]


@dataclass(eq=False, slots=True)
class ThreadNotes:
    """One thread. Only that thread changes its notes; the sampler reads them."""

    #: As events name it.
    id: int
    #: Empty for the main thread and for native ones.
    name: str = ""
    #: Started by C++, as autograd's and Gloo's threads are. It works for some other thread.
    native: bool = False
    scope: int = TEST_SCOPE
    #: The step in which it was started, and the user's line that did so.
    started_in: int = 0
    started_at: Frame | None = None
    #: The time at which it was started, if that was seen.
    started_when: int = 0
    #: The call whose operator it is in.
    calling: MadeCall | None = None
    #: A blocking call that has returned, and whose `Work` the thread is about to wait for.
    about_to_wait: MadeCall | None = None
    waits: list[OpenWait] = field(default_factory=list)


@dataclass(frozen=True, slots=True, eq=False)
class CallSite:
    """One line's call, with one set of arguments, in one thread."""

    #: The number of its `Call` in the journal.
    number: int
    thread: ThreadNotes
    group: KnownGroup
    #: The type of the device that its tensors are on.
    device: str = "cpu"
    #: The seconds of a timeout that was passed to this call; None for the group's own.
    timeout: float | None = None
    tag: int = 0
    waiting: Waiting = "work"
    is_point_to_point: bool = False
    is_recv: bool = False
    from_any_source: bool = False
    #: The call and its line, as a report names them.
    label: str = ""
    #: On a backend that queues, the stream that it joins, and whether that waits for it.
    stream: int | None = None
    holds_stream: bool = False
    #: As in its `Call`.
    async_site: str = ""

    @property
    def may_block(self) -> bool:
        """Whether its operator may wait for other ranks before it returns."""
        return self.group.backend(self.device).may_block

    def time_allowed(self) -> float | None:
        """Return the seconds after which the backend gives the call up, if it does."""
        if self.is_point_to_point and self.stream is None:
            return self.group.first_timeout  # Gloo's `set_timeout` reaches collectives alone.
        return self.timeout or self.group.timeout(self.device)
