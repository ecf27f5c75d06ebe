"""Waiting for every rank to answer one request, whatever the ranks do.

When a rank fails, the others get a moment to fail too, so that equal failures can be folded.
Then they are released: their connections are cut and their test is interrupted. One that does
not answer even so is killed. After a skip only the connections are cut, since a rank that goes
on may yet fail, and that failure would win.
"""

import select
import signal
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic, sleep, time

from pytest_ddp._common import stacks
from pytest_ddp._common.text import describe_exit
from pytest_ddp._controller.monitor import CollectiveMonitor
from pytest_ddp._process.rank_process import RankProcess
from pytest_ddp._protocol.messages import (
    Choices,
    Draw,
    Failing,
    Interrupt,
    Message,
    Outcome,
    Subtest,
)
from pytest_ddp._protocol.streams import STACK_SIGNAL
from pytest_ddp._protocol.verdict import is_decisive

_TICK = 0.05
_HURRIED_TICK = 0.002
_FOLD_GRACE = 0.5
_CUT_GRACE = 0.1
_KILL_GRACE = 1.0
_REPORT_GRACE = 30.0
_STACK_TIMEOUT = 1.0


@dataclass(frozen=True)
class Deadline:
    at: float
    #: The limit that the user set, for the report.
    seconds: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(monotonic() + seconds, seconds)


@dataclass
class Answers:
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    subtests: list[Subtest] = field(default_factory=list)
    #: Connections between the ranks were cut, or a rank is gone.
    disturbed: bool = False
    diagnosis: Outcome | None = None
    #: After a timeout, the table of what the ranks were doing.
    activity: str = ""
    #: What else the ranks said, by rank.
    asides: defaultdict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class Attendance:
    """What the controller does while it waits."""

    on_tick: Callable[[], None] = lambda: None
    deal: Callable[[Draw], Choices] = lambda draw: Choices([])
    #: Free waiting ranks at once, without learning where they stood: the report is not shown.
    hurried: bool = False


