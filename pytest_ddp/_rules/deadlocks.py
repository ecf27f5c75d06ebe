"""Deciding, from the ledger, whether the ranks can never go on.

That every rank waits proves nothing: one may be slow to wake. What does prove a fault is a call
that needs a rank which has finished, or a ring of ranks that need each other. Where the proof has a
gap, as when another thread could still make the missing call, the fault carries `Doubt`s, and
counts only if it stands for a long time.

The file first works out what each thread is blocked on (`RankState`), then who waits for whom
(`_WaitGraph`). Last come the sends and recvs that hang although they have their match.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_ddp._rules.agreement import CallMismatch, Entry, OpenCall
from pytest_ddp._rules.ledger import Ledger, RankRecord
from pytest_ddp.trace.calls import TEST_SCOPE
from pytest_ddp.trace.events import MAIN_THREAD, ThreadSample, WaitBegan, WorkMisused

#: A timeout that is further off than this, in seconds, is a safety net and not part of the test.
#: Tests that mean to hit one use a few seconds, and torch's defaults are 10 and 30 minutes.
LONGEST_EXPECTED_TIMEOUT = 60.0
#: A wait that has outlasted its timeout by this many seconds is not bound by it after all.
#: A starved thread can be a second or two late in noticing that its time is up.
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
    #: None once the rank has finished its request, or before it has been sampled.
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

    def works_for_the_request(self, thread: ThreadState) -> bool:
        """Say whether a thread was started in this request, or is running a job of a pool."""
        return thread.sample.started_in == self.record.request or thread.sample.runs_a_job

    def may_serve(self, users: Collection[str]) -> bool:
        """Say whether a busy thread might use a group, since a similar thread has.

        `users` are the names of the threads that have, on any rank. An asynchronous checkpoint
        starts a new thread for each save, so names are compared without their numbers.
        """
        working = {_without_numbers(t.sample.name) for t in self.others if t.kind == "free"}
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
    return re.sub(r"\d", "", name)


class Doubt(NamedTuple):
    """A way in which a rank might yet go on.

    thread    another thread, of this `name`, could make the missing call or wake the main one
    busy      the rank seems to wait in native code, but a thread of its process is running
    unseen    the rank stands still with calls open, but was not seen to wait for them
    running   the rank has not begun to wait for its call
    """

    rank: int
    kind: Literal["thread", "busy", "unseen", "running"]
    name: str = ""


@dataclass(frozen=True)
class Abandoned:
    """A call that needs ranks which have finished."""

    call: OpenCall
    #: Those ranks.
    absent: frozenset[int]
    #: Whether the caller waits for it, or has only started it.
    awaited: bool
    doubts: tuple[Doubt, ...] = field(default=(), compare=False)

    @property
    def waits(self) -> dict[int, OpenCall]:
        return {self.call.entry.rank: self.call}


@dataclass(frozen=True)
class Cycle:
    """Ranks that wait for each other."""

    #: What each rank of the ring, or behind it, waits for.
    waits: dict[int, OpenCall]
    doubts: tuple[Doubt, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Due:
    """Which calls must have their match by the end of a request, even if nobody waits for them."""

    #: Those that the main thread has made in this request.
    main_threads: bool = False
    #: After a teardown, all but those whose scope is at most this, and so lives on.
    kept_scope: int | None = None

    def covers(self, entry: Entry, request: int) -> bool:
        """Say whether this call, of a rank that is in `request`, is due."""
        if entry.closed:
            return False
        if self.kept_scope is not None:
            return entry.call.scope == TEST_SCOPE or entry.call.scope > self.kept_scope
        return self.main_threads and entry.request == request and not entry.call.thread_name


def diagnose(
    ledger: Ledger, finished: Collection[int], due: Due, time_left: float
) -> Abandoned | Cycle | None:
    """Return the best-founded reason why some call can never complete, if there is one.

    The main threads of the `finished` ranks will make no further call in this request.
    """
    if not ledger.usable or not (calls := ledger.open_calls()):
        return None
    if ring := ledger.stream_cycle():
        return Cycle(ring)
    states = [
        rank_state(rank, record, calls, time_left) for rank, record in enumerate(ledger.ranks)
    ]
    graph = _WaitGraph(states, finished)
    faults = [*graph.stuck_waits(), *graph.overdue(calls, due)]
    return min(faults, key=lambda fault: bool(fault.doubts), default=None)


def diagnose_after_errors(
    ledger: Ledger, finished: Collection[int], raised: Mapping[int, Entry]
) -> Abandoned | Cycle | None:
    """Return the fault that made these ranks' calls raise, as a timeout of their own does."""
    states = _states_after_failure(ledger)
    for rank, entry in raised.items():
        if call := states[rank].open_calls.get(entry.serial):
            states[rank].main = ThreadState(
                ThreadSample(MAIN_THREAD, "", "asleep"), "waiting", (call,)
            )
    faults = _WaitGraph(states, finished).stuck_waits()
    return next((fault for fault in faults if not fault.doubts), None)


