"""Waiting for every rank to answer one request, whatever the ranks do."""

import select
import signal
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_ddp._common import clock
from pytest_ddp._common.text import describe_exit
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.replies import Draw, Failing, RankOutcome, Subtest
from pytest_ddp._protocol.requests import AbortQueues, Choices, Interrupt
from pytest_ddp._protocol.verdict import is_decisive
from pytest_ddp._run import post_mortem
from pytest_ddp._run.limits import Deadline
from pytest_ddp._run.monitor import CollectiveMonitor
from pytest_ddp._run.policy import Action, WaitPolicy

if TYPE_CHECKING:
    from pytest_ddp._pytest.prompts import Prompts

#: Seconds between two looks at the journals and the output.
_TICK, _STEERED_TICK, _HURRIED_TICK = 0.05, 0.01, 0.002


@dataclass
class Answers:
    """All that has come of a step."""

    #: Connections between the ranks were cut on purpose.
    disconnected: bool
    outcomes: dict[int, RankOutcome] = field(default_factory=dict)
    subtests: list[Subtest] = field(default_factory=list)
    diagnosis: RankOutcome | None = None
    #: After a timeout, the table of what the ranks were doing.
    activity: str = ""
    #: What else the ranks said, by rank.
    messages: defaultdict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class WhileWaiting:
    """What the controller does during a step."""

    on_tick: Callable[[], None] = lambda: None
    answer_draw: Callable[[Draw], Choices] = lambda draw: Choices([])
    #: Free waiting ranks at once, without learning where they stood: the report is not shown.
    hurried: bool = False
    #: A rank may stop at a file access, and wait to be told to go on.
    has_stops: bool = False
    prompts: "Prompts | None" = None