class StepWaiter:
    """Watches one step."""

    def __init__(
        self,
        ranks: Sequence[RankProcess],
        step: int,
        doctor: CollectiveMonitor | None,
        attendance: Attendance,
        *,
        disturbed: bool,
    ) -> None:
        self._ranks = ranks
        self._step = step
        self._doctor = doctor
        self._attendance = attendance
        self.answers = Answers(disturbed=disturbed)
        self._pending = {process.rank: process for process in ranks}
        self._reporting: set[int] = set()
        self._cut: set[int] = set()
        self._failed_at: float | None = None
        self._left_at: float | None = None
        self._released_at: float | None = None
        self._readers = {process.requests.fileno(): process for process in ranks}
        self._launchers = {process.launcher.channel.fileno(): process.launcher for process in ranks}
        self._poller = select.poll()
        for fd in (*self._readers, *self._launchers):
            self._poller.register(fd, select.POLLIN)

    def wait(self, deadline: Deadline) -> Answers:
        last_tick = monotonic()
        while self._pending:
            self._read(_HURRIED_TICK if self._in_a_hurry else _TICK)
            now = monotonic()
            if self._pending and (self._in_a_hurry or now >= last_tick + _TICK):
                last_tick = now
                self._attendance.on_tick()
                self._examine()
                self._act(now, deadline)
        self._examine()
        return self.answers

    def release(self) -> None:
        if self._released_at is None:
            self._released_at = monotonic()
            for process in self._pending.values():
                process.interrupts.send(Interrupt(self._step))
            self._cut_finished()

    def time_out(self, seconds: float) -> None:
        """Fail every rank that has not answered, with its stack."""
        late = list(self._pending.values())
        if self._doctor is not None:
            self.answers.activity = self._doctor.activity(self.answers.outcomes.keys())
        for process in late:
            process.signal(STACK_SIGNAL)
        give_up = monotonic() + _STACK_TIMEOUT
        while monotonic() < give_up and not all(p.stacks.unread() for p in late):
            sleep(0.01)
        sleep(_TICK)  # A dump is written a frame at a time.
        for process in late:
            summary = f"timed out after {seconds:g} s"
            self.answers.outcomes[process.rank] = _fatal(process, summary, "Timeout")
        self.release()

    @property
    def _in_a_hurry(self) -> bool:
        return self._attendance.hurried and bool(self._failed_at or self._left_at)

    def _read(self, timeout: float) -> None:
        for fd, _ in self._poller.poll(timeout * 1000):
            if fd in self._readers:
                self._read_rank(self._readers[fd])
            else:
                self._launchers[fd].pump()
                if not self._launchers[fd].alive:
                    self._poller.unregister(fd)
        for process in [p for p in self._pending.values() if p.child.code is not None]:
            self._bury(process)

    def _read_rank(self, process: RankProcess) -> None:
        channel = process.requests
        channel.pump()
        if channel.at_eof:
            self._poller.unregister(channel)
        while channel.inbox:
            message = channel.inbox.popleft()
            if isinstance(message, Outcome):
                self._record(message)
            elif isinstance(message, Subtest):
                self.answers.subtests.append(message)
            elif isinstance(message, Failing):
                self._reporting.add(process.rank)
            elif isinstance(message, Draw):
                channel.send(self._attendance.deal(message))
            else:
                self.answers.asides[process.rank].append(message)

    def _bury(self, process: RankProcess) -> None:
        fd = process.requests.fileno()
        if any(ready == fd for ready, _ in self._poller.poll(0)):
            return  # Its last words come first.
        assert process.child.code is not None
        launcher = process.launcher
        summary = describe_exit(process.child.code) if launcher.alive else launcher.loss
        if self._released_at is None:
            self._record(_fatal(process, summary, "Crash"))
        else:
            self._record(Outcome(process.rank, "stopped", f"{summary} on being stopped"))

    def _record(self, outcome: Outcome) -> None:
        self._pending.pop(outcome.rank, None)
        self.answers.outcomes.setdefault(outcome.rank, outcome)
        if is_decisive(outcome, disturbed=self.answers.disturbed):
            self._failed_at = self._failed_at or monotonic()
        elif outcome.status != "passed" or self.answers.disturbed:
            self._left_at = self._left_at or monotonic()

    def _act(self, now: float, deadline: Deadline) -> None:
        if self._in_a_hurry and self._is_missed():
            self._cut_finished()
        if self._released_at is not None:
            self._kill_stragglers(now - self._released_at)
        elif self.answers.diagnosis or ((self._failed_at or self._left_at) and self._all_stuck()):
            self.release()
        elif self._failed_at is not None:
            if now - self._failed_at > _FOLD_GRACE:
                self.release()
        elif now > deadline.at:
            self.time_out(deadline.seconds)
        elif self._left_at is not None and now - self._left_at > _CUT_GRACE and self._is_missed():
            self._cut_finished()

    def _examine(self) -> None:
        # What ranks do once their connections are cut proves nothing.
        answers = self.answers
        if self._doctor is not None and not (answers.diagnosis or answers.disturbed):
            answers.diagnosis = self._doctor.examine(answers.outcomes)

    def _is_missed(self) -> bool:
        """Whether a pending rank may need one that has answered."""
        return self._doctor is None or not self._doctor.nobody_needs(self.answers.outcomes.keys())

    def _all_stuck(self) -> bool:
        answered = self.answers.outcomes.keys()
        return self._doctor is not None and self._doctor.all_stuck(self._pending.keys(), answered)

    def _cut_finished(self) -> None:
        self.answers.disturbed = True
        for process in self._ranks:
            if process.rank not in self._pending and process.rank not in self._cut:
                self._cut.add(process.rank)
                process.interrupts.send(Interrupt(self._step))

    def _kill_stragglers(self, waited: float) -> None:
        for process in list(self._pending.values()):
            if waited > (_REPORT_GRACE if process.rank in self._reporting else _KILL_GRACE):
                process.signal(signal.SIGKILL)
                process.killed = True
                self._record(Outcome(process.rank, "stopped", "killed, since it did not stop"))


def _fatal(process: RankProcess, summary: str, name: str) -> Outcome:
    threads = stacks.parse_dump(process.stacks.text())
    frame = stacks.innermost_users(threads)
    return Outcome(
        process.rank,
        "failed",
        summary,
        frame.path if frame else "",
        frame.line if frame else 0,
        details=stacks.format_stacks(threads),
        exception_name=name,
        at=time(),
        fatal=True,
    )
