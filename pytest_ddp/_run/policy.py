"""When and how the ranks of a group are stopped, so that they can still tear their fixtures down.

When a rank fails, the others get a moment to fail too, so that equal failures can be reported
together. Then they are interrupted, and their connections are cut. One that does not answer even so
is killed. After a skip only the connections are cut, since a rank that goes on may yet fail, and
that failure would win. No cut frees a rank that waits on NCCL: it is interrupted once it is stuck.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Protocol

from pytest_ddp._common.clock import seconds as limit_clock
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.replies import ChoiceWanted, Failing, RankOutcome
from pytest_ddp._protocol.requests import AbortQueues, Choices, Interrupt
from pytest_ddp._protocol.verdict import is_decisive
from pytest_ddp._run.supervisor import Deadline, Supervisor, WatchedRanks

#: Seconds from the first failure until the other ranks are interrupted.
FAILURE_GRACE = 0.5
#: Seconds from a skip until the connections of the ranks that have answered are cut.
DEPARTURE_GRACE = 0.1
#: Seconds from the interrupt until a rank is killed; longer if it is writing its report.
KILL_GRACE, REPORT_GRACE = 1.0, 30.0

#: Gives a rank the next choices of a Hypothesis example.
AnswerDraw = Callable[[ChoiceWanted], Choices]


class Action(Enum):
    """What the controller can do to the ranks of a request."""

    #: Cut the connections of the ranks that have answered, which wakes any that wait for them.
    CUT_ANSWERED = auto()
    INTERRUPT = auto()
    TIME_OUT = auto()


class Evidence(Protocol):
    """What is known of the ranks that have not answered. Finding out may take some work."""

    def has_diagnosis(self) -> bool: ...

    def all_are_stuck(self) -> bool: ...

    def may_need_answered(self) -> bool: ...


class WaitPolicy:
    """Says what is due, and touches no process. If `hurried`, nobody will read the report."""

    def __init__(self, *, hurried: bool, clock: Callable[[], float] = limit_clock) -> None:
        self._hurried = hurried
        self._clock = clock
        self._failed_at: float | None = None
        self._departed_at: float | None = None
        self._interrupted_at: float | None = None

    @property
    def has_interrupted(self) -> bool:
        return self._interrupted_at is not None

    @property
    def is_in_a_hurry(self) -> bool:
        return self._hurried and self._is_troubled

    def note_failure(self) -> None:
        """A rank has failed in a way that settles the verdict."""
        if self._failed_at is None:
            self._failed_at = self._clock()

    def note_departure(self) -> None:
        """A rank has left the request early, as by a skip, and the others may still decide it."""
        if self._departed_at is None:
            self._departed_at = self._clock()

    def note_interrupt(self) -> None:
        self._interrupted_at = self._clock()

    def actions(self, deadline: Deadline, evidence: Evidence) -> Iterator[Action]:
        """Yield what is to be done now, while some ranks have not answered."""
        now = self._clock()
        if self.is_in_a_hurry and evidence.may_need_answered():
            yield Action.CUT_ANSWERED
        if self.has_interrupted:
            return
        if evidence.has_diagnosis() or (self._is_troubled and evidence.all_are_stuck()):
            yield Action.INTERRUPT
        elif self._failed_at is not None:
            if now - self._failed_at > FAILURE_GRACE:
                yield Action.INTERRUPT
        elif now > deadline.at:
            yield Action.TIME_OUT
        elif self._has_departed_before(now - DEPARTURE_GRACE) and evidence.may_need_answered():
            yield Action.CUT_ANSWERED

    def should_kill(self, *, is_reporting: bool) -> bool:
        """Say whether a rank has had long enough to answer the interrupt."""
        if self._interrupted_at is None:
            return False
        return self._clock() - self._interrupted_at > (REPORT_GRACE if is_reporting else KILL_GRACE)

    def _has_departed_before(self, moment: float) -> bool:
        return self._departed_at is not None and self._departed_at < moment

    @property
    def _is_troubled(self) -> bool:
        return self._failed_at is not None or self._departed_at is not None


class GroupSupervisor(Supervisor):
    """Waits until each rank has answered, and does to the ranks what the `WaitPolicy` says."""

    def __init__(
        self,
        watched: WatchedRanks,
        *,
        connected: bool,
        all_may_fail: bool,
        answer_draw: AnswerDraw | None,
        hurried: bool,
    ) -> None:
        """`all_may_fail` says that every rank has an xfail marker for any failure."""
        super().__init__(watched, connected=connected)
        self._all_may_fail, self._answer_draw = all_may_fail, answer_draw
        self._policy = WaitPolicy(hurried=hurried)
        self._reporting: set[int] = set()
        self._cut: set[int] = set()
        self._has_aborted = False

    def stop(self) -> None:
        """Interrupt the ranks that have not answered, and cut the connections of all."""
        if not self._is_stopping:
            self._is_stopping = True
            self._policy.note_interrupt()
            for process in self._pending.values():
                process.interrupts.send(Interrupt(self._request_id))
            self._cut_answered()
            self._abort_queues()

    def has_diagnosis(self) -> bool:
        return self._diagnosis is not None

    def all_are_stuck(self) -> bool:
        """Say whether no pending rank can go on without one that has answered."""
        pending, answered = self._pending.keys(), self._outcomes.keys()
        return self._monitor is not None and self._monitor.all_are_stuck(pending, answered)

    def may_need_answered(self) -> bool:
        """Say whether a pending rank may be waiting for one that has answered."""
        return self._monitor is None or self._monitor.may_need(self._outcomes.keys())

    @property
    def _is_in_a_hurry(self) -> bool:
        return self._policy.is_in_a_hurry

    def _receive(self, process: RankProcess, message: Message) -> None:
        if isinstance(message, Failing):
            self._reporting.add(process.rank)
        elif isinstance(message, ChoiceWanted):
            process.requests.send(self._answer_draw(message) if self._answer_draw else Choices([]))
        else:
            super()._receive(process, message)

    def _record(self, outcome: RankOutcome) -> None:
        super()._record(outcome)
        self._pending.pop(outcome.rank, None)
        if is_decisive(outcome, disconnected=self._disconnected, all_may_fail=self._all_may_fail):
            self._policy.note_failure()
        elif outcome.status != "passed" or self._disconnected:
            self._policy.note_departure()

    def _act(self, deadline: Deadline) -> None:
        for action in self._policy.actions(deadline, self):
            if action is Action.CUT_ANSWERED:
                is_news = len(self._cut) + len(self._pending) < len(self._ranks)
                self._cut_answered()
                if is_news and (self._monitor is None or not self._monitor.is_usable):
                    for process in self._pending.values():  # Nothing tells who is stuck.
                        process.interrupts.send(AbortQueues(self._request_id, sorted(self._cut)))
            elif action is Action.INTERRUPT:
                self.stop()
            else:
                self.time_out(deadline.seconds)
        for process in list(self._pending.values()):
            if self._policy.should_kill(is_reporting=process.rank in self._reporting):
                process.kill()
                self._record(RankOutcome(process.rank, "stopped", "killed, since it did not stop"))

    def _finish(self, deadline: Deadline) -> None:
        while self._examine(deadline):  # A thread may yet match a call that is open.
            self._read(self.tick)
        statuses = {outcome.status for outcome in self._outcomes.values()}
        has_ended_badly = self.has_diagnosis() or statuses - {"passed"}
        if has_ended_badly and (self._monitor is None or not self._monitor.is_settled):
            self._abort_queues()  # The teardown would stand behind a call that has no match.

    def _cut_answered(self) -> None:
        self._disconnected = True
        for process in self._ranks:
            if process.rank not in self._pending and process.rank not in self._cut:
                self._cut.add(process.rank)
                process.interrupts.send(Interrupt(self._request_id))

    def _abort_queues(self) -> None:
        if not self._has_aborted:
            self._has_aborted = True
            for process in self._ranks:
                process.interrupts.send(AbortQueues(self._request_id))
