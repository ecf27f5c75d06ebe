"""A group of ranks: processes that were started together, and share a default process group.

state           the ranks                                   what may follow
READY           are sound                                   any request, and other tests
PAUSED          stand at a `@given` function                examples, then a `Resume`
PAUSED_BROKEN   do too, and the last example went wrong     mending, or abandoning the test
RETIRED         are sound, but unfit for another test       teardown
BROKEN          have failed, or lost their connections      teardown, with no diagnosis
INTERRUPTED     have a request that nobody waits for        cutting it short
CLOSED          have been told to exit                      nothing
"""

import itertools
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto

from pytest_ddp._common.unpatched import time
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.replies import PropertyReached
from pytest_ddp._protocol.requests import (
    Disconnect,
    Exit,
    Join,
    Reconnect,
    Request,
    Resume,
    Teardown,
)
from pytest_ddp._protocol.verdict import mark_of_all_ranks, merge
from pytest_ddp._run import silent_ranks
from pytest_ddp._run.policy import AnswerDraw, GroupSupervisor
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import (
    Deadline,
    Onlookers,
    RequestResult,
    WatchedRanks,
)

#: For the threads and child processes that sound tests have left running.
LEFTOVERS_TIMEOUT = 60.0
#: For the rest of an exit.
_EXIT_TIMEOUT = 10.0
#: For a request in a broken group, where a fixture may wait for a peer that is gone.
_SALVAGE_TIMEOUT = 10.0


class GroupChange(Enum):
    """Something that has happened to a group."""

    #: A rank failed, died or was cut off, or the ranks skipped and left calls open.
    REQUEST_BROKE = auto()
    #: Ctrl-C or pytest-timeout ended the controller's wait for an answer.
    WAIT_INTERRUPTED = auto()
    PROPERTY_REACHED = auto()
    RESUMED = auto()
    #: After an example that went wrong, the ranks proved unharmed or have connected anew.
    MENDED = auto()
    #: A test left something behind that cannot be undone, or the pool has no room.
    FOUND_UNFIT = auto()
    DISMISSED = auto()


class GroupState(Enum):
    """See the table at the top of this module."""

    READY = auto()
    PAUSED = auto()
    PAUSED_BROKEN = auto()
    RETIRED = auto()
    BROKEN = auto()
    INTERRUPTED = auto()
    CLOSED = auto()

    @property
    def is_paused(self) -> bool:
        return self in (GroupState.PAUSED, GroupState.PAUSED_BROKEN)

    @property
    def is_connected(self) -> bool:
        """Whether the ranks' calls can be trusted to reach each other, and so be diagnosed."""
        return self in (GroupState.READY, GroupState.PAUSED, GroupState.RETIRED)

    def after(self, change: GroupChange) -> "GroupState":
        """Return the state that follows. A change that cannot happen now is a bug of ours."""
        if change is GroupChange.DISMISSED:
            return GroupState.CLOSED
        if change is GroupChange.WAIT_INTERRUPTED and self is not GroupState.CLOSED:
            return GroupState.INTERRUPTED
        if change not in _TRANSITIONS[self]:
            raise RuntimeError(f"a group of ranks that is {self.name} cannot be {change.name}")
        return _TRANSITIONS[self][change]


_TRANSITIONS = {
    GroupState.READY: {
        GroupChange.REQUEST_BROKE: GroupState.BROKEN,
        GroupChange.PROPERTY_REACHED: GroupState.PAUSED,
        GroupChange.FOUND_UNFIT: GroupState.RETIRED,
    },
    GroupState.PAUSED: {
        GroupChange.REQUEST_BROKE: GroupState.PAUSED_BROKEN,
        GroupChange.RESUMED: GroupState.READY,
    },
    GroupState.PAUSED_BROKEN: {
        GroupChange.REQUEST_BROKE: GroupState.PAUSED_BROKEN,
        GroupChange.MENDED: GroupState.PAUSED,
        GroupChange.RESUMED: GroupState.BROKEN,
    },
    GroupState.RETIRED: {
        GroupChange.REQUEST_BROKE: GroupState.BROKEN,
        GroupChange.FOUND_UNFIT: GroupState.RETIRED,
    },
    GroupState.BROKEN: {
        GroupChange.REQUEST_BROKE: GroupState.BROKEN,
        GroupChange.FOUND_UNFIT: GroupState.BROKEN,
    },
    GroupState.INTERRUPTED: {GroupChange.REQUEST_BROKE: GroupState.BROKEN},
    GroupState.CLOSED: {},
}


