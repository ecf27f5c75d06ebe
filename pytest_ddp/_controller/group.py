"""A set of ranks that share a process group."""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from pytest_ddp._controller.monitor import CollectiveMonitor
from pytest_ddp._controller.waiter import Answers, Attendance, Deadline, StepWaiter
from pytest_ddp._gpu.leases import Lease
from pytest_ddp._process.rank_process import RankProcess
from pytest_ddp._protocol.messages import (
    Exit,
    Leave,
    Message,
    Outcome,
    Property,
    Rejoin,
    Resume,
    Subtest,
    Teardown,
)
from pytest_ddp._protocol.verdict import Verdict, merge
from pytest_ddp.strategies.launchers.environment import RankEnvironment

_EXIT_TIMEOUT = 10.0
#: For teardown in a broken group, where a fixture may wait for a peer that is gone.
_SALVAGE_TIMEOUT = 10.0
_UNATTENDED = Attendance()

M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class GroupKind:
    """What two tests must have in common to share ranks."""

    world_size: int
    backend: str
    #: How many GPUs the ranks use between them.
    gpus: int
    env: RankEnvironment | None
    init: bool
    check_collectives: bool
    #: For `ddp_group`, whose functions should not see the fixtures of other tests.
    driven: bool
    #: One rank for each of a launcher's processes, rather than all on this machine.
    spread: bool


@dataclass(frozen=True)
class StepResult:
    verdict: Verdict
    outcomes: list[Outcome]
    subtests: list[Subtest]
    disturbed: bool
    #: What else the ranks said, by rank.
    asides: dict[int, list[Message]]

    def said(self, kind: type[M]) -> list[M]:
        everything = (message for rank in sorted(self.asides) for message in self.asides[rank])
        return [message for message in everything if isinstance(message, kind)]


class Group:
    def __init__(self, kind: GroupKind, *, single_use: bool) -> None:
        self.kind = kind
        self.single_use = single_use
        self.ranks: list[RankProcess] = []
        #: Closed with the group.
        self.resources = ExitStack()
        self.lease: Lease | None = None
        #: The collection nodes, outermost first, whose fixtures the ranks hold.
        self.held: list[Any] = []
        #: The group runs no further test.
        self.spoiled = False
        #: Some rank has reached a `@given` function, and waits for examples.
        self.paused = False
        self._disturbed = False
        self._step = -1
        self._doctor = (
            CollectiveMonitor(self.ranks, kind.world_size) if kind.check_collectives else None
        )
        self._watchdog: StepWaiter | None = None

    @property
    def busy(self) -> bool:
        """Whether the wait for a step was interrupted."""
        return self._watchdog is not None

    @property
    def intact(self) -> bool:
        return all(process.launcher.check() and process.alive for process in self.ranks)

    def step(
        self,
        request: Message | Sequence[Message],
        deadline: Deadline,
        attendance: Attendance = _UNATTENDED,
    ) -> StepResult:
        """Send all ranks a request, or each its own, and merge their answers."""
        # A rank that was lost in an earlier step has had its failure reported.
        ranks = [p for p in self.ranks if p.alive or not self.spoiled]
        self._step += 1
        self.paused &= not isinstance(request, Resume)
        doctor = None if self._disturbed else self._doctor
        if doctor is not None and isinstance(request, Message):
            doctor.begin_step(self._step, request)
        self._watchdog = StepWaiter(
            ranks, self._step, doctor, attendance, disturbed=self._disturbed
        )
        for process in ranks:
            process.requests.send(
                request if isinstance(request, Message) else request[process.rank]
            )
        result = self._conclude(self._watchdog.wait(deadline))
        if doctor is not None and self._step == 0:
            doctor.begin_test()
        return result

    def tear_down(
        self,
        request: Teardown,
        seconds: float,
        attendance: Attendance = _UNATTENDED,
    ) -> StepResult:
        if self.paused:
            self.abandon()
        if self.spoiled and not self.intact:
            seconds = min(seconds, _SALVAGE_TIMEOUT)
        result = self.step(request, Deadline.after(seconds), attendance)
        del self.held[request.keep :]
        healths = {outcome.health for outcome in result.outcomes}
        self.spoiled |= len(healths) != 1 or None in healths
        if self._doctor is not None and not self.spoiled:
            self.spoiled = not self._doctor.is_settled
            self._doctor.begin_test()
        return result

    def abandon(self) -> StepResult:
        """Unwind a paused test."""
        self._disturbed = True
        return self.step(Resume(abandon=True), Deadline.after(_SALVAGE_TIMEOUT))

    def mend(self, last: StepResult) -> bool:
        """Make a paused group fit for another example after the `last`, if that can be done."""
        doctor, healths = self._doctor, {outcome.health for outcome in last.outcomes}
        settled = doctor is not None and doctor.is_settled
        if self.spoiled:
            unharmed = settled and not last.disturbed and len(healths - {None}) == len(healths) == 1
            if not (self.intact and (unharmed or self._reconnect())):
                return False
            self.spoiled = self._disturbed = False
        if doctor is not None and doctor.is_settled:
            doctor.begin_test()
        return True

    def _reconnect(self) -> bool:
        for request in (Leave(), Rejoin()):
            if self.step(request, Deadline.after(_SALVAGE_TIMEOUT)).verdict.status != "passed":
                return False
        if self._doctor is not None:
            self._doctor.start_afresh()
        return True

    def cut_short(self, seconds: float | None = None) -> StepResult:
        """End an interrupted step; as a timeout of `seconds`, with stacks, if they are given."""
        assert self._watchdog is not None
        if seconds is not None:
            self._watchdog.time_out(seconds)
        self._watchdog.release()
        return self._conclude(self._watchdog.wait(Deadline.after(0)))

    def dismiss(self, patience: float = _EXIT_TIMEOUT) -> None:
        for process in self.ranks:
            process.requests.send(Exit())
            process.signal(signal.SIGKILL, 0 if self.busy else patience)

    def close(self, patience: float = _EXIT_TIMEOUT) -> None:
        """End the ranks, and wait until they and whatever they started are gone."""
        self.dismiss(patience)
        deadline = monotonic() + patience + 1
        for process in self.ranks:
            process.launcher.wait_for_exit([process.child], deadline - monotonic())
            process.close()
        self.resources.close()
        if self.lease is not None:
            self.lease.close()

    def remove_at_close(self, path: str) -> None:
        def remove() -> None:
            with suppress(FileNotFoundError):
                os.unlink(path)

        self.resources.callback(remove)

    def _conclude(self, answers: Answers) -> StepResult:
        self._watchdog = None
        outcomes = [answers.outcomes[rank] for rank in sorted(answers.outcomes)]
        statuses = {outcome.status for outcome in outcomes}
        unsettled = statuses == {"skipped"} and not (self._doctor and self._doctor.is_settled)
        if (
            answers.disturbed
            or answers.diagnosis
            or unsettled
            or statuses not in ({"passed"}, {"skipped"})
        ):
            self.spoiled = self._disturbed = True
        verdict = merge(outcomes, disturbed=answers.disturbed, diagnosis=answers.diagnosis)
        if answers.activity:
            verdict.notes.append(f"\n{answers.activity}")
        result = StepResult(verdict, outcomes, answers.subtests, answers.disturbed, answers.asides)
        self.paused |= bool(result.said(Property))
        return result
