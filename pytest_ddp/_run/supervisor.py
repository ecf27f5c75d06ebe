"""The one loop that waits for ranks to carry out a request, whatever they do.

It reads their channels, notes deaths, has their journals examined, serves prompts and keeps the
time. A subclass is the policy for when and how ranks are stopped: `policy.GroupSupervisor` for
those that live on to run other tests, and `ScriptSupervisor` for a script's.
"""

import select
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pytest_ddp._common import clock, turns
from pytest_ddp._common.stacks import Frame
from pytest_ddp._common.text import describe_exit
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.debugging import PromptRefused
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.replies import PropertyReached, RankOutcome, Subtest
from pytest_ddp._protocol.requests import Request
from pytest_ddp._protocol.verdict import Verdict, merge
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._rules.recording import Collector, Ending, Recording
from pytest_ddp._run import silent_ranks
from pytest_ddp._run.journals import Journals
from pytest_ddp._run.monitor import CollectiveMonitor
from pytest_ddp._run.steering import Steering
from pytest_ddp.trace import Finding, Trace

#: Seconds between two reads of the journals while a rank may be held at a file access, and while
#: ranks are being stopped in a hurry.
_STEERED_TICK, _HURRIED_TICK = 0.01, 0.002

M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class Deadline:
    """A moment on the monotonic clock by which a request must be answered."""

    at: float
    #: The limit that the user set, for the report.
    seconds: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(clock.seconds() + seconds, seconds)


@dataclass(frozen=True)
class RequestResult:
    """The verdict on one request, with all that it was made from."""

    verdict: Verdict
    outcomes: list[RankOutcome]
    #: Connections between the ranks were cut on purpose.
    disconnected: bool = False
    subtests: list[Subtest] = field(default_factory=list)
    #: What else the ranks said, by rank.
    messages: dict[int, list[Message]] = field(default_factory=dict)
    #: What the ranks have done in the test so far.
    recording: Recording | None = None
    #: If checks were on, and the user's code has ended with this request, what they recorded.
    trace: Trace | None = None
    #: The position of each injected fault that has fired, with the rank.
    fired_faults: frozenset[tuple[int, int]] = frozenset()
    #: All that each check's rule has found in the trace, if it was run; accepted or not.
    findings: dict[str, list[Finding]] = field(default_factory=dict)

    def said(self, kind: type[M]) -> list[M]:
        """Return the other messages of this kind, in the order of the ranks."""
        by_rank = (self.messages[rank] for rank in sorted(self.messages))
        return [message for own in by_rank for message in own if isinstance(message, kind)]

    @property
    def is_healthy(self) -> bool:
        """Whether all ranks say that they can go on, and agree on the state of their groups."""
        healths = {outcome.health for outcome in self.outcomes}
        return len(healths) == 1 and None not in healths


def _refuse_prompts(ranks: Sequence[RankProcess], may_stop: bool) -> None:
    for process in ranks:
        while process.interrupts.drain():
            process.interrupts.inbox.popleft()
            process.interrupts.send(PromptRefused("a rank has no terminal for a debugger"))


@dataclass(frozen=True)
class Onlookers:
    """How the user follows running ranks. By default, nobody does."""

    show_output: Callable[[Sequence[RankProcess]], None] = lambda ranks: None
    #: It answers the ranks that ask for a debugger's prompt, and is told whether they may stop at
    #: one. If the user quits there, it returns the outcome that says so.
    serve_prompts: Callable[[Sequence[RankProcess], bool], RankOutcome | None] = _refuse_prompts
    #: All events are kept for a page, where otherwise only the last few are for the report.
    wants_timeline: bool = False


class WatchedRanks:
    """Processes that were started together, and what follows them from request to request."""

    def __init__(
        self, processes: Sequence[RankProcess], onlookers: Onlookers, *, check_collectives: bool
    ) -> None:
        self.processes, self.onlookers = processes, onlookers
        streams, for_page = [process.journal for process in processes], onlookers.wants_timeline
        self.journals = Journals(streams, with_waits=for_page)
        self.monitor: CollectiveMonitor | None = None
        if check_collectives:
            log = Collector.for_timeline(len(processes), is_for_page=for_page)
            self.monitor = CollectiveMonitor(self.journals.readers, log=log)