def stuck_ranks(ledger: Ledger, finished: Collection[int]) -> Collection[int]:
    """Return the ranks that seem to wait, in the end, for a finished rank or for each other."""
    return _WaitGraph(_states_after_failure(ledger), finished).blocked(despite_doubts=True).keys()


def awaited_calls(ledger: Ledger) -> dict[int, OpenCall]:
    """Return the call without a match that each rank seems to wait for."""
    everyone = range(len(ledger.ranks))
    graph = _WaitGraph(_states_after_failure(ledger), ())
    stalls = {rank: graph.stall(rank, everyone) for rank in everyone}
    return {rank: stall.call for rank, stall in stalls.items() if stall}


def _states_after_failure(ledger: Ledger) -> list[RankState]:
    calls = ledger.open_calls() if ledger.usable else []
    return [
        rank_state_after_failure(rank, record, calls) for rank, record in enumerate(ledger.ranks)
    ]


class _Stall(NamedTuple):
    """The call that keeps a rank's main thread from going on, and any doubt that it does."""

    call: OpenCall
    doubts: tuple[Doubt, ...] = ()


class _WaitGraph:
    """Who waits for whom. Throughout, `stopped` are the ranks taken to make no further call."""

    def __init__(self, states: list[RankState], finished: Collection[int]) -> None:
        self._states = states
        self._finished = frozenset(finished)

    def stuck_waits(self) -> Iterator[Abandoned | Cycle]:
        """Yield a fault for each rank that waits for a finished one, or else the cycle."""
        blocked = self.blocked(despite_doubts=True)
        stopped = self._finished | blocked.keys()
        direct = [stall for stall in blocked.values() if self._is_held(stall.call, self._finished)]
        for stall in direct:
            yield self._abandoned(stall.call, stopped, stall.doubts, awaited=True)
        if not direct and (certain := self.blocked(despite_doubts=False)):
            yield Cycle({rank: stall.call for rank, stall in certain.items()})
        elif not direct and blocked:
            needed = {rank for stall in blocked.values() for rank in stall.call.missing} & stopped
            doubts = [doubt for stall in blocked.values() for doubt in stall.doubts]
            doubts += [doubt for rank in sorted(needed) for doubt in self._threads(rank, stopped)]
            waits = {rank: stall.call for rank, stall in blocked.items()}
            yield Cycle(waits, tuple(dict.fromkeys(doubts)))

    def overdue(self, calls: list[OpenCall], due: Due) -> Iterator[Abandoned]:
        """Yield a fault for each rank's first call that is due and needs a finished rank."""
        reported = set()
        for call in calls if self._finished else ():
            state = self._states[call.entry.rank]
            if state.rank in reported or not self._is_held(call, self._finished):
                continue
            if fault := self._overdue(state, call, due):
                reported.add(state.rank)
                yield fault

    def blocked(self, *, despite_doubts: bool) -> dict[int, _Stall]:
        """Suppose that every rank is stuck, then free those that a free rank could serve."""
        stopped = set(range(len(self._states)))
        while True:
            stalls = {rank: self.stall(rank, stopped) for rank in sorted(stopped - self._finished)}
            freed = {rank for rank, stall in stalls.items() if stall is None}
            if not despite_doubts:
                freed |= {rank for rank, stall in stalls.items() if stall and stall.doubts}
                freed |= {rank for rank in stopped if self._threads(rank, stopped)}
            if not freed:
                return {rank: stall for rank, stall in stalls.items() if stall}
            stopped -= freed

    def stall(self, rank: int, stopped: Collection[int]) -> _Stall | None:
        """Return what holds this rank's main thread up for as long as the `stopped` ranks are."""
        state = self._states[rank]
        if (main := state.main) is None:
            return None
        busy = () if state.is_quiet else (Doubt(rank, "busy"),)
        if main.kind == "waiting":
            call = self._held_call(main, stopped)
            return _Stall(call, busy if main.inferred else ()) if call else None
        if main.kind == "idle" and (call := self._held_through_thread(state, stopped)):
            return _Stall(call, self._threads(rank, stopped) or busy)
        calls = _perhaps_awaited(state, main)
        if calls and all(self._is_held(call, stopped) for call in calls):
            return _Stall(calls[0], (Doubt(rank, "unseen"),))
        return None

    def _held_through_thread(self, state: RankState, stopped: Collection[int]) -> OpenCall | None:
        """An idle main thread waits for another. If those that work for it are stuck, so is it."""
        held = [self._held_call(thread, stopped) for thread in state.others]
        for thread, call in zip(state.others, held, strict=True):
            if call is None and thread.kind != "idle" and state.works_for_the_request(thread):
                return None
        return min(filter(None, held), key=lambda call: call.entry.time, default=None)

    def _overdue(self, state: RankState, call: OpenCall, due: Due) -> Abandoned | None:
        entry, request = call.entry, state.record.request
        if state.rank in self._finished:
            fault = self._abandoned(call, self._finished, (), awaited=False)
            # Before the teardown, a thread that makes the match may be waiting for just that.
            in_time = fault.doubts and due.kept_scope is None
            return fault if due.covers(entry, request) and not in_time else None
        caller = next(
            (other for other in state.others if other.sample.thread == entry.thread), None
        )
        by_new_thread = (
            due.main_threads and caller is not None and caller.sample.started_in == request
        )
        if not (due.covers(entry, request) or (by_new_thread and not entry.closed)):
            return None
        if entry.serial in state.expiring:
            return None
        # Its caller may yet wait for it with a timeout. On a stream there is no such way out.
        doubts = (Doubt(state.rank, "running"),) if entry.call.stream is None else ()
        awaited = entry.call.stream is not None or (caller is not None and call in caller.calls)
        return self._abandoned(call, self._finished, doubts, awaited=awaited)

    def _abandoned(
        self, call: OpenCall, stopped: Collection[int], doubts: tuple[Doubt, ...], *, awaited: bool
    ) -> Abandoned:
        absent = call.missing & self._finished
        threads = [self._threads(rank, stopped) for rank in sorted(absent)]
        if all(threads) or not call.needs_all:
            doubts += tuple(doubt for own in threads for doubt in own)
        return Abandoned(call, absent, awaited, doubts)

    def _threads(self, rank: int, stopped: Collection[int]) -> tuple[Doubt, ...]:
        """Return a doubt for each of the rank's other threads that is not stuck in a call."""
        others = self._states[rank].others
        active = (thread for thread in others if self._held_call(thread, stopped) is None)
        return tuple(Doubt(rank, "thread", thread.sample.name) for thread in active)

    def _held_call(self, thread: ThreadState, stopped: Collection[int]) -> OpenCall | None:
        return next((call for call in thread.calls if self._is_held(call, stopped)), None)

    def _is_held(self, call: OpenCall, stopped: Collection[int]) -> bool:
        group = call.entry.call.group
        users = [
            name for state in self._states for name in state.record.users.get(group, {}).values()
        ]
        silent = (r in stopped and not self._states[r].may_serve(users) for r in call.missing)
        return any(silent) if call.needs_all else all(silent)


