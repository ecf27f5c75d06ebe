"""Noticing when the `Work` of a send or a recv is used in a way that Gloo does not survive.

Gloo cancels such a call when its `Work` is freed, and a second `wait()` for it never returns. In
both cases the call has its match, so pairing alone would show nothing wrong.
"""

import weakref
from inspect import currentframe
from types import FrameType

import torch.distributed as dist

from pytest_ddp._probe import callers
from pytest_ddp._probe.notes import MadeCall
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now

#: A frame's id, and the line that it is at.
_Line = tuple[int, int]


class MessageHandles:
    """Follows each `Work` of a send or a recv that Python holds."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._unwaited: weakref.WeakKeyDictionary[dist.Work, weakref.finalize]  # type: ignore[type-arg]
        self._unwaited = weakref.WeakKeyDictionary()
        self._completed: weakref.WeakKeyDictionary[dist.Work, MadeCall]
        self._completed = weakref.WeakKeyDictionary()
        self._latest_serial = 0

    def follow(self, work: dist.Work, call: MadeCall) -> None:
        """Begin to follow a `Work` that is being returned to its caller."""
        self._latest_serial = call[0]
        line = _users_line(currentframe())
        self._unwaited[work] = finalizer = weakref.finalize(work, self._dropped, call, line)
        finalizer.atexit = False

    def note_wait(self, work: dist.Work) -> None:
        """Note that a wait begins. However that ends, the `Work` may be dropped afterwards."""
        if finalizer := self._unwaited.pop(work, None):
            finalizer.detach()

    def note_completion(self, work: dist.Work, call: MadeCall) -> None:
        self._completed[work] = call

    def waited_again(self, work: dist.Work) -> MadeCall | None:
        """If a wait for this `Work` has returned before, record the misuse and return its call."""
        if call := self._completed.get(work):
            self._journal.add(events.WorkMisused(now(), call[0], "waited twice", call[2].label))
        return call

    def _dropped(self, call: MadeCall, line: _Line | None) -> None:
        serial, _, site = call
        at_once = serial == self._latest_serial and line and line == _users_line(currentframe())
        how: events.Misuse = "never kept" if at_once and site.is_recv else "dropped"
        self._journal.add(events.WorkMisused(now(), serial, how, site.label))


def _users_line(frame: FrameType | None) -> _Line | None:
    while frame and callers.owner_of(frame.f_code.co_filename) is not callers.Owner.USER:
        frame = frame.f_back
    return (id(frame), frame.f_lineno) if frame else None