class Supervisor(ABC):
    """Takes ranks through one request. It needs `send`, then `wait`."""

    #: Seconds between two looks at the journals, the prompts and the clock.
    tick = 0.05

    def __init__(self, watched: WatchedRanks, *, connected: bool = True) -> None:
        """Unless the ranks are still `connected`, their calls are not diagnosed."""
        self._watched = watched
        # A rank that was lost in an earlier request has had its failure reported.
        self._ranks = [process for process in watched.processes if connected or process.alive]
        self._monitor = watched.monitor if connected else None
        #: The ranks that are still waited for.
        self._pending = {process.rank: process for process in self._ranks}
        self._request_id = 0
        #: What was sent with the request.
        self.watch: Watch | None = None
        self._has_stops = False
        #: Connections between the ranks have been cut on purpose.
        self._disconnected = not connected
        #: The pending ranks have been told to stop.
        self._is_stopping = False
        self._outcomes: dict[int, RankOutcome] = {}
        self._diagnosis: RankOutcome | None = None
        self._subtests: list[Subtest] = []
        self._messages: defaultdict[int, list[Message]] = defaultdict(list)
        self._notes: list[str] = []
        self._by_fd = {process.requests.fileno(): process for process in self._ranks}
        self._servers = {process.server.channel.fileno(): process.server for process in self._ranks}
        self._poller = select.poll()
        for fd in (*self._by_fd, *self._servers):
            self._poller.register(fd, select.POLLIN)

    def send(self, requests: Sequence[Request], request_id: int, steering: Steering | None) -> None:
        """Send each rank its request, with a `Watch` for what it must record besides its calls."""
        journals, self._request_id = self._watched.journals, request_id
        journals.begin_request(requests[0])
        watch = Watch() if journals.wants_files else None
        if self._monitor is not None:
            self._monitor.begin_request(requests[0], steering)
            if steering is not None:
                steering.begin_request(request_id, len(self._ranks))
                watch, self._has_stops = steering.watch, bool(steering.watch.stops)
        if self._watched.onlookers.wants_timeline:
            watch = replace(watch or Watch(), counts_steps=True)
        watch = self.watch = None if self._disconnected else watch
        for process in self._ranks:
            process.requests.send(replace(requests[process.rank], id=request_id, watch=watch))

    def wait(self, deadline: Deadline) -> RequestResult:
        """Wait until no rank is pending, and merge what has come of the request."""
        last_tick = clock.seconds()
        while self._pending:
            tick = _STEERED_TICK if self._has_stops else self.tick
            self._read(_HURRIED_TICK if self._is_in_a_hurry else tick)
            if self._monitor is not None:
                self._monitor.steer(self._ranks, self._outcomes)
            if self._pending and (self._is_in_a_hurry or clock.seconds() >= last_tick + self.tick):
                last_tick = clock.seconds()
                self._watched.onlookers.show_output(self._ranks)
                self._serve_prompts()
                self._examine(deadline)
                self._act(deadline)
        self._finish(deadline)
        return self._result()

    def time_out(self, seconds: float) -> None:
        """Fail every pending rank, with its stack, and stop them."""
        monitor = self._monitor
        if monitor is not None and (table := monitor.activity(self._outcomes.keys())):
            self._notes.append(f"\n{table}")
        awaited = monitor.awaited_calls() if monitor else None
        late, needed = list(self._pending.values()), monitor.needed_ranks() if monitor else ()
        for outcome in silent_ranks.timeout_outcomes(late, seconds, awaited, needed):
            self._outcomes[outcome.rank] = outcome
        self.stop()

    @abstractmethod
    def stop(self) -> None:
        """Stop the pending ranks now."""

    @abstractmethod
    def _act(self, deadline: Deadline) -> None:
        """Do what is due. It is called at each tick while some rank is pending."""

    @abstractmethod
    def _finish(self, deadline: Deadline) -> None:
        """Settle what is still in doubt, once no rank is pending."""

    @property
    def _is_in_a_hurry(self) -> bool:
        return False

    def _read(self, timeout: float) -> bool:
        """Take in what the ranks and their servers have said. Say whether there was anything."""
        ready = turns.poll(self._poller, timeout)
        for fd, _ in ready:
            if process := self._by_fd.get(fd):
                process.requests.pump()
                while process.requests.inbox:
                    self._receive(process, process.requests.inbox.popleft())
            else:
                self._servers[fd].pump()
            if (process.requests if process else self._servers[fd].channel).at_eof:
                self._poller.unregister(fd)
        for process in list(self._pending.values()):
            # What a rank said before it died comes first.
            if (code := process.child.code) is not None and not self._has_unread(process):
                self._note_exit(process, code)
        return bool(ready)

    def _has_unread(self, process: RankProcess) -> bool:
        return any(fd == process.requests.fileno() for fd, _ in self._poller.poll(0))

    def _receive(self, process: RankProcess, message: Message) -> None:
        if isinstance(message, RankOutcome):
            # One with no id is a rank's last word: it exits, or cannot go on.
            if message.request_id in (self._request_id, None):
                self._record(message)
        elif isinstance(message, Subtest):
            self._subtests.append(message)
        else:
            self._messages[process.rank].append(message)

    def _record(self, outcome: RankOutcome) -> None:
        self._outcomes.setdefault(outcome.rank, outcome)

    def _note_exit(self, process: RankProcess, code: int) -> None:
        del self._pending[process.rank]
        summary = describe_exit(code) if process.server.alive else process.server.loss
        if self._is_stopping:
            self._record(RankOutcome(process.rank, "stopped", f"{summary} on being stopped"))
        else:
            self._record(silent_ranks.crash_outcome(process, summary))

    def _serve_prompts(self) -> None:
        """If the user quits, that takes the place of a diagnosis, and so ends the request."""
        if quitting := self._watched.onlookers.serve_prompts(self._ranks, not self._is_stopping):
            self._diagnosis = quitting
            self.stop()

    def _examine(self, deadline: Deadline) -> bool:
        """Look for a fault in the journals, and say whether one is still in doubt."""
        if self._watched.monitor is None:
            self._watched.journals.drain()
        if self._monitor is None or self._diagnosis:
            return False
        if self._disconnected or self._is_stopping:
            # What ranks do now proves nothing. But a cut does not free one that waits on NCCL, so
            # it must still be seen to be stuck.
            self._monitor.catch_up(self._outcomes)
            return False
        self._diagnosis = self._monitor.examine(self._outcomes, deadline.at - clock.seconds())
        return self._monitor.is_undecided

    def _result(self) -> RequestResult:
        outcomes = [self._outcomes[rank] for rank in sorted(self._outcomes)]
        verdict = merge(outcomes, disconnected=self._disconnected, diagnosis=self._diagnosis)
        verdict.notes.extend(self._notes)
        journals, monitor = self._watched.journals, self._watched.monitor
        recording = _recording(monitor, verdict, outcomes)
        messages = (message for own in self._messages.values() for message in own)
        is_paused = any(isinstance(message, PropertyReached) for message in messages)
        trace = None if is_paused else journals.end_request(monitor)
        return RequestResult(
            verdict,
            outcomes,
            self._disconnected,
            self._subtests,
            self._messages,
            recording,
            trace,
            frozenset(journals.fired_faults),
        )


def _recording(
    monitor: CollectiveMonitor | None, verdict: Verdict, outcomes: Sequence[RankOutcome]
) -> Recording:
    """Take a copy of what the ranks have done so far, with how each has ended the request."""
    first = verdict.causes[0] if verdict.status == "failed" else None
    endings = {}
    for outcome in outcomes:
        is_bystander = outcome.status == "stopped" or outcome.peer_lost
        status = (
            "stopped" if is_bystander else "failed" if outcome.status == "failed" else "finished"
        )
        text = (
            "lost the connection to a peer" if outcome.peer_lost else outcome.summary or "finished"
        )
        place = Frame(outcome.path, outcome.line, "") if outcome.path else None
        is_cause = (
            first is not None
            and first.outcome.origin != "diagnosis"
            and outcome.rank in first.ranks
        )
        endings[outcome.rank] = Ending(status, text, place, outcome.at, is_cause)
    logs = monitor.logs(read_first=first is not None) if monitor else Collector(0)
    calls = {(rank, serial) for rank, serial in first.outcome.calls} if first else set()
    return Recording(logs, endings, calls, has_failed=first is not None)
