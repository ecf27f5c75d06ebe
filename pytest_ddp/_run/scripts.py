"""Running a training script the way torchrun does, and judging it as a test's ranks are judged.

`run` needs neither pytest nor a test:

    settings = Settings(world_size=2, check_sync=True)
    processes, result = run(Script(["train.py"], {}, os.getcwd()), RunSpec(settings))
    print(result.verdict.status, result.trace)
"""

import math
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_ddp._common import clock, stacks
from pytest_ddp._common.environment import hash_seed, loopback_variables, rank_environ
from pytest_ddp._common.text import describe_exit
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._config.settings import DEFAULT_TIMEOUT, Settings
from pytest_ddp._process.assignments import hosted_store, local_assignments
from pytest_ddp._process.client import RankProcess
from pytest_ddp._process.script_sources import ScriptSources
from pytest_ddp._protocol.debugging import DebuggerOptions, MayExit
from pytest_ddp._protocol.jobs import JobPlan
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import RunScript
from pytest_ddp._protocol.verdict import Verdict, merge
from pytest_ddp._run.judge import judged
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import Deadline, Onlookers, RequestResult, Supervisor, WatchedRanks
from pytest_ddp._sandbox import wandb_account

#: How long the others may go on after one process has failed, before they get SIGTERM.
_GRACE = 2.0
#: torchrun's time between SIGTERM and SIGKILL.
KILL_AFTER = 30.0
_KILL_TIMEOUT = 4.0
#: The characters at the end of stderr in which a crash's stack is looked for.
_STDERR_SEARCHED = 1 << 20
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
    """A script as a user names it."""

    #: A file or `-m` and a module, and then the script's arguments.
    argv: list[str]
    #: The variables to add, and the working folder.
    environ: Mapping[str, str]
    cwd: str


@dataclass(frozen=True)
class RunSpec:
    """How to run a script, and who looks on."""

    #: The world size, the checks and rules, the faults to inject and the sandbox.
    settings: Settings
    seconds: float = DEFAULT_TIMEOUT
    #: The GPUs that the caller has leased; with none, the script runs on the CPU.
    gpus: Sequence[str] = ()
    #: The variables that it inherits. By default this process's, less the user's W&B account.
    environ: Mapping[str, str] | None = None
    steering: Steering | None = None
    #: What a check of a whole job asks of the ranks.
    plan: JobPlan | None = None
    #: Servers that are kept between runs, so that later ones start sooner.
    sources: ScriptSources | None = None
    may_fork: bool = False
    #: The name under which coverage is measured, and coverage's settings.
    name: str = ""
    coverage: dict[str, Any] | None = None
    onlookers: Onlookers = field(default_factory=Onlookers)
    debugger: DebuggerOptions = field(default_factory=DebuggerOptions)
    on_failure: OnFailure | None = None
    #: What a timer of the caller's raises in the wait. That counts as running out of time.
    alarms: tuple[type[BaseException], ...] = ()


def run(script: Script, spec: RunSpec) -> tuple[list[ScriptResult], RequestResult]:
    """Run the script once for each rank. Return how each process ended, and what that comes to.

    The verdict includes what the rules find. There is a trace if the settings have a check, a rule
    or `is_recorded`.
    """
    __tracebackhide__ = True
    settings = spec.settings
    with ExitStack() as stack:
        processes = _start(script, spec, stack)
        store = Path(processes[0].server.scratch, f"store-{os.urandom(4).hex()}")
        stack.callback(store.unlink, missing_ok=True)
        request = RunScript(
            spec.name,
            script.argv,
            settings.world_size,
            settings.check_collectives,
            spec.coverage,
            spec.debugger,
            settings.sandbox,
            str(store),
            rank=0,
        )
        request = settings.instruct(request, spec.plan)
        requests = [replace(request, rank=process.rank) for process in processes]
        supervisor = ScriptSupervisor(processes, spec)
        supervisor.send(requests, 0, spec.steering)
        try:
            result = supervisor.wait(Deadline.after(spec.seconds))
        except spec.alarms:
            result = supervisor.wait(Deadline(-math.inf, spec.seconds))
    return supervisor.results, judged(result, settings)


def _start(script: Script, spec: RunSpec, stack: ExitStack) -> list[RankProcess]:
    """Start a process for each rank, with torchrun's variables. `stack` ends them."""
    settings, inherited = spec.settings, spec.environ
    if inherited is None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pytest-ddp-"))
        offline = wandb_account.offline(os.environ, folder)
        inherited = os.environ if settings.reaches_wandb else offline
    sources = spec.sources or stack.enter_context(closing(ScriptSources()))
    rendezvous = loopback_variables(stack.enter_context(hosted_store()), store_is_hosted=True)
    # While exploring, only the one run that is meant to has different hash seeds.
    seeds = settings.hash_seeds or ("same" if spec.steering else "")
    environs = []
    for rank, own in enumerate(local_assignments(settings.layout, spec.gpus)):
        variables = {**own.variables, **rendezvous, **hash_seed(seeds, rank), **script.environ}
        environs.append(rank_environ(inherited, variables, rank))
    starts = sources.start(
        script.argv, environs, script.cwd, may_fork=spec.may_fork, cuda=bool(spec.gpus)
    )
    processes = []
    for rank, (server, command) in enumerate(starts):
        process = RankProcess(rank, server, command, environs[rank], script.cwd)
        processes.append(stack.enter_context(closing(process)))
        stack.callback(_kill, [process])
    return processes


