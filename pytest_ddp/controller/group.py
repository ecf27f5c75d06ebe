"""A set of ranks that share a process group."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from pytest_ddp.controller.doctor import Doctor
from pytest_ddp.controller.process import RankProcess
from pytest_ddp.controller.sources import Source
from pytest_ddp.controller.watchdog import Answers, Deadline, Watchdog
from pytest_ddp.core.launchers.environment import RankEnvironment
from pytest_ddp.core.messages import Exit, Message, Outcome, Subtest, Teardown
from pytest_ddp.core.verdict import Verdict, merge
from pytest_ddp.launch.leases import Lease

_EXIT_TIMEOUT = 10.0
#: For teardown in a broken group, where a fixture may wait for a peer that is gone.
_SALVAGE_TIMEOUT = 10.0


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


@dataclass(frozen=True)
class StepResult:
    verdict: Verdict
    outcomes: list[Outcome]
    subtests: list[Subtest]
    disturbed: bool


class Group:
    def __init__(self, kind: GroupKind, source: Source, *, single_use: bool) -> None:
        self.kind = kind
        self.source = source
        self.single_use = single_use
        self.ranks: list[RankProcess] = []
        #: Closed with the group.
        self.resources = ExitStack()
        self.lease: Lease | None = None
        #: The collection nodes, outermost first, whose fixtures the ranks hold.
        self.held: list[Any] = []
        #: The group runs no further test.
        self.spoiled = False
        self._launcher = source.launcher
        self._disturbed = False
        self._step = -1
        self._doctor = Doctor(self.ranks, kind.world_size) if kind.check_collectives else None
        self._watchdog: Watchdog | None = None

    @property
    def busy(self) -> bool:
        """Whether the wait for a step was interrupted."""
        return self._watchdog is not None

    @property
    def intact(self) -> bool:
        return self._launcher.check() and all(process.alive for process in self.ranks)

    def step(
        self,
        request: Message | Sequence[Message],
        deadline: Deadline,
        on_tick: Callable[[], None] = lambda: None,
    ) -> StepResult:
        """Send all ranks a request, or each its own, and merge their answers."""
        # A rank that was lost in an earlier step has had its failure reported.
        ranks = [p for p in self.ranks if p.alive or not self.spoiled]
        self._step += 1
        doctor = None if self._disturbed else self._doctor
        if doctor is not None and isinstance(request, Message):
            doctor.begin_step(self._step, request)
        self._watchdog = Watchdog(
            self._launcher, ranks, self._step, doctor, disturbed=self._disturbed
        )
        for process in ranks:
            process.requests.send(
                request if isinstance(request, Message) else request[process.rank]
            )
        result = self._conclude(self._watchdog.wait(deadline, on_tick))
        if doctor is not None and self._step == 0:
            doctor.begin_test()
        return result

    def tear_down(
        self,
        request: Teardown,
        seconds: float,
        on_tick: Callable[[], None] = lambda: None,
    ) -> StepResult:
        if self.spoiled and not self.intact:
            seconds = min(seconds, _SALVAGE_TIMEOUT)
        result = self.step(request, Deadline.after(seconds), on_tick)
        del self.held[request.keep :]
        healths = {outcome.health for outcome in result.outcomes}
        self.spoiled |= len(healths) != 1 or None in healths
        if self._doctor is not None and not self.spoiled:
            self.spoiled = not self._doctor.is_settled
            self._doctor.begin_test()
        return result

    def cut_short(self, seconds: float | None = None) -> StepResult:
        """End an interrupted step; as a timeout of `seconds`, with stacks, if they are given."""
        assert self._watchdog is not None
        if seconds is not None:
            self._watchdog.time_out(seconds)
        self._watchdog.release()
        return self._conclude(self._watchdog.wait(Deadline.after(0), lambda: None))

    def dismiss(self, patience: float = _EXIT_TIMEOUT) -> None:
        for process in self.ranks:
            process.requests.send(Exit())
            self._launcher.signal(process.child, signal.SIGKILL, 0 if self.busy else patience)

    def close(self, patience: float = _EXIT_TIMEOUT) -> None:
        """End the ranks, and wait until they and whatever they started are gone."""
        self.dismiss(patience)
        self._launcher.wait_for_exit([process.child for process in self.ranks], patience + 1)
        for process in self.ranks:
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
        return StepResult(verdict, outcomes, answers.subtests, answers.disturbed)
