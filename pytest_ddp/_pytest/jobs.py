"""Running a user's whole job on new processes and in a sandbox, once or many times.

`ddp_group.record` makes one run. `assert_same_training` and `assert_survives_preemption` make many.
"""

import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from pytest_ddp._common import cautions
from pytest_ddp._common.errors import is_peer_loss
from pytest_ddp._common.text import name_ranks
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import unpickling
from pytest_ddp._config.settings import Settings
from pytest_ddp._protocol.jobs import JobPlan
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._pytest import reports, sandboxes
from pytest_ddp._pytest.driver import Driver, FunctionCall, raise_rank_error
from pytest_ddp._pytest.output import Progress
from pytest_ddp._rules.explanation import OPT_OUT
from pytest_ddp._run.scripts import Script
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import RequestResult
from pytest_ddp.trace import Trace, events

#: A job whose script has been found, and whose arguments have the folder filled in.
ReadyJob = Callable[[Path], object] | Script
#: In a script's arguments, it stands for the job's folder.
FOLDER = "{folder}"


@dataclass(frozen=True)
class Job:
    """A whole training job, for `ddp_group.record` and for the checks that run one many times."""

    #: A function that each rank calls with a folder, or a script and its arguments. In those,
    #: "{folder}" stands for the folder, and "{world_size}" for the number of ranks.
    command: Callable[[Path], object] | Sequence[object]
    _: KW_ONLY
    #: A script's working folder, and the variables that it gets besides the test's.
    cwd: str | PathLike[str] | None = None
    environ: Mapping[str, object] | None = None
    #: Start the script once, and follow it into the ranks that it starts.
    own_ranks: bool = False

    def __post_init__(self) -> None:
        __tracebackhide__ = True
        if not isinstance(self.own_ranks, bool):
            raise TypeError(f"own_ranks must be True or False, got {self.own_ranks!r}")
        if callable(self.command) and (self.cwd is not None or self.environ or self.own_ranks):
            raise ValueError(
                f"Job takes cwd=, environ= and own_ranks= for a script, got {self.command!r}; "
                "give it a list with a script and its arguments, or leave them out"
            )


#: A command alone also serves as a job.
AnyJob = Job | Callable[[Path], object] | Sequence[object]


@dataclass(frozen=True)
class JobRun:
    """One run of a job, however it has ended."""

    result: RequestResult
    trace: Trace
    #: What each rank's function has returned; empty for a script, and for a run that has failed.
    returned: list[Any]
    #: The ranks that have lost the connection to another.
    cut_off: list[int]
    #: What the ranks have printed, and the report on the run if it has failed.
    output: str
    report: str

    @property
    def has_finished(self) -> bool:
        return self.result.verdict.status == "passed"

    def show_output(self) -> None:
        print(self.output, end="", file=sys.stderr)


@dataclass(frozen=True)
class _Stopped:
    """Stands for the result of a function that has raised, as one may after SIGTERM."""

    lost_peer: bool


class JobRunner:
    """Makes the runs of one check, with the settings of a `ddp_group`.

    All that the runs write is below `home`: the job's folder, and their view of all other files.
    So a run finds what the one before has left, until `clear` is called. The folder has one path
    throughout, since a job may log or store that. The ranks may also write in `scratch`.
    """

    def __init__(self, check: str, driver: Driver, settings: Settings, scratch: Path) -> None:
        self._check, self._driver, self.settings = check, driver, settings
        self.scratch, self.home, self.folder = scratch, scratch / "run", scratch / "run" / "job"
        self._progress = Progress(driver.item)
        self._refused: set[str] = set()

    def prepare(self, job: AnyJob) -> ReadyJob:
        __tracebackhide__ = True
        job = job if isinstance(job, Job) else Job(job)
        if callable(command := job.command):
            return command
        if isinstance(command, str | bytes) or not isinstance(command, Sequence) or not command:
            raise TypeError(
                f"{self._check} takes a function of a folder, or a list with a script and its "
                f"arguments, got {command!r}; write, for example, ['train.py', '--out', '{FOLDER}']"
            )
        filled = [str(argument).replace(FOLDER, str(self.folder)) for argument in command]
        return named_script(self._check, replace(job, command=filled))

    def clear(self) -> None:
        """Let the next run be the job's first, with an empty folder."""
        __tracebackhide__ = True
        sandboxes.remove_folder(self.home)
        self.folder.mkdir(parents=True)

    def run(
        self,
        job: ReadyJob,
        stage: str,
        world_size: int,
        plan: JobPlan | None,
        steering: Steering | None = None,
        *,
        may_stop: bool = False,
        extra_seconds: float = 0.0,
    ) -> JobRun:
        """Run the job. With `may_stop`, a function may raise, and the other ranks go on."""
        __tracebackhide__ = True
        self._progress.begin_run(stage, extra_seconds)
        config, view, returned = self._driver.item.config, self.home / "sandbox", list[Any]()
        with sandboxes.open_sandbox(
            config, self.settings, view, shared=[self.scratch], job_folder=self.folder
        ) as sandbox:
            settings = replace(
                self.settings, world_size=world_size, extra_seconds=extra_seconds, sandbox=sandbox
            )
            if not (isinstance(job, Script) and job.own_ranks):
                # A node keeps its GPUs when fewer ranks run on it.
                gpus = max(own.layout.virtual_gpus for own in (settings, self.settings))
                settings = replace(settings, virtual_gpus=gpus or None)
            with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
                if isinstance(job, Script):
                    result = self._driver.launch_script(settings, job, steering, plan=plan)[1]
                else:
                    call: FunctionCall = _call_job, (job, self.folder, may_stop), {}
                    try:
                        result = self._driver.call_function(settings, call, steering, plan=plan)
                    finally:
                        self._driver.discard_ranks(settings)
            self._explain_sandbox(sandbox, result, output.getvalue())
        verdict, outcomes, report = result.verdict, result.outcomes, ""
        if verdict.status in ("skipped", "xfailed"):
            reports.raise_for(verdict)
        if verdict.status != "passed":  # Without the advice to turn off what a check needs.
            report = "".join(map(str, reports.describe(verdict, config.rootpath)))
            report = report.replace(f"\n{OPT_OUT}", "").rstrip()
        elif not isinstance(job, Script):
            from pytest_ddp._state import shards  # It imports torch.

            returned = shards.joined([unpickling.loads(own.payload, "cpu") for own in outcomes])
        cut_off = [outcome.rank for outcome in outcomes if outcome.peer_lost]
        cut_off += [r for r, v in enumerate(returned) if isinstance(v, _Stopped) and v.lost_peer]
        # A steering's trace has every call, and the request's only the first from each line.
        trace = steering.traces[-1] if steering and steering.traces else result.trace or Trace([])
        return JobRun(result, trace, returned, cut_off, output.getvalue(), report)

    def _explain_sandbox(self, sandbox: Sandbox, result: RequestResult, output: str) -> None:
        """Add what the sandbox has refused to a failed run's report, and else remark on it once."""
        __tracebackhide__ = True
        causes = [cause.outcome for cause in result.verdict.causes]
        failure = "\n".join(f"{cause.summary}\n{cause.details}\n{output}" for cause in causes)
        sandboxes.require_room(sandbox, failure)
        refused = sandboxes.refusals(sandbox)
        if not causes:
            sandboxes.remark_on([text for text in refused if text not in self._refused])
            self._refused.update(refused)
        elif text := sandboxes.explain_refusals(refused, failure):
            result.verdict.notes.append(f"\n{text}")


