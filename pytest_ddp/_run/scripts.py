"""Running a training script the way torchrun does, and judging it as a test's ranks are judged."""

import math
import select
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_ddp._common import clock, stacks
from pytest_ddp._common.environment import hash_seed, loopback_variables, rank_environ
from pytest_ddp._common.text import describe_exit, label_lines
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._process.assignments import RankAssignment, hosted_store
from pytest_ddp._process.client import RankProcess
from pytest_ddp._process.script_sources import ScriptSources
from pytest_ddp._protocol.debugging import MayExit
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import RunScript
from pytest_ddp._protocol.verdict import Verdict, merge
from pytest_ddp._run import post_mortem
from pytest_ddp._run.group import RequestResult
from pytest_ddp._run.limits import Deadline
from pytest_ddp._run.onlookers import Onlookers, record
from pytest_ddp._run.steering import Steering

#: How long the others may go on after one process has failed, before they get SIGTERM.
_GRACE = 2.0
#: torchrun's time between SIGTERM and SIGKILL.
KILL_AFTER = 30.0
_KILL_TIMEOUT = 4.0
_TICK = 0.02
_ECHO_LIMIT = 1 << 20
_LAST_LINES = 20

#: Under `--pdb`, it is told of the first failure while the processes are still there.
OnFailure = Callable[[Sequence[RankProcess], Verdict], None]


@dataclass(frozen=True)
class ScriptResult:
    """How one process of `ddp_group.run_script` ended."""

    rank: int
    #: Negative for a signal: -15 if it was terminated because another process failed.
    returncode: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Script:
    """A script as a test names it."""

    #: A file or `-m` and a module, and then the script's arguments.
    argv: list[str]
    #: The variables to add, and the working folder.
    environ: Mapping[str, str]
    cwd: str


@dataclass(frozen=True)
class ScriptJob:
    """What to run, and in which surroundings."""

    #: It is given to each rank, with that rank's number.
    request: RunScript
    assignments: list[RankAssignment]
    #: The test's own variables, and then those that win over the launcher's too.
    environ: Mapping[str, str]
    overrides: Mapping[str, str]
    cwd: str
    seconds: float
    may_fork: bool
    steering: Steering | None
    #: As in `Settings`.
    hash_seeds: str
    onlookers: Onlookers
    on_failure: OnFailure


