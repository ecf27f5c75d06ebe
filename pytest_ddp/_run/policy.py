"""Deciding when to step in while the ranks work on a request. It touches no process.

When a rank fails, the others get a moment to fail too, so that equal failures can be reported
together. Then they are interrupted, and their connections are cut. One that does not answer even so
is killed. After a skip only the connections are cut, since a rank that goes on may yet fail, and
that failure would win. No cut frees a rank that waits on NCCL: it is interrupted once it is stuck.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Protocol

from pytest_ddp._common.clock import seconds as limit_clock
from pytest_ddp._run.limits import Deadline

#: Seconds from the first failure until the other ranks are interrupted.
FAILURE_GRACE = 0.5
#: Seconds from a skip until the connections of the ranks that have answered are cut.
DEPARTURE_GRACE = 0.1
#: Seconds from the interrupt until a rank is killed; longer if it is writing its report.
KILL_GRACE, REPORT_GRACE = 1.0, 30.0


class Action(Enum):
    """What the controller can do to the ranks of a step."""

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
    """The clock of one step. If it is `hurried`, nobody will read its report."""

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
        """A rank has left the step early, as by a skip, and the others may still decide it."""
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
