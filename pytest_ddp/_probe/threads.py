"""This rank's threads: who started each, and which call it is making or waiting for."""

import functools
import threading
import weakref
from dataclasses import dataclass, field
from inspect import currentframe
from threading import get_ident, get_native_id
from typing import Literal

from pytest_ddp._common.stacks import Frame
from pytest_ddp._compat import stdlib
from pytest_ddp._probe import callers
from pytest_ddp._probe.groups import KnownGroup
from pytest_ddp.trace.calls import TEST_SCOPE
from pytest_ddp.trace.events import MAIN_THREAD
from pytest_ddp.trace.journal import now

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
    #: The request in which it was started, and the user's line that did so.
    started_in: int = 0
    started_at: Frame | None = None
    #: The time at which it was started, if that was seen.
    started_when: int = 0
    #: The call whose operator it is in.
    calling: MadeCall | None = None
    #: A blocking call that has returned, and whose `Work` the thread is about to wait for.
    about_to_wait: MadeCall | None = None
    waits: list[OpenWait] = field(default_factory=list)
    #: What stands for its latest batch of sends and recvs.
    batch: object = None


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
    #: The backend is NCCL, real or virtual.
    is_on_nccl: bool = False

    @property
    def may_block(self) -> bool:
        """Whether its operator may wait for other ranks before it returns."""
        return self.group.backend(self.device).may_block

    def time_allowed(self) -> float | None:
        """Return the seconds after which the backend gives the call up, if it does."""
        if self.is_point_to_point and self.stream is None:
            return self.group.first_timeout  # Gloo's `set_timeout` reaches collectives alone.
        return self.timeout or self.group.timeout(self.device)


class Threads:
    """The notes on all threads. A thread takes the scope of the one that started it."""

    def __init__(self) -> None:
        self.main = ThreadNotes(MAIN_THREAD)
        self.main_ident, self.main_native_id = get_ident(), get_native_id()
        #: The request that the process is in.
        self.request = 0
        self._python: weakref.WeakKeyDictionary[threading.Thread, ThreadNotes]
        self._python = weakref.WeakKeyDictionary()
        self._native: dict[int, ThreadNotes] = {}

    def follow_starts(self) -> None:
        """From now on, note in which request and scope each thread is started."""
        original = threading.Thread.start

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            parent = self.current()
            site = parent.started_at or callers.site_of(currentframe())
            notes = ThreadNotes(-1, thread.name, False, parent.scope, self.request, site, now())
            self._python.setdefault(thread, notes)
            original(thread)

        threading.Thread.start = start  # type: ignore[method-assign, assignment]

    def current(self) -> ThreadNotes:
        """Return the notes on the calling thread."""
        ident = get_ident()
        if ident == self.main_ident:
            return self.main
        if thread := stdlib.python_thread(ident):
            return self.notes_on(thread)
        notes = self._native.get(ident)
        if notes is None or notes.id != get_native_id():  # An ended thread's ident is used again.
            notes = self._native[ident] = ThreadNotes(get_native_id(), native=True)
        return notes

    def notes_on(self, thread: threading.Thread) -> ThreadNotes:
        """Return the notes on a thread that Python has started."""
        notes = self._python.get(thread)
        if notes is None:
            notes = self._python[thread] = ThreadNotes(-1, thread.name)
        notes.id = thread.native_id or notes.id
        return notes

    def others(self) -> dict[int, ThreadNotes]:
        """Return, by ident, the threads besides the main one that may make a call."""
        found = {
            thread.ident: self.notes_on(thread)
            for thread in stdlib.users_threads()
            if thread.ident is not None and thread.ident != self.main_ident
        }
        busy = {
            ident: notes
            for ident, notes in list(self._native.items())
            if notes.waits or notes.calling
        }
        return busy | found
