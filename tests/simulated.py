"""Journals of ranks that do not exist, and a clock that moves only when it is told to."""

import itertools

from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import GroupId

WORLD = GroupId("default", 1, (0, 1, 2))


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Ranks:
    """Writes the events that real ranks would."""

    def __init__(self, size):
        self.unread = [[] for _ in range(size)]
        self._ledger = Ledger(size)
        self._times, self._serials = itertools.count(1), itertools.count(1)

    def write(self, rank, kind, *fields):
        self.unread[rank].append(kind(next(self._times), *fields))

    def read(self, rank):
        news, self.unread[rank] = self.unread[rank], []
        return news

    def ledger(self):
        """Return a ledger that has read all that was written so far."""
        for rank in range(len(self.unread)):
            self._ledger.apply(rank, self.read(rank))
        return self._ledger

    def call(self, rank, call, tag=0, model=None, thread=events.MAIN_THREAD):
        serial = next(self._serials)
        self.write(rank, events.CallBegan, thread, serial, call, tag, model)
        self.write(rank, events.CallReturned, serial)
        return serial

    def block_in(self, rank, call, **sample):
        """End the main thread's wait, if any; then make a call, and be seen asleep in it."""
        self.write(rank, events.WaitEnded, events.MAIN_THREAD)
        serial = self.call(rank, call)
        self.write(rank, events.WaitBegan, events.MAIN_THREAD, (serial,))
        self.sample(rank, "locked", **sample)
        return serial

    def sample(self, rank, activity, others=(), quiet=True, **fields):
        """Sample the main thread, unless `activity` is None, and these other threads."""
        main = [events.ThreadSample(events.MAIN_THREAD, "", activity, **fields)] if activity else []
        self.write(rank, events.ThreadsSampled, (*main, *others), quiet)

    def end_request(self, rank, others=()):
        self.write(rank, events.WaitEnded, events.MAIN_THREAD)
        if others:
            self.sample(rank, None, others)
        self.write(rank, events.RequestEnded)