class RankGroup:
    """Takes its ranks through requests, and keeps their `GroupState`."""

    def __init__(self, onlookers: Onlookers) -> None:
        self.state = GroupState.READY
        self.ranks: list[RankProcess] = []
        #: Closed with the group.
        self.resources = ExitStack()
        #: While it is set, it follows each request.
        self.steering: Steering | None = None
        #: Every rank had an xfail marker for any failure, when it last answered.
        self._all_may_fail = False
        #: When ranks that were sound are killed for not exiting. None for any others.
        self._judged_until: float | None = None
        self._request_ids = itertools.count()
        self._watched = WatchedRanks([], onlookers, check_collectives=False)
        self._supervisor: GroupSupervisor | None = None

    @property
    def is_intact(self) -> bool:
        """Whether all of its processes are running."""
        return all(process.server.check() and process.alive for process in self.ranks)

    @property
    def has_open_calls(self) -> bool:
        return self._watched.monitor is not None and not self._watched.monitor.is_settled

    def send_joins(self, joins: Sequence[Join]) -> None:
        """Send each of the new ranks its own first request. They connect in their own time."""
        onlookers, is_checked = self._watched.onlookers, joins[0].check_collectives
        self._watched = WatchedRanks(self.ranks, onlookers, check_collectives=is_checked)
        self._send(joins)

    def await_joins(self, deadline: Deadline) -> RequestResult:
        """Wait until the ranks are connected."""
        result = self._await_answers(deadline)
        self._begin_test()
        return result

    def ask(
        self,
        request: Request,
        deadline: Deadline,
        answer_draw: AnswerDraw | None = None,
        *,
        hurried: bool = False,
    ) -> RequestResult:
        """Send all ranks a request, and merge their answers.

        If `hurried`, waiting ranks are freed at once after a failure, since no report is shown.
        """
        if isinstance(request, Resume):
            self._change(GroupChange.RESUMED)
        self._send([request] * len(self.ranks), answer_draw, hurried=hurried)
        return self._await_answers(deadline)

    def tear_down(self, request: Teardown, seconds: float) -> RequestResult:
        """End a test, and find out whether the ranks can take another."""
        if self.state is GroupState.INTERRUPTED:
            self.cut_short()
        if self.state.is_paused:
            self.abandon()
        if self.state is not GroupState.READY and not self.is_intact:
            seconds = min(seconds, _SALVAGE_TIMEOUT)
        result = self.ask(request, Deadline.after(seconds))
        if not result.is_healthy or self.has_open_calls:
            self.retire()
        self._begin_test()
        return result

    def abandon(self) -> RequestResult:
        """Unwind a paused test."""
        self._change(GroupChange.REQUEST_BROKE)
        return self.ask(Resume(abandon=True), Deadline.after(_SALVAGE_TIMEOUT))

    def mend(self, last: RequestResult) -> bool:
        """Make a paused group fit for another example after the `last`, if that can be done."""
        if self.state is GroupState.PAUSED_BROKEN:
            unharmed = self._is_settled and not last.disconnected and last.is_healthy
            if not (self.is_intact and (unharmed or self._reconnect())):
                return False
            self._change(GroupChange.MENDED)
        self._begin_test()
        return True

    def retire(self) -> None:
        """Let the ranks run no further test."""
        self._change(GroupChange.FOUND_UNFIT)

    def cut_short(self, seconds: float | None = None) -> RequestResult:
        """End an interrupted request; as a timeout of `seconds`, with stacks, if they are given."""
        assert self._supervisor is not None
        if seconds is not None:
            self._supervisor.time_out(seconds)
        self._supervisor.stop()
        return self._await_answers(Deadline.after(0))

    def dismiss(self, timeout: float = _EXIT_TIMEOUT, *, judged: bool = False) -> None:
        """Tell the ranks to exit, and have them killed if they are still there after `timeout`.

        Sound ranks that are `judged` first get time for what their tests have left running.
        """
        if self.state is GroupState.CLOSED:
            return
        is_judged = judged and self.state in (GroupState.READY, GroupState.RETIRED)
        patience = LEFTOVERS_TIMEOUT if is_judged else 0.0
        self._judged_until = time.monotonic() + patience + timeout if is_judged else None
        request = Exit(is_judged, patience, id=next(self._request_ids))
        for process in self.ranks:
            process.requests.send(request)
        self._kill_after(0 if self.state is GroupState.INTERRUPTED else patience + timeout)
        self._change(GroupChange.DISMISSED)

    def hurry(self) -> None:
        """Let ranks that were dismissed with `judged` wait only briefly for what still runs."""
        if self._judged_until is not None:
            for process in self.ranks:
                process.requests.send(Exit(id=next(self._request_ids)))
            self._kill_after(_EXIT_TIMEOUT)

    def await_exit(self) -> RequestResult | None:
        """Wait for ranks that were dismissed with `judged`, and say how they ended."""
        if self._judged_until is None:
            return None
        for process in self.ranks:
            silent_ranks.await_last_answer(process, self._judged_until)
        self._kill_after(_EXIT_TIMEOUT)  # Only exit handlers and finalizers are left.
        deadline, self._judged_until = self._judged_until, None
        outcomes = [silent_ranks.exit_outcome(process, deadline) for process in self.ranks]
        return RequestResult(merge(outcomes), outcomes)

    def close(self, timeout: float = _EXIT_TIMEOUT) -> None:
        """End the ranks, and wait until they and whatever they started are gone."""
        self.dismiss(timeout)
        self.hurry()
        deadline = time.monotonic() + timeout + 1
        for process in self.ranks:
            process.server.wait_for_exit([process.child], deadline - time.monotonic())
            process.close()
        self.resources.close()

    def _kill_after(self, seconds: float) -> None:
        """Have the ranks killed then, unless that is due sooner."""
        if self._judged_until is not None:
            self._judged_until = min(self._judged_until, time.monotonic() + seconds)
        for process in self.ranks:
            process.signal(signal.SIGKILL, seconds)

    def _send(
        self,
        requests: Sequence[Request],
        answer_draw: AnswerDraw | None = None,
        *,
        hurried: bool = False,
    ) -> None:
        self._supervisor = GroupSupervisor(
            self._watched,
            connected=self.state.is_connected,
            all_may_fail=self._all_may_fail,
            answer_draw=answer_draw,
            hurried=hurried,
        )
        with self._noting_interruption():
            self._supervisor.send(requests, next(self._request_ids), self.steering)

    def _await_answers(self, deadline: Deadline) -> RequestResult:
        assert self._supervisor is not None
        with self._noting_interruption():
            result = self._supervisor.wait(deadline)
            self._all_may_fail = mark_of_all_ranks(result.outcomes) is not None
            if result.said(PropertyReached) and self.state is GroupState.READY:
                self._change(GroupChange.PROPERTY_REACHED)
            if self._supervisor.has_diagnosis() or self._has_broken(result):
                self._change(GroupChange.REQUEST_BROKE)
        self._supervisor = None
        return result

    @contextmanager
    def _noting_interruption(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._change(GroupChange.WAIT_INTERRUPTED)
            raise

    @property
    def _is_settled(self) -> bool:
        """Whether no call is left open. Without a monitor, nobody knows."""
        return self._watched.monitor is not None and not self.has_open_calls

    def _has_broken(self, result: RequestResult) -> bool:
        statuses = {outcome.status for outcome in result.outcomes}
        is_sound = statuses == {"passed"} or (statuses == {"skipped"} and self._is_settled)
        return result.disconnected or not is_sound

    def _reconnect(self) -> bool:
        for request in (Disconnect(), Reconnect()):
            if self.ask(request, Deadline.after(_SALVAGE_TIMEOUT)).verdict.status != "passed":
                return False
        if self._watched.monitor is not None:
            self._watched.monitor.start_afresh()
        return True

    def _begin_test(self) -> None:
        if self._watched.monitor is not None:
            self._watched.monitor.begin_test()

    def _change(self, change: GroupChange) -> None:
        self.state = self.state.after(change)
