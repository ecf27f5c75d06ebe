"""Looking at a process's threads ten times a second, from a thread of the observer's own."""

import threading
from threading import get_native_id
from types import FrameType
from typing import NamedTuple

from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import stdlib
from pytest_ddp._probe import scheduler
from pytest_ddp._probe.threads import MadeCall, ThreadNotes, Threads
from pytest_ddp._probe.waits import Waits
from pytest_ddp.trace.events import Activity, ThreadSample, ThreadsSampled
from pytest_ddp.trace.journal import JournalWriter, now

#: The seconds between two looks, and between two while a stopped thread waits for the verdict.
_INTERVAL, _HURRIED_INTERVAL = 0.1, 0.025
#: Gloo's socket thread wakes every 10 ms even if there is nothing to do (`tcp::Loop::run`).
_ALWAYS_AWAKE = "gloo_tcp_loop"
#: In torch 2.6 that thread has no name of its own, and is known by the arguments of its poll.
_ITS_POLL = 64, 10


class _Look(NamedTuple):
    """One look at a thread. Two are equal if it has not moved in between."""

    #: The frame and the instruction that it is at.
    position: tuple[int, int]
    #: The call whose operator it is in, and the time at which its innermost wait began.
    calling: int
    waiting_since: int


class Sampler:
    """Writes `ThreadsSampled` while a request runs, and afterwards while other threads live on."""

    def __init__(self, journal: JournalWriter, threads: Threads, waits: Waits) -> None:
        self._journal = journal
        self._threads = threads
        self._waits = waits
        #: Held while a sample is written, so that none shows a main thread after its request's end.
        self._lock = threading.Lock()
        self._in_request = True
        self._interval = _INTERVAL
        self._has_others = False
        self._looks: dict[int, _Look] = {}
        self._schedules: dict[int, scheduler.Schedule | None] = {}
        self._socket_threads: set[int] = set()

    def start(self) -> None:
        threading.Thread(target=self._run, name="pytest-ddp sampler", daemon=True).start()

    def begin_request(self, *, hurried: bool) -> None:
        self._in_request = True
        self._interval = _HURRIED_INTERVAL if hurried else _INTERVAL

    def end_request(self) -> None:
        """Buffer a sample of the threads that live on, so that one comes with the request's end."""
        with self._lock:
            self._in_request = False
            others = self._threads.others().values()
            self._has_others = bool(others)
            if others:
                samples = (_sample_of(thread, "running") for thread in others)
                self._journal.add(ThreadsSampled(now(), tuple(samples)))

    def _run(self) -> None:
        while True:
            time.sleep(self._interval)
            if self._in_request or self._has_others:
                with self._lock:
                    self._journal.write(self._sample())

    def _sample(self) -> ThreadsSampled:
        began, threads = now(), self._threads
        watched = threads.others()
        self._has_others = bool(watched)
        if self._in_request:
            watched[threads.main_ident] = threads.main
        earlier, self._schedules = self._schedules, self._read_schedules()
        asleep = {
            native_id
            for native_id, schedule in self._schedules.items()
            if schedule is not None and schedule.sleeping and schedule == earlier.get(native_id)
        }
        frames, looks, self._looks = stdlib.thread_frames(), self._looks, {}
        samples = []
        for ident, thread in watched.items():
            if (frame := frames.get(ident)) is not None:
                self._looks[ident] = _look_at(thread, frame)
                unmoved = self._looks[ident] == looks.get(ident)
                native_id = thread.id or threads.main_native_id
                # Where the kernel does not say, a thread that has not moved passes for asleep.
                sleeps = native_id in asleep or self._schedules.get(native_id) is None
                sample = self._judge(thread, frame, unmoved=unmoved, sleeps=sleeps)
                schedule = self._schedules.get(native_id)
                runnable = not schedule.sleeping if schedule else not unmoved
                samples.append(
                    sample._replace(runs_a_job=stdlib.runs_a_job(frame), is_runnable=runnable)
                )
            else:  # It is starting, or ending.
                samples.append(_sample_of(thread, "running"))
        quiet = bool(asleep) and asleep == self._schedules.keys()
        return ThreadsSampled(began, tuple(samples), quiet)

    def _read_schedules(self) -> dict[int, scheduler.Schedule | None]:
        """Ask the kernel about each thread whose running could mean progress."""
        ignored = {get_native_id(), *stdlib.harmless_thread_ids()} - {self._threads.main_native_id}
        found = {tid: scheduler.read_schedule(tid) for tid in scheduler.list_threads()}
        self._socket_threads = {tid for tid in found if self._is_socket_thread(tid, found[tid])}
        return {tid: found[tid] for tid in found.keys() - ignored - self._socket_threads}

    def _is_socket_thread(self, native_id: int, schedule: scheduler.Schedule | None) -> bool:
        if schedule is None:
            return False
        if schedule.name == _ALWAYS_AWAKE or native_id in self._socket_threads:
            return True
        has_woken = schedule != self._schedules.get(native_id)
        return has_woken and schedule.sleeping and scheduler.read_poll(native_id) == _ITS_POLL

    def _judge(
        self, thread: ThreadNotes, frame: FrameType, *, unmoved: bool, sleeps: bool
    ) -> ThreadSample:
        """Say what a thread is doing, given whether it has moved and whether it has run."""
        if not unmoved:
            return _sample_of(thread, "running")
        lock = scheduler.read_lock_wait(thread.id or self._threads.main_native_id)
        if lock is None and stdlib.is_idle_event_loop(frame):
            lock = scheduler.LockWait(None)
        sample = _sample_of(thread, "spinning" if not sleeps else "locked" if lock else "asleep")
        if waits := thread.waits[-1:]:
            return sample._replace(gives_up_in=_gives_up_in(*waits[0]))
        calling = thread.calling
        if calling is not None and calling[2].may_block:
            return _in_native_wait(sample, (calling,))._replace(inside_call=True)
        if sleeps and (calls := self._waits.native_calls(thread, frame)):
            return _in_native_wait(sample, calls)
        return sample._replace(gives_up_in=lock.seconds_left if lock else None)


def _sample_of(thread: ThreadNotes, activity: Activity) -> ThreadSample:
    return ThreadSample(thread.id, thread.name, activity, started_in=thread.started_in)


def _look_at(thread: ThreadNotes, frame: FrameType) -> _Look:
    calling, waits = thread.calling, thread.waits[-1:]
    return _Look(
        (id(frame), frame.f_lasti), calling[0] if calling else 0, waits[0][1] if waits else 0
    )


def _in_native_wait(sample: ThreadSample, calls: tuple[MadeCall, ...]) -> ThreadSample:
    return sample._replace(
        native_waits=tuple(serial for serial, _, _ in calls),
        gives_up_in=_gives_up_in(calls[-1:], calls[-1][1], None),
    )


def _gives_up_in(calls: tuple[MadeCall, ...], began: int, timeout: float | None) -> float | None:
    """Return the seconds until the first timeout, of the wait or of one of its calls."""
    limits = [site.time_allowed() for _, _, site in calls]
    if timeout is not None and all(site.is_point_to_point for _, _, site in calls):
        limits = []  # Gloo's `waitSend` and `waitRecv` take it in place of the group's.
    known = [limit for limit in (timeout, *limits) if limit is not None]
    return min(known) - (now() - began) / 1e9 if known else None
