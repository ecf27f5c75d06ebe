"""A group of ranks: processes that were started together, and share a default process group."""

import itertools
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from pytest_ddp._common.unpatched import time
from pytest_ddp._gpu.leases import Lease
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.replies import Draw, FaultFired, PropertyReached, RankOutcome, Subtest
from pytest_ddp._protocol.requests import (
    Choices,
    Disconnect,
    Exit,
    Join,
    Reconnect,
    Request,
    Resume,
    RunExample,
    Teardown,
)
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._protocol.verdict import Verdict, mark_of_all_ranks, merge
from pytest_ddp._pytest.history import GroupHistory
from pytest_ddp._rules.recording import Recording
from pytest_ddp._run import post_mortem
from pytest_ddp._run.journals import Journals
from pytest_ddp._run.limits import Deadline
from pytest_ddp._run.monitor import CollectiveMonitor
from pytest_ddp._run.onlookers import Onlookers, record
from pytest_ddp._run.state import Change, GroupState
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import Answers, RequestWaiter, WhileWaiting
from pytest_ddp.strategies.launchers import RankEnvironment
from pytest_ddp.trace import Trace

#: For the threads and child processes that sound tests have left running.
LEFTOVERS_TIMEOUT = 60.0
#: For the rest of an exit.
_EXIT_TIMEOUT = 10.0
#: For a step in a broken group, where a fixture may wait for a peer that is gone.
_SALVAGE_TIMEOUT = 10.0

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
    #: As in `Settings`.
    hash_seeds: str = ""
    sandbox: Sandbox | None = None
    #: As in `Join`. It holds the user's key.
    wandb_variables: dict[str, str | None] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class RequestResult:
    """The verdict on one step, with all that it was made from."""

    verdict: Verdict
    outcomes: list[RankOutcome]
    subtests: list[Subtest]
    #: Connections between the ranks were cut on purpose.
    disconnected: bool
    #: What else the ranks said, by rank.
    messages: dict[int, list[Message]]
    #: What the ranks have done in the test so far.
    recording: Recording | None = None
    #: If checks were on, and the user's code has ended with this request, what they recorded.
    trace: Trace | None = None

    def said(self, kind: type[M]) -> list[M]:
        """Return the other messages of this kind, in the order of the ranks."""
        everything = (one for rank in sorted(self.messages) for one in self.messages[rank])
        return [message for message in everything if isinstance(message, kind)]

    @property
    def fired_faults(self) -> set[tuple[int, int]]:
        """The position of each injected fault that has fired, with the rank."""
        return {(one.position, one.rank) for one in self.said(FaultFired)}

    @property
    def is_healthy(self) -> bool:
        """Whether all ranks say that they can go on, and agree on the state of their groups."""
        healths = {outcome.health for outcome in self.outcomes}
        return len(healths) == 1 and None not in healths


