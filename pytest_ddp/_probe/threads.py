"""Keeping track of a process's threads, and of who started each."""

import functools
import threading
import weakref
from inspect import currentframe
from threading import get_ident, get_native_id

from pytest_ddp._compat import stdlib
from pytest_ddp._probe import callers
from pytest_ddp._probe.notes import ThreadNotes
from pytest_ddp.trace.events import MAIN_THREAD
from pytest_ddp.trace.journal import now


class Threads:
    """The notes on all threads. A thread takes the scope of the one that started it."""

    def __init__(self) -> None:
        self.main = ThreadNotes(MAIN_THREAD)
        self.main_ident, self.main_native_id = get_ident(), get_native_id()
        #: The step that the process is in.
        self.step = 0
        self._python: weakref.WeakKeyDictionary[threading.Thread, ThreadNotes]
        self._python = weakref.WeakKeyDictionary()
        self._native: dict[int, ThreadNotes] = {}

    def follow_starts(self) -> None:
        """From now on, note in which step and scope each thread is started."""
        original = threading.Thread.start

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            parent = self.current()
            site = parent.started_at or callers.site_of(currentframe())
            notes = ThreadNotes(-1, thread.name, False, parent.scope, self.step, site, now())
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
        busy = {ident: one for ident, one in list(self._native.items()) if one.waits or one.calling}
        return busy | found