@contextmanager
def running_jobs(check: str, driver: Driver, settings: Settings) -> Iterator[JobRunner]:
    """Give a check its runner, with a folder below pytest's temporary one that lasts as long."""
    __tracebackhide__ = True
    if settings.inject:
        raise ValueError(f"{check} takes no faults, got inject=; leave that out")
    scratch = sandboxes.new_folder_name(driver.item.config, "job")
    try:
        with sandboxes.naming_full_disk(scratch), cautions.accepting(settings.accept):
            scratch.mkdir(0o700)
            yield JobRunner(check, driver, replace(settings, explore=False), scratch)
    finally:
        sandboxes.remove_folder(scratch)


def record(driver: Driver, settings: Settings, job: AnyJob) -> Trace:
    """Do the work of `ddp_group.record`."""
    __tracebackhide__ = True
    with running_jobs("ddp_group.record", driver, replace(settings, is_recorded=True)) as runner:
        ready = runner.prepare(job)
        runner.clear()
        run = runner.run(ready, "recording the job", settings.world_size, None)
        run.show_output()
        driver.judge_call(settings, run.result, is_raised=True)
        if not run.has_finished:
            raise_rank_error(run.result)
        if reason := _why_incomplete(run.trace):
            cautions.nothing_compared(f"ddp_group.record has no complete trace: {reason}")
    return run.trace


def _why_incomplete(trace: Trace) -> str:
    if ranks := [rank.rank for rank in trace.ranks if rank.events_of(events.RecordingStopped)]:
        return f"the recording of collectives stopped on {name_ranks(ranks)}; see the warnings"
    if ranks := [rank.rank for rank in trace.ranks if not rank.events_of(events.RecordingEnded)]:
        return (
            f"on {name_ranks(ranks)} the script never imported torch, or its process was replaced "
            "or left without its exit handlers; see in its output why"
        )
    return ""


def _call_job(function: Callable[[Path], object], folder: Path, may_stop: bool) -> object:
    """In a rank, call the job. An exit with code 0 is as good as a return."""
    __tracebackhide__ = True
    from pytest_ddp._state import shards

    try:
        return shards.detached(function(folder))
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        if may_stop:
            return _Stopped(is_peer_loss(error))
        if isinstance(error, SystemExit) and not error.code:
            return None
        raise


def named_script(caller: str, job: Job) -> Script:
    """Check the arguments of `run_script`, or a job's list, and return the script they name."""
    __tracebackhide__ = True
    assert not callable(job.command)
    path, *args = map(str, job.command)
    folder = os.path.abspath(os.curdir if job.cwd is None else job.cwd)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"{caller} found no folder at cwd={folder!r}")
    target = path if path == "-m" else os.path.normpath(os.path.join(folder, path))
    if path != "-m" and not os.path.isfile(target):
        raise FileNotFoundError(
            f"{caller} found no script at {path!r}; a relative path starts from {folder!r}"
        )
    if path == "-m" and not (args and all(map(str.isidentifier, args[0].split(".")))):
        raise ValueError(
            f"{caller} takes a module's name after '-m', got {tuple(args[:1])!r}; write, for "
            "example, '-m', 'package.train'"
        )
    environ = {name: str(value) for name, value in (job.environ or {}).items()}
    return Script([target, *args], environ, folder, job.own_ranks)