class ScriptSupervisor(Supervisor):
    """Waits until each process has exited, and ends them as torchrun would."""

    tick = 0.02

    def __init__(self, processes: list[RankProcess], spec: RunSpec) -> None:
        # The output is kept whole, for the results.
        onlookers = replace(spec.onlookers, show_output=lambda ranks: None)
        is_checked = spec.settings.check_collectives
        super().__init__(WatchedRanks(processes, onlookers, check_collectives=is_checked))
        #: Once the wait is over, how each process has ended.
        self.results: list[ScriptResult] = []
        #: While it is set, each process that has ended its script waits to be let go.
        self._on_failure = spec.on_failure if spec.debugger.post_mortem else None
        self._terminate_at = math.inf
        #: The ranks that had not ended when they were sent a signal.
        self._signalled: set[int] = set()

    def stop(self) -> None:
        """Kill the processes, and take in what they said last."""
        self._offer_post_mortem()
        self._is_stopping = True
        self._signalled.update(self._pending)
        _kill(self._ranks)
        while self._read(0):
            pass
        self._pending.clear()

    def _note_exit(self, process: RankProcess, code: int) -> None:
        super()._note_exit(process, code)
        if code:
            self._terminate_at = min(self._terminate_at, clock.seconds() + _GRACE)

    def _act(self, deadline: Deadline) -> None:
        now = clock.seconds()
        if self._diagnosis or (self._is_stopping and now > deadline.at):
            self.stop()
        elif now > self._terminate_at and not self._is_stopping:
            self._is_stopping = True
            self._signalled.update(self._pending)
            for process in self._pending.values():
                process.signal(signal.SIGTERM)
                process.signal(signal.SIGKILL, after=KILL_AFTER)
        elif now > deadline.at:
            self.time_out(deadline.seconds)
        self._offer_post_mortem()

    def _finish(self, deadline: Deadline) -> None:
        self._examine(Deadline.after(0))
        self._offer_post_mortem()
        self.results = [_result_of(process) for process in self._ranks]
        self._outcomes = {result.rank: self._final_outcome(result) for result in self.results}

    def _offer_post_mortem(self) -> None:
        """Once there is a first cause, or all have ended well, let the processes go."""
        if self._on_failure is None:
            return
        verdict = merge(list(self._outcomes.values()), diagnosis=self._diagnosis)
        is_undecided = self._monitor is not None and self._monitor.is_undecided
        is_over = len(self._outcomes) == len(self._ranks) and not is_undecided
        if verdict.status == "failed" or is_over:
            on_failure, self._on_failure, known = self._on_failure, None, len(verdict.notes)
            on_failure(self._ranks, verdict)
            self._notes += verdict.notes[known:]
            for process in self._ranks:
                process.interrupts.send(MayExit())

    def _final_outcome(self, result: ScriptResult) -> RankOutcome:
        """Fail a process for what it has said, or for its exit code: either may hide a failure."""
        rank, code = result.rank, result.returncode
        said = self._outcomes.get(rank) or RankOutcome(rank, "failed", origin="crash")
        if said.origin in ("timeout", "diagnosis"):
            return said
        if code and rank in self._signalled:
            summary = f"{describe_exit(code)} on being stopped"
            return RankOutcome(rank, "stopped", summary, notices=said.notices)
        if said.status == "failed" and said.origin != "crash":
            return replace(said, details=said.details or _last_words(result))
        if code == 0:
            return RankOutcome(rank, "passed", warnings=said.warnings, notices=said.notices)
        frames = stacks.parse_dump(result.stderr[-_STDERR_SEARCHED:])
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
    lines = result.stderr[-_STDERR_SEARCHED:].splitlines()[-_LAST_LINES:]
    return "\n".join(["Its stderr ends with:", *lines]) if lines else ""


def _kill(processes: Sequence[RankProcess]) -> None:
    for process in processes:
        process.signal(signal.SIGKILL)
    for process in processes:
        process.server.wait_for_exit([process.child], _KILL_TIMEOUT)


def _result_of(process: RankProcess) -> ScriptResult:
    code = -signal.SIGKILL if process.child.code is None else process.child.code
    return ScriptResult(process.rank, code, process.stdout.text(), process.stderr.text())
