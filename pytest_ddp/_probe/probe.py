"""The probe: all that watches or steers torch in a rank, and the journal that it writes.

The observer records collectives for as long as the process lives. A request's `Watch` adds file
accesses, and the checks that a test asks for add their recorders around the user's code.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from pytest_ddp._common.arguments import Fault
from pytest_ddp._common.unpatched import os
from pytest_ddp._probe import steps
from pytest_ddp._probe.accesses import AccessWatcher
from pytest_ddp._probe.follower import Follower
from pytest_ddp._probe.injection import injecting
from pytest_ddp._probe.last_step import LastStep
from pytest_ddp._probe.late_results import LateResults
from pytest_ddp._probe.loop import LoopRecorder
from pytest_ddp._probe.observer import Observer
from pytest_ddp._probe.outputs import OutputRecorder
from pytest_ddp._probe.preemption import PreemptionRecorder
from pytest_ddp._probe.recorders import Recorder
from pytest_ddp._probe.replicas import ReplicaRecorder
from pytest_ddp._probe.survey import SurveyRecorder
from pytest_ddp._probe.training import Leader
from pytest_ddp._protocol.jobs import JobPlan, JobStart, PreemptionPlan, TrainingPlan
from pytest_ddp._protocol.watch import Stop, Watch
from pytest_ddp._sandbox.originals import keeping_originals
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now

#: The checks that follow the loop's batches.
_ON_LOOP = ("check_data", "check_rng", "rules")


class Probe:
    """There is one in a rank, and it lasts as long as the process does."""

    def __init__(self, journal_fd: int | None, rank: int, world_size: int) -> None:
        """With no journal, the process is not known to be a rank until `take_rank`."""
        self._journal, self._rank = JournalWriter(journal_fd), rank
        self._world_size = world_size
        #: It sees no collective until it is started.
        self.observer = Observer(self._journal, rank, world_size)
        self._step_events = steps.journal_steps(self._journal)
        self._accesses: AccessWatcher | None = None
        self._stops: Sequence[Stop] = ()
        self._preemption: PreemptionRecorder | None = None
        #: Accesses are recorded until the next request begins, since other threads may go on.
        self._until_next_request, self._until_answer = ExitStack(), ExitStack()
        os.register_at_fork(after_in_child=self._journal.disown)

    def take_rank(self, rank: int, journal_fd: int) -> None:
        """Write out what has been recorded so far, and go on as this rank."""
        self._rank = rank
        self.observer.take_rank(rank)
        if self._accesses is not None:
            self._accesses.stops = self._own_stops()
        if self._preemption is not None:
            self._preemption.rank = rank
        self._journal.write_to(journal_fd)

    def begin_in_fork(self) -> None:
        """Let a fork record for itself, if the process that it was forked from is no rank."""
        self._until_answer.close()
        self._journal.begin_afresh()
        self.observer.begin_in_fork()

    def begin_request(self, number: int, watch: Watch | None) -> None:
        """Begin a piece of work that all ranks know by this number."""
        self._until_next_request.close()
        self.observer.begin_request(number, hurried=bool(watch and watch.stops))
        if watch is not None:
            self._follow(watch)

    def end_request(self) -> None:
        """Say that the main thread is done, and write out all that is buffered."""
        self._until_answer.close()
        self.observer.end_request()

    def resume_access(self) -> None:
        """Let a thread continue that has stopped at a file access."""
        if (accesses := self._accesses) is not None:
            accesses.go_on()

    @contextmanager
    def recording(self, checks: Mapping[str, Any]) -> Iterator[None]:
        """Record the block for these of `Settings.checks`."""
        __tracebackhide__ = True
        with ExitStack() as stack:
            if "gpus" in checks:
                from pytest_ddp._probe.gpus import GpuRecorder

                stack.enter_context(GpuRecorder(self._journal, ["gpus"]).running())
            if checks.keys() - {"gpus"}:
                self.observer.start()
                stack.enter_context(self._step_events.held())
            if on_loop := [check for check in _ON_LOOP if check in checks]:
                stack.enter_context(LoopRecorder(self._journal, on_loop).running())
            if "check_sync" in checks:
                replicas = ReplicaRecorder(
                    self._journal, self.observer.models, checks["check_sync"]
                )
                stack.enter_context(replicas.running())
            plans = checks.get("job", ())
            training = next((plan for plan in plans if isinstance(plan, TrainingPlan)), None)
            if "survey" in checks:
                stack.enter_context(SurveyRecorder(self._journal).running())
            if "survey" in checks or training:
                stack.enter_context(OutputRecorder(self._journal, training).running())
            for plan in plans:
                stack.enter_context(self._recorder_for(plan).running())
            yield

    @contextmanager
    def running_body(self, checks: Mapping[str, Any]) -> Iterator[None]:
        """Like `recording`, for a test's body, an example, a function or a script."""
        __tracebackhide__ = True
        if checks:
            self._journal.add(events.BodyBegan(now()))
        with self.recording(checks), steps.counting_afresh():
            yield

    @contextmanager
    def injecting(
        self, sent: Sequence[list[Any]], before_each: Callable[[], None]
    ) -> Iterator[None]:
        """Fire a request's faults within the block. Each is written to the journal first."""
        __tracebackhide__ = True
        faults = [Fault(kind, step=step, rank=rank) for kind, step, rank in sent]

        def announce(position: int, kind: str) -> None:
            self._journal.write(events.FaultInjected(now(), kind, position))
            before_each()

        with injecting(faults, self._rank, announce):
            yield

    @contextmanager
    def ending_job(self, job: JobStart | None, end: Callable[[], NoReturn]) -> Iterator[None]:
        """Call `end` once a job is past its last step. Enter it before any recorder starts."""
        __tracebackhide__ = True
        if job is None or not job.last_step:
            yield
            return
        last = LastStep(job, self._world_size, end)
        with steps.before_update.subscribed(lambda update: last.before_update(self._rank, update)):
            yield

    def _recorder_for(self, plan: JobPlan) -> Recorder:
        if isinstance(plan, PreemptionPlan):
            self._preemption = PreemptionRecorder(self._journal, plan, self._rank)
            return self._preemption
        return (Leader if plan.baseline is None else Follower)(self._journal, plan)

    def _own_stops(self) -> list[Stop]:
        return [stop for stop in self._stops if stop.rank == self._rank]

    def _follow(self, watch: Watch) -> None:
        self._stops = watch.stops
        stops = [] if self._journal.is_held else self._own_stops()
        self._accesses = AccessWatcher(self._journal, self.observer.threads, watch, stops)
        if watch.originals:
            self._until_next_request.enter_context(keeping_originals(watch.originals))
        self._until_next_request.callback(self._accesses.close)
        if watch.late_site:
            late = self.observer.late_results or LateResults(self._journal)
            late.site, self.observer.late_results = watch.late_site, late
        if watch.counts_steps:
            self._until_answer.enter_context(self._step_events.held())
