"""Working out what each rank stands still for, from its waits and its latest sample."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from pytest_ddp._rules.entries import Entry, OpenCall, RankRecord
from pytest_ddp.trace.events import MAIN_THREAD, ThreadSample

#: A timeout that is further off than this, in seconds, is a safety net and not part of the test.
LONGEST_EXPECTED_TIMEOUT = 60.0
#: A wait that has outlasted its timeout by this many seconds is not bound by it after all.
_TIMEOUT_SLACK = 5.0


@dataclass(frozen=True)
class ThreadState:
    """What one thread needs before it can go on."""

    sample: ThreadSample
    #: "waiting" for `calls`; "idle" until another thread wakes it; or "free" to go on by itself.
    kind: Literal["waiting", "idle", "free"]
    calls: tuple[OpenCall, ...] = ()
    #: The wait is in native code, and is known only by where the thread sleeps.
    inferred: bool = False


@dataclass
class RankState:
    """What one rank's threads are doing."""

    rank: int
    record: RankRecord
    #: Its calls that have no match, by serial.
    open_calls: dict[int, OpenCall]
    #: None once the rank has finished its step, or before it has been sampled.
    main: ThreadState | None = None
    others: list[ThreadState] = field(default_factory=list)
    #: The serials of calls that a thread waits for with a timeout that will soon end the wait.
    expiring: set[int] = field(default_factory=set)

    @property
    def is_quiet(self) -> bool:
        return self.record.sample is not None and self.record.sample.quiet

    def calls_holding_a_stream(self) -> list[OpenCall]:
        """Return the main thread's queued calls in which it would be waiting on Gloo."""

        def holds(entry: Entry) -> bool:
            return entry.holds_stream and not (entry.call.thread_name or entry.closed)

        return [call for call in self.open_calls.values() if holds(call.entry)]

    def works_for_the_step(self, thread: ThreadState) -> bool:
        """Say whether a thread was started in this step, or is running a job of a pool."""
        return thread.sample.started_in == self.record.step or thread.sample.runs_a_job

    def may_serve(self, users: Collection[str]) -> bool:
        """Say whether a thread is at work whose like has used a group, and so may use it too.

        `users` are the names of the threads that have, on any rank. An asynchronous checkpoint
        starts a new thread for each save, so names are compared without their numbers.
        """
        working = {_without_numbers(one.sample.name) for one in self.others if one.kind == "free"}
        return any(name and _without_numbers(name) in working for name in users)


def rank_state(
    rank: int, record: RankRecord, open_calls: Collection[OpenCall], time_left: float
) -> RankState:
    """Judge each thread by the latest sample. The test has `time_left` seconds."""
    own = {call.entry.serial: call for call in open_calls if call.entry.rank == rank}
    state = RankState(rank, record, own)
    for sample in record.sample.threads if record.sample else ():
        thread = _thread_state(state, sample, min(time_left, LONGEST_EXPECTED_TIMEOUT))
        if sample.thread == MAIN_THREAD:
            state.main = thread
        else:
            state.others.append(thread)
    return state


def rank_state_after_failure(
    rank: int, record: RankRecord, open_calls: Collection[OpenCall]
) -> RankState:
    """Like `rank_state`, but take a wait that has begun for one that lasts.

    That is no proof of a fault. It serves once the test has failed anyway.
    """
    state = rank_state(rank, record, open_calls, time_left=0)
    waits = record.waits.get(MAIN_THREAD)
    queued = [call.entry.serial for call in state.calls_holding_a_stream()]
    if serials := [*(waits[-1].serials if waits else ()), *queued]:
        state.main = _waiting(state, ThreadSample(MAIN_THREAD, "", "asleep"), serials)
    return state


def _thread_state(state: RankState, sample: ThreadSample, horizon: float) -> ThreadState:
    waits = state.record.waits.get(sample.thread)
    wait = waits[-1] if waits else None
    assert state.record.sample is not None
    if sample.activity == "running" or (wait and wait.time > state.record.sample.time):
        return ThreadState(sample, "free")
    if sample.gives_up_in is not None and -_TIMEOUT_SLACK < sample.gives_up_in < horizon:
        state.expiring.update(wait.serials if wait else sample.native_waits)
        return ThreadState(sample, "free")
    if wait and (wait.inside_call or sample.activity != "spinning"):
        return _waiting(state, sample, wait.serials)
    if sample.native_waits:
        return _waiting(state, sample, sample.native_waits, inferred=not sample.inside_call)
    return ThreadState(sample, "idle" if sample.activity == "locked" else "free")


def _waiting(
    state: RankState, sample: ThreadSample, serials: Collection[int], *, inferred: bool = False
) -> ThreadState:
    """A thread whose calls all have their match is about to go on."""
    calls = tuple(state.open_calls[serial] for serial in serials if serial in state.open_calls)
    return ThreadState(sample, "waiting" if calls else "free", calls, inferred)


def _without_numbers(name: str) -> str:
    return "".join(letter for letter in name if not letter.isdigit())