def run_script(sources: ScriptSources, job: ScriptJob) -> tuple[list[ScriptResult], RequestResult]:
    """Run the script once for each rank, and echo its output. Return results and verdict."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        rendezvous = loopback_variables(stack.enter_context(hosted_store()), store_is_hosted=True)
        environs = [
            rank_environ(
                job.environ,
                {
                    **one.variables,
                    **rendezvous,
                    **hash_seed(job.hash_seeds, one.rank),
                    **job.overrides,
                },
                one.rank,
            )
            for one in job.assignments
        ]
        on_gpus = job.assignments[0].device != "cpu"
        starts = sources.start(
            job.request.argv, environs, job.cwd, may_fork=job.may_fork, cuda=on_gpus
        )
        processes: list[RankProcess] = []
        store = Path(starts[0][0].scratch, f"store-{os.urandom(4).hex()}")
        stack.callback(store.unlink, missing_ok=True)
        for rank, (server, command) in enumerate(starts):
            process = RankProcess(rank, server, command, environs[rank], job.cwd)
            processes.append(stack.enter_context(closing(process)))
            stack.callback(_kill, [process])
        supervisor = _Supervisor(processes, job)
        request = replace(job.request, watch=supervisor.watch, store=str(store))
        for process in processes:
            process.requests.send(replace(request, rank=process.rank))
        supervisor.wait(Deadline.after(job.seconds))
        results, step = supervisor.conclude()
    for result in results:
        sys.stdout.write(label_lines(result.rank, result.stdout[-_ECHO_LIMIT:]))
        sys.stderr.write(label_lines(result.rank, result.stderr[-_ECHO_LIMIT:]))
    return results, step


class _Supervisor:
    """Follows a script's processes until all have ended, and ends them as torchrun would."""

    def __init__(self, processes: list[RankProcess], job: ScriptJob) -> None:
        request, steering = job.request, job.steering
        self._processes, self._prompts = processes, job.onlookers.prompts
        #: While it is set, each process that has ended its script waits to be let go.
        self._on_failure = job.on_failure if request.debugger.post_mortem else None
        self._notes: list[str] = []
        self._journals = job.onlookers.journals_of(processes)
        self._journals.begin_request(request)
        self.watch = job.onlookers.watch_for(
            steering if request.check_collectives else None, self._journals
        )
        self._monitor = job.onlookers.monitor_for(self._journals)
        self._monitor.begin_request(request, steering)
        if steering is not None:
            steering.begin_request(request.id, len(processes))
        self._is_diagnosing = request.check_collectives
        self._outcomes: dict[int, RankOutcome] = {}
        self._messages: dict[int, list[Message]] = {process.rank: [] for process in processes}
        self._diagnosis: RankOutcome | None = None
        self._activity = ""
        self._terminate_at = math.inf
        #: The ranks that had not ended when they were sent a signal.
        self._stopped: set[int] = set()

    def wait(self, deadline: Deadline) -> None:
        """Return once every process is gone."""
        try:
            while self._take_news() and self._diagnosis is None:
                if clock.seconds() > self._terminate_at:
                    self._terminate()
                if clock.seconds() > deadline.at:
                    break
                self._serve_prompts()
                self._examine(deadline)
                self._offer_post_mortem()
                self._sleep()
            else:
                self._examine(Deadline.after(0))
        except pytest.fail.Exception:  # pytest-timeout ended the wait; the stacks are still wanted.
            self._time_out(deadline.seconds)
        if self._running() and self._diagnosis is None and not self._stopped:
            self._time_out(deadline.seconds)
        self._offer_post_mortem()
        self._stopped |= {process.rank for process in self._running()}
        _kill(self._processes)
        self._take_news()

    def conclude(self) -> tuple[list[ScriptResult], RequestResult]:
        """Return how each process ended, and the verdict on them all."""
        results = [
            ScriptResult(one.rank, _code(one), one.stdout.text(), one.stderr.text())
            for one in self._processes
        ]
        outcomes = [self._final_outcome(result) for result in results]
        verdict = merge(outcomes, diagnosis=self._diagnosis)
        if self._activity:
            verdict.notes.append(f"\n{self._activity}")
        verdict.notes.extend(self._notes)
        recording = record(self._monitor, verdict, outcomes)
        trace = self._journals.end_request(self._monitor)
        return results, RequestResult(
            verdict, outcomes, [], False, self._messages, recording, trace
        )

    def _serve_prompts(self) -> None:
        had_quit = self._prompts.quit is not None
        self._prompts.serve(self._processes, may_stop=not self._stopped)
        if not had_quit:
            self._diagnosis = self._prompts.quit or self._diagnosis

    def _offer_post_mortem(self) -> None:
        """Once there is a first cause, or all have ended well, let the processes go."""
        if self._on_failure is None:
            return
        outcomes = list(self._outcomes.values())
        verdict = merge(outcomes, diagnosis=self._diagnosis)
        is_over = len(outcomes) == len(self._processes) and not self._monitor.is_undecided
        if verdict.status == "failed" or is_over:
            on_failure, self._on_failure, known = self._on_failure, None, len(verdict.notes)
            on_failure(self._processes, verdict)
            self._notes = verdict.notes[known:]
            for process in self._processes:
                process.interrupts.send(MayExit())

    def _running(self) -> list[RankProcess]:
        return [process for process in self._processes if process.child.code is None]

    def _take_news(self) -> bool:
        """Read what the processes have said, and note their exits. Say whether any still runs."""
        for process in self._processes:
            process.server.check()
            code, channel = process.child.code, process.requests
            while not channel.at_eof and channel.is_readable(0):
                channel.pump()
            while channel.inbox:
                if isinstance(message := channel.inbox.popleft(), RankOutcome):
                    self._note(message)
                else:
                    self._messages[process.rank].append(message)
            if code is not None and process.rank not in self._outcomes:
                self._note(post_mortem.crash_outcome(process, describe_exit(code)))
            if code:
                self._terminate_at = min(self._terminate_at, clock.seconds() + _GRACE)
        return bool(self._running())

    def _note(self, outcome: RankOutcome) -> None:
        self._outcomes.setdefault(outcome.rank, outcome)

    def _examine(self, deadline: Deadline) -> None:
        self._monitor.steer(self._processes, self._outcomes)
        # What a process does once it has been told to stop proves nothing.
        if self._is_diagnosing and self._diagnosis is None and not self._stopped:
            self._diagnosis = self._monitor.examine(self._outcomes, deadline.at - clock.seconds())

    def _sleep(self) -> None:
        poller = select.poll()
        for process in self._running():
            poller.register(process.server.channel, select.POLLIN)
        poller.poll(_TICK * 1000)

    def _terminate(self) -> None:
        for process in self._running():
            if process.rank not in self._stopped:
                self._stopped.add(process.rank)
                process.signal(signal.SIGTERM)
                process.signal(signal.SIGKILL, after=KILL_AFTER)

    def _time_out(self, seconds: float) -> None:
        monitor, late = self._monitor, self._running()
        self._activity = monitor.activity(self._outcomes.keys()) if self._is_diagnosing else ""
        awaited = monitor.awaited_calls() if self._is_diagnosing else None
        for outcome in post_mortem.timeout_outcomes(late, seconds, awaited, monitor.needed_ranks()):
            self._outcomes[outcome.rank] = outcome
        self._stopped |= {process.rank for process in late}

    def _final_outcome(self, result: ScriptResult) -> RankOutcome:
        """Fail a process for what it has said, or for its exit code: either may hide a failure."""
        rank, code = result.rank, result.returncode
        said = self._outcomes.get(rank) or RankOutcome(rank, "failed", origin="crash")
        if said.origin in ("timeout", "diagnosis"):
            return said
        if code and rank in self._stopped:
            summary = f"{describe_exit(code)} on being stopped"
            return RankOutcome(rank, "stopped", summary, notices=said.notices)
        if said.status == "failed" and said.origin != "crash":
            return replace(said, details=said.details or _last_words(result))
        if code == 0:
            return RankOutcome(rank, "passed", warnings=said.warnings, notices=said.notices)
        frames = stacks.parse_dump(result.stderr[-_ECHO_LIMIT:])
        return RankOutcome(
            rank,
            "failed",
            describe_exit(code),
            details=stacks.format_stacks(frames) or _last_words(result),
            origin="crash",
            at=said.at or time.time(),
            fatal=True,
            notices=said.notices,
        )


def _last_words(result: ScriptResult) -> str:
    """Return the end of stderr, which is all that explains an exit with no traceback."""
    lines = result.stderr[-_ECHO_LIMIT:].splitlines()[-_LAST_LINES:]
    return "\n".join(["Its stderr ends with:", *lines]) if lines else ""


def _kill(processes: Sequence[RankProcess]) -> None:
    for process in processes:
        process.signal(signal.SIGKILL)
    for process in processes:
        process.server.wait_for_exit([process.child], _KILL_TIMEOUT)


def _code(process: RankProcess) -> int:
    return -signal.SIGKILL if process.child.code is None else process.child.code