def _perhaps_awaited(state: RankState, main: ThreadState) -> list[OpenCall]:
    """Return the calls of which one may be what the main thread waits for, though unseen.

    If all threads sleep on locks, only a backend's thread can wake one. And a wait for the GPU, as
    in `tensor.item()`, looks like any other native function that does not return.
    """
    calls = [call for call in state.open_calls.values() if not call.entry.closed]
    if main.kind == "idle" and state.is_quiet and all(t.kind == "idle" for t in state.others):
        return calls
    if main.sample.activity != "running" and (holding := state.calls_holding_a_stream()):
        return holding[:1]
    queued = [call for call in calls if call.entry.call.stream is not None]
    if main.sample.activity == "spinning":
        return queued
    callers = {call.entry.thread for call in queued}
    may_wake_it = (
        thread.sample.activity == "running" or state.works_for_the_request(thread)
        for thread in state.others
        if thread.kind == "free"
        and not (thread.sample.activity == "spinning" and thread.sample.thread in callers)
    )
    return queued if main.kind == "idle" and not any(may_wake_it) else []


@dataclass(frozen=True)
class MisusedWork:
    """A send or a recv that has its match, and still never completes.

    To drop a `Work` without waiting for it does no harm if its message has passed by then. So that
    alone is no fault, unless the message had no time to.
    """

    rank: int
    misuse: WorkMisused
    #: A rank and its wait that does not end. That counts only once it has lasted.
    stalled: tuple[int, WaitBegan] | None = None


def lost_message(ledger: Ledger) -> MisusedWork | None:
    """Find a recv that was cancelled as soon as it was posted, and to which a message was sent."""
    for rank, misuse in ledger.misuses():
        if misuse.how == "never kept":
            unmatched = {(call.entry.rank, call.entry.serial) for call in ledger.open_calls()}
            if (rank, misuse.serial) not in unmatched:
                return MisusedWork(rank, misuse)
    return None


def stall_after_misuse(ledger: Ledger) -> MisusedWork | None:
    """Find a thread that sleeps in a wait whose calls have their match, after any misuse."""
    if misuses := ledger.misuses():
        for rank, record in enumerate(ledger.ranks):
            if wait := _wait_for_paired_calls(record):
                culprit, misuse = max(misuses, key=lambda pair: pair[1].how == "waited twice")
                return MisusedWork(culprit, misuse, (rank, wait))
    return None


def _wait_for_paired_calls(record: RankRecord) -> WaitBegan | None:
    if record.sample is None or not record.sample.quiet:
        return None
    waits = (stack[-1] for stack in record.waits.values())
    return next((wait for wait in waits if record.unpaired.keys().isdisjoint(wait.serials)), None)


Fault = CallMismatch | Abandoned | Cycle | MisusedWork


def entries_of(fault: Fault) -> dict[int, Entry]:
    """Return each rank's call that is at fault."""
    if isinstance(fault, Abandoned | Cycle):
        return {rank: call.entry for rank, call in sorted(fault.waits.items())}
    return fault.entries if isinstance(fault, CallMismatch) else {}