class RankGroup:
    """Takes its ranks through steps, and keeps their `GroupState`."""

    def __init__(
        self,
        kind: GroupKind,
        onlookers: Onlookers,
        *,
        single_use: bool,
    ) -> None:
        self.kind = kind
        #: It is started for one test, and serves no other.
        self.single_use = single_use
        self.state = GroupState.READY
        self.ranks: list[RankProcess] = []
        #: Closed with the group.
        self.resources = ExitStack()
        self.lease: Lease | None = None
        #: The collection nodes, outermost first, whose fixtures the ranks hold.
        self.held: list[Any] = []
        self.history = GroupHistory()
        #: While it is set, it follows each step.
        self.steering: Steering | None = None
        #: Every rank had an xfail marker for any failure, when it last answered.
        self._all_may_fail = False
        #: When ranks that were sound are killed for not exiting. None for any others.
        self._judged_until: float | None = None
        self._onlookers = onlookers
        self._duties = WhileWaiting(
            partial(onlookers.show_output, self.ranks), prompts=onlookers.prompts
        )
        self._request_ids = itertools.count()
        self._monitor: CollectiveMonitor | None = None
        self._journals = Journals([])
        self._waiter: RequestWaiter | None = None

    @property
    def is_reusable(self) -> bool:
        return self.state is GroupState.READY and not self.single_use

    @property
    def is_intact(self) -> bool:
        """Whether all of its processes are running."""
        return all(process.server.check() and process.alive for process in self.ranks)

    @property
    def has_open_calls(self) -> bool:
        return self._monitor is not None and not self._monitor.is_settled

    def send_joins(self, requests: Sequence[Join]) -> None:
        """Send each of the new ranks its own first request. They connect in their own time."""
        self._journals = self._onlookers.journals_of(self.ranks)
        if self.kind.check_collectives:
            self._monitor = self._onlookers.monitor_for(self._journals)
        self._send(requests, WhileWaiting())

    def await_joins(self, deadline: Deadline) -> RequestResult:
        """Wait until the ranks are connected."""
        result = self._await_answers(deadline)
        self._begin_test()
        return result

    def step(self, request: Request, deadline: Deadline) -> RequestResult:
        """Send all ranks a request, and merge their answers."""
        if isinstance(request, Resume):
            self._change(Change.RESUMED)
        self._send([request] * len(self.ranks), self._duties)
        return self._await_answers(deadline)

    def run_example(
        self,
        request: RunExample,
        deadline: Deadline,
        answer_draw: Callable[[Draw], Choices],
        *,
        hurried: bool,
    ) -> RequestResult:
        """Like `step`, for paused ranks that will ask for the choices of an example."""
        duties = replace(self._duties, answer_draw=answer_draw, hurried=hurried)
        self._send([request] * len(self.ranks), duties)
        return self._await_answers(deadline)

    def tear_down(self, request: Teardown, seconds: float) -> RequestResult:
        """End a test, and find out whether the ranks can take another."""
        if self.state is GroupState.INTERRUPTED:
            self.cut_short()
        if self.state.is_paused:
            self.abandon()
        if self.state is not GroupState.READY and not self.is_intact:
            seconds = min(seconds, _SALVAGE_TIMEOUT)
        result = self.step(request, Deadline.after(seconds))
        del self.held[request.keep :]
        if not result.is_healthy or self.has_open_calls:
            self.retire()
        self._begin_test()
        return result

    def abandon(self) -> RequestResult:
        """Unwind a paused test."""
        self._change(Change.REQUEST_BROKE)
        return self.step(Resume(abandon=True), Deadline.after(_SALVAGE_TIMEOUT))

    def mend(self, last: RequestResult) -> bool:
        """Make a paused group fit for another example after the `last`, if that can be done."""
        if self.state is GroupState.PAUSED_BROKEN:
            settled = self._monitor is not None and self._monitor.is_settled
            unharmed = settled and not last.disconnected and last.is_healthy
            if not (self.is_intact and (unharmed or self._reconnect())):
                return False
            self._change(Change.MENDED)
        self._begin_test()
        return True

    def retire(self) -> None:
        """Let the ranks run no further test."""
        self._change(Change.FOUND_UNFIT)

    def cut_short(self, seconds: float | None = None) -> RequestResult:
        """End an interrupted step; as a timeout of `seconds`, with stacks, if they are given."""
        assert self._waiter is not None
        if seconds is not None:
            self._waiter.time_out(seconds)
        self._waiter.interrupt()
        return self._conclude(self._waiter.wait(Deadline.after(0)))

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
        self._change(Change.DISMISSED)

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
            post_mortem.await_last_answer(process, self._judged_until)
        self._kill_after(_EXIT_TIMEOUT)  # Only exit handlers and finalizers are left.
        deadline, self._judged_until = self._judged_until, None
        outcomes = [post_mortem.exit_outcome(process, deadline) for process in self.ranks]
        return RequestResult(merge(outcomes), outcomes, [], False, {})

    def close(self, timeout: float = _EXIT_TIMEOUT) -> None:
        """End the ranks, and wait until they and whatever they started are gone."""
        self.dismiss(timeout)
        self.hurry()
        deadline = time.monotonic() + timeout + 1
        for process in self.ranks:
            process.server.wait_for_exit([process.child], deadline - time.monotonic())
            process.close()
        self.resources.close()
        if self.lease is not None:
            self.lease.close()

    def _kill_after(self, seconds: float) -> None:
        """Have the ranks killed then, unless that is due sooner."""
        if self._judged_until is not None:
            self._judged_until = min(self._judged_until, time.monotonic() + seconds)
        for process in self.ranks:
            process.signal(signal.SIGKILL, seconds)

    def _send(self, requests: Sequence[Request], duties: WhileWaiting) -> None:
        """Begin a step."""
        connected, request_id = self.state.is_connected, next(self._request_ids)
        # A rank that was lost in an earlier step has had its failure reported.
        ranks = [process for process in self.ranks if connected or process.alive]
        monitor = self._monitor if connected else None
        self._journals.begin_request(requests[0])
        steering = self.steering if monitor else None
        watch = self._onlookers.watch_for(steering, self._journals) if connected else None
        if self.steering and steering and watch:
            self.steering.begin_request(request_id, len(ranks))
            duties = replace(duties, has_stops=bool(watch.stops))
        if monitor is not None:
            monitor.begin_request(requests[0], self.steering)
        self._waiter = RequestWaiter(
            ranks,
            request_id,
            monitor,
            duties,
            disconnected=not connected,
            all_may_fail=self._all_may_fail,
        )
        with self._noting_interruption():
            for process in ranks:
                process.requests.send(replace(requests[process.rank], id=request_id, watch=watch))

    def _await_answers(self, deadline: Deadline) -> RequestResult:
        assert self._waiter is not None
        with self._noting_interruption():
            return self._conclude(self._waiter.wait(deadline))

    @contextmanager
    def _noting_interruption(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._change(Change.WAIT_INTERRUPTED)
            raise

    def _conclude(self, answers: Answers) -> RequestResult:
        outcomes = [answers.outcomes[rank] for rank in sorted(answers.outcomes)]
        verdict = merge(outcomes, disconnected=answers.disconnected, diagnosis=answers.diagnosis)
        self._all_may_fail = mark_of_all_ranks(outcomes) is not None
        if answers.activity:
            verdict.notes.append(f"\n{answers.activity}")
        recording = record(self._monitor, verdict, outcomes)
        result = RequestResult(
            verdict, outcomes, answers.subtests, answers.disconnected, answers.messages, recording
        )
        if not result.said(PropertyReached):
            result = replace(result, trace=self._journals.end_request(self._monitor))
        if result.said(PropertyReached) and self.state is GroupState.READY:
            self._change(Change.PROPERTY_REACHED)
        if self._has_broken(answers):
            self._change(Change.REQUEST_BROKE)
        self._waiter = None
        return result

    def _has_broken(self, answers: Answers) -> bool:
        statuses = {outcome.status for outcome in answers.outcomes.values()}
        if answers.disconnected or answers.diagnosis:
            return True
        if statuses == {"skipped"}:  # Without a monitor, nobody knows what calls are left open.
            return self._monitor is None or self.has_open_calls
        return statuses != {"passed"}

    def _reconnect(self) -> bool:
        for request in (Disconnect(), Reconnect()):
            if self.step(request, Deadline.after(_SALVAGE_TIMEOUT)).verdict.status != "passed":
                return False
        if self._monitor is not None:
            self._monitor.start_afresh()
        return True

    def _begin_test(self) -> None:
        if self._monitor is not None:
            self._monitor.begin_test()

    def _change(self, change: Change) -> None:
        self.state = self.state.after(change)
