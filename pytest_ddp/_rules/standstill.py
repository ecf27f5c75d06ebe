"""Deciding when the other threads have gone as far as they can, while one is held at a file access.

A thread is blocked if it waits on an unmatched collective, sleeps on a lock, or polls for a file.
One that merely sleeps may yet go on, and is given time in proportion to an undisturbed run.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from pytest_ddp._common.clock import seconds as limit_clock
from pytest_ddp._rules.ledger import Ledger, RankRecord
from pytest_ddp._rules.races import Actor
from pytest_ddp.trace.events import (
    MAIN_THREAD,
    CallBegan,
    Event,
    FileAccessed,
    OptimizerStepped,
    ThreadSample,
)

#: A thread polls once it has repeated its own accesses this often in a row, for this many
#: nanoseconds. Code that gets on may look at a file a few times too, or often within a moment.
_POLLS, _POLLING_TIME = 3, 100_000_000
#: The most seconds of sleep that one look can show. After a longer gap, as when a busy machine has
#: stalled every process, nothing is known of the time in between.
_LONGEST_GAP = 0.1


def longest_stop(usual_seconds: float) -> float:
    """Return the seconds after which a stop ends, even if some thread is still running.

    On a busy machine a thread may take several times as long as it did, and start seconds late.
    """
    return 10 + 5 * usual_seconds


@dataclass
class _RecentAccesses:
    """One thread's accesses since anything else last happened in it."""

    seen: set[tuple[str, str]] = field(default_factory=set)
    repeats: int = 0
    first_repeat: int = 0
    polls: bool = False

    def add(self, event: FileAccessed) -> bool:
        """Take in an access, and say whether it is a new one."""
        is_new = (event.site, event.path) not in self.seen or event.kind == "write"
        self.seen.add((event.site, event.path))
        self.repeats = 0 if is_new else self.repeats + 1
        if self.repeats == 1:
            self.first_repeat = event.time
        self.polls = self.repeats >= _POLLS and event.time - self.first_repeat > _POLLING_TIME
        return is_new


class Standstill:
    """Follows the events of one request. `usual_seconds` is how long that takes undisturbed."""

    def __init__(self, usual_seconds: float, clock: Callable[[], float] = limit_clock) -> None:
        # No sleep that ends by itself outlasts a whole run. Twice that allows for random ones.
        self._patience, self._limit = 1 + 2 * usual_seconds, longest_stop(usual_seconds)
        self._clock = clock
        #: For each rank that has one, the access at which a thread has stopped.
        self.stopped: dict[int, FileAccessed] = {}
        self._recent: dict[Actor, _RecentAccesses] = {}
        self._has_moved = True
        self._sample_counts: list[int] = []
        self._began = self._last_look = self._napped = 0.0

    def see(self, rank: int, event: Event) -> None:
        if isinstance(event, FileAccessed):
            self._has_moved |= self._recent.setdefault((rank, event.thread), _RecentAccesses()).add(
                event
            )
            if event.stops:
                self.stopped[rank] = event
                self._begin_wait()
        elif isinstance(event, CallBegan | OptimizerStepped):
            self._has_moved = True
            actor = rank, event.thread if isinstance(event, CallBegan) else MAIN_THREAD
            if actor in self._recent:
                self._recent[actor] = _RecentAccesses()

    def note_going_on(self, rank: int) -> None:
        """Note that this rank's thread is told to go on, which may let the others do so too."""
        del self.stopped[rank]
        self._recent = {actor: _RecentAccesses() for actor in self._recent}
        self._begin_wait()

    def is_reached(self, ledger: Ledger, finished: Collection[int]) -> bool:
        """Say whether nothing more will happen, as far as can be told, while the stops last."""
        now, records = self._clock(), dict(enumerate(ledger.ranks))
        if self._has_moved:
            self._has_moved, self._sample_counts = False, [r.sample_count for r in ledger.ranks]
        live = {rank: record for rank, record in records.items() if rank not in finished}
        # A sample tells of the time since the one before, and all of that must be recent.
        is_current = all(r.sample_count >= self._sample_counts[n] + 2 for n, r in live.items())
        moving = [thread for rank in live for thread in self._moving(rank, live[rank])]
        if is_current and not any(thread.is_runnable for thread in moving):
            self._napped += min(now - self._last_look, _LONGEST_GAP)
        self._last_look = now
        is_over = self._napped > self._patience or now - self._began > self._limit
        return is_over or (is_current and not moving)

    def _begin_wait(self) -> None:
        self._has_moved, self._napped = True, 0.0
        self._began = self._last_look = self._clock()

    def _moving(self, rank: int, record: RankRecord) -> Iterator[ThreadSample]:
        """Yield the rank's threads that may yet get further."""
        threads = record.sample.threads if record.sample else ()
        stopped = self.stopped[rank].thread if rank in self.stopped else None
        main_needs_a_thread = stopped is None and any(
            main.activity == "locked" and not _awaited(record, main)
            for main in threads
            if main.thread == MAIN_THREAD
        )
        for thread in threads:
            recent = self._recent.get((rank, thread.thread))
            if thread.thread == stopped or (recent and recent.polls) or self._waits(record, thread):
                continue
            # Many libraries keep a thread that sleeps between its chores, and does not matter.
            matters = thread.thread == MAIN_THREAD or recent or thread.runs_a_job
            if matters or main_needs_a_thread or thread.activity in ("running", "spinning"):
                yield thread

    def _waits(self, record: RankRecord, thread: ThreadSample) -> bool:
        """Say whether only another thread, of any rank, can wake this one."""
        if thread.activity == "running":
            return False
        if serials := _awaited(record, thread):
            return not record.unpaired.keys().isdisjoint(serials)
        if thread.thread == MAIN_THREAD and _waits_for_its_gpu(record, thread):
            return True
        wakes_soon = thread.gives_up_in is not None and thread.gives_up_in < self._patience
        # The GIL and malloc have locks too, whose holder may be a thread that is starved of CPU.
        may_be_freed = thread.thread == MAIN_THREAD and not (record.sample and record.sample.quiet)
        return thread.activity == "locked" and not (wakes_soon or may_be_freed)


def _awaited(record: RankRecord, thread: ThreadSample) -> tuple[int, ...]:
    waits = record.waits.get(thread.thread)
    return waits[-1].serials if waits else thread.native_waits


def _waits_for_its_gpu(record: RankRecord, thread: ThreadSample) -> bool:
    """Say whether it stands still with a call queued in which it would be waiting on Gloo.

    Nothing records a wait such as `loss.item()`, in which a thread spins or sleeps.
    """
    queued = [entry for entry in record.unpaired.values() if entry.call.stream is not None]
    is_spinning = thread.activity == "spinning"
    return any(e.holds_stream or (is_spinning and not e.call.is_point_to_point) for e in queued)