class RequestWaiter:
    """Gathers the answers to one request, and does to the ranks what the `WaitPolicy` says."""

    def __init__(
        self,
        ranks: Sequence[RankProcess],
        request_id: int,
        monitor: CollectiveMonitor | None,
        duties: WhileWaiting,
        *,
        disconnected: bool,
        all_may_fail: bool = False,
    ) -> None:
        self._all_may_fail = all_may_fail
        self._ranks = ranks
        self._request_id = request_id
        self._monitor = monitor
        self._duties = duties
        self._policy = WaitPolicy(hurried=duties.hurried)
        self._answers = Answers(disconnected)
        self._pending = {process.rank: process for process in ranks}
        self._reporting: set[int] = set()
        self._cut: set[int] = set()
        self._has_aborted = False
        self._by_fd = {process.requests.fileno(): process for process in ranks}
        self._servers = {process.server.channel.fileno(): process.server for process in ranks}
        self._poller = select.poll()
        for fd in (*self._by_fd, *self._servers):
            self._poller.register(fd, select.POLLIN)

    def wait(self, deadline: Deadline) -> Answers:
        """Return once every rank has answered or is dead, and no open call is left in doubt."""
        last_tick = clock.seconds()
        while self._pending:
            tick = _STEERED_TICK if self._duties.has_stops else _TICK
            self._read(_HURRIED_TICK if self._policy.is_in_a_hurry else tick)
            if self._monitor is not None:
                self._monitor.steer(self._ranks, self._answers.outcomes)
            if self._pending and (
                self._policy.is_in_a_hurry or clock.seconds() >= last_tick + _TICK
            ):
                last_tick = clock.seconds()
                self._duties.on_tick()
                self._serve_prompts()
                self._examine(deadline)
                self._act(deadline)
        while self._examine(deadline):
            self._read(_TICK)
        if self._has_ended_badly() and (self._monitor is None or not self._monitor.is_settled):
            self._abort_queues()  # The teardown would stand behind a call that has no match.
        return self._answers

    def interrupt(self) -> None:
        """Stop the ranks that have not answered, and cut the connections of all."""
        if not self._policy.has_interrupted:
            self._policy.note_interrupt()
            for process in self._pending.values():
                process.interrupts.send(Interrupt(self._request_id))
            self._cut_answered()
            self._abort_queues()

    def time_out(self, seconds: float) -> None:
        """Fail every rank that has not answered, with its stack."""
        monitor, answers = self._monitor, self._answers
        if monitor is not None:
            answers.activity = monitor.activity(answers.outcomes.keys())
        awaited = monitor.awaited_calls() if monitor else None
        late, needed = list(self._pending.values()), monitor.needed_ranks() if monitor else ()
        for outcome in post_mortem.timeout_outcomes(late, seconds, awaited, needed):
            answers.outcomes[outcome.rank] = outcome
        self.interrupt()

    def has_diagnosis(self) -> bool:
        return self._answers.diagnosis is not None

    def all_are_stuck(self) -> bool:
        """Say whether no pending rank can go on without one that has answered."""
        pending, answered = self._pending.keys(), self._answers.outcomes.keys()
        return self._monitor is not None and self._monitor.all_are_stuck(pending, answered)

    def may_need_answered(self) -> bool:
        """Say whether a pending rank may be waiting for one that has answered."""
        return self._monitor is None or self._monitor.may_need(self._answers.outcomes.keys())

    def _serve_prompts(self) -> None:
        """If the user quits, that takes the place of a diagnosis, and so ends the step."""
        if (prompts := self._duties.prompts) is not None:
            had_quit = prompts.quit is not None
            prompts.serve(self._ranks, may_stop=not self._policy.has_interrupted)
            if prompts.quit is not None and not had_quit:
                self._answers.diagnosis = prompts.quit
                self.interrupt()

    def _read(self, timeout: float) -> None:
        for fd, _ in self._poller.poll(timeout * 1000):
            if fd in self._by_fd:
                self._read_rank(self._by_fd[fd])
            else:
                self._servers[fd].pump()
                if not self._servers[fd].alive:
                    self._poller.unregister(fd)
        for process in [p for p in self._pending.values() if p.child.code is not None]:
            self._record_death(process)

    def _read_rank(self, process: RankProcess) -> None:
        channel = process.requests
        channel.pump()
        if channel.at_eof:
            self._poller.unregister(channel)
        while channel.inbox:
            message = channel.inbox.popleft()
            if isinstance(message, RankOutcome):
                # One with no id is the last word of a rank that cannot go on.
                if message.request_id in (self._request_id, None):
                    self._record(message)
            elif isinstance(message, Subtest):
                self._answers.subtests.append(message)
            elif isinstance(message, Failing):
                self._reporting.add(process.rank)
            elif isinstance(message, Draw):
                channel.send(self._duties.answer_draw(message))
            else:
                self._answers.messages[process.rank].append(message)

    def _record_death(self, process: RankProcess) -> None:
        fd = process.requests.fileno()
        if any(ready == fd for ready, _ in self._poller.poll(0)):
            return  # What it said before it died comes first.
        assert process.child.code is not None
        server = process.server
        summary = describe_exit(process.child.code) if server.alive else server.loss
        if self._policy.has_interrupted:
            self._record(RankOutcome(process.rank, "stopped", f"{summary} on being stopped"))
        else:
            self._record(post_mortem.crash_outcome(process, summary))

    def _record(self, outcome: RankOutcome) -> None:
        self._pending.pop(outcome.rank, None)
        self._answers.outcomes.setdefault(outcome.rank, outcome)
        if is_decisive(
            outcome, disconnected=self._answers.disconnected, all_may_fail=self._all_may_fail
        ):
            self._policy.note_failure()
        elif outcome.status != "passed" or self._answers.disconnected:
            self._policy.note_departure()

    def _examine(self, deadline: Deadline) -> bool:
        """Look for a fault in the journals, and say whether one is still in doubt."""
        answers = self._answers
        if self._monitor is None or answers.diagnosis:
            return False
        if answers.disconnected:
            # What ranks do now proves nothing. But a cut does not free one that waits on NCCL, so
            # it must still be seen to be stuck.
            self._monitor.catch_up(answers.outcomes)
            return False
        answers.diagnosis = self._monitor.examine(answers.outcomes, deadline.at - clock.seconds())
        return self._monitor.is_undecided

    def _act(self, deadline: Deadline) -> None:
        for action in self._policy.actions(deadline, self):
            if action is Action.CUT_ANSWERED:
                is_news = len(self._cut) + len(self._pending) < len(self._ranks)
                self._cut_answered()
                if is_news and (self._monitor is None or not self._monitor.is_usable):
                    for process in self._pending.values():  # Nothing tells who is stuck.
                        process.interrupts.send(AbortQueues(self._request_id, sorted(self._cut)))
            elif action is Action.INTERRUPT:
                self.interrupt()
            else:
                self.time_out(deadline.seconds)
        for process in list(self._pending.values()):
            if self._policy.should_kill(is_reporting=process.rank in self._reporting):
                process.signal(signal.SIGKILL)
                process.killed = True
                self._record(RankOutcome(process.rank, "stopped", "killed, since it did not stop"))

    def _cut_answered(self) -> None:
        self._answers.disconnected = True
        for process in self._ranks:
            if process.rank not in self._pending and process.rank not in self._cut:
                self._cut.add(process.rank)
                process.interrupts.send(Interrupt(self._request_id))

    def _abort_queues(self) -> None:
        if not self._has_aborted:
            self._has_aborted = True
            for process in self._ranks:
                process.interrupts.send(AbortQueues(self._request_id))

    def _has_ended_badly(self) -> bool:
        outcomes = self._answers.outcomes.values()
        return self.has_diagnosis() or any(outcome.status != "passed" for outcome in outcomes)
