"""Running a user's whole job on new processes and in a sandbox, once or many times.

`ddp_group.record` makes one run. `assert_same_training` and `assert_survives_preemption` make many.
"""

import io
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pytest_ddp._common import cautions, disks
from pytest_ddp._common.errors import is_peer_loss
from pytest_ddp._common.text import name_ranks
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import unpickling
from pytest_ddp._config.keys import RECORDING
from pytest_ddp._config.settings import Settings
from pytest_ddp._protocol.jobs import JobPlan, JobStart
from pytest_ddp._protocol.processes import PeakMemory
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._pytest import job_files, placeholders, reports, sandboxes
from pytest_ddp._pytest.commands import AnyJob as AnyJob
from pytest_ddp._pytest.commands import Job, is_argument_list, named_script
from pytest_ddp._pytest.driver import Driver, FunctionCall, raise_rank_error
from pytest_ddp._pytest.output import Progress
from pytest_ddp._rules.explanation import OPT_OUT
from pytest_ddp._run.script_spec import Script
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import RequestResult
from pytest_ddp._sandbox.view import FileView, is_below
from pytest_ddp.trace import Finding, Trace, events
from pytest_ddp.trace.finding import raise_unless_accepted


@dataclass(frozen=True)
class ReadyJob:
    """A job whose script has been found, and in which "{folder}" is filled in."""

    target: Callable[[Path], object] | Script
    #: The working folder, with no link in its path.
    cwd: str
    steps: int = 0
    checkpoint: str = ""
    resume: Sequence[str] = ()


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
        self._progress: Progress | None = Progress(driver.item)
        self._refused: set[str] = set()
        #: By label, the folders in which the latest job's files are watched, as it names them.
        self.watched = {"": str(self.folder)}
        self._numbers = itertools.count()
        #: Where the first run that went from the job's start to its end has left its marks.
        self._first_marks = ""
        #: The most memory that the ranks of one run have needed; 0 if that is not known.
        self.peak_bytes = 0

    @property
    def has_real_gpus(self) -> bool:
        return self._driver.has_real_gpus(self.settings)

    def with_own_home(self, home: Path | None = None) -> "JobRunner":
        """Return a runner for one run beside others. It shows no progress."""
        other = JobRunner(self._check, self._driver, self.settings, self.scratch)
        other.home = home or self.new_scratch_name()
        other.folder, other._progress = other.home / "job", None
        other._numbers, other._first_marks = self._numbers, self._first_marks
        other._refused, other.watched = self._refused, self.watched
        return other

    def begin_stage(self, stage: str, extra_seconds: float = 0.0) -> None:
        """Say what the next run is for, and give it the test's time limit anew."""
        if self._progress is not None:
            self._progress.begin_run(stage, extra_seconds)

    def note_run(self, run: JobRun, plan: JobPlan | None) -> None:
        """A check is about to judge this run."""
        self.peak_bytes = max(self.peak_bytes, sum(own.size for own in run.result.said(PeakMemory)))

    def prepare(self, job: AnyJob) -> ReadyJob:
        __tracebackhide__ = True
        job = job if isinstance(job, Job) else Job(job)
        if callable(command := job.command):
            return ReadyJob(command, os.path.realpath(os.getcwd()), job.steps or 0)
        if not (is_argument_list(command) and command):
            raise TypeError(
                f"{self._check} takes a function of a folder, or a list with a script and its "
                f"arguments, got {command!r}; write, for example, ['train.py', '--lr', '0.1']"
            )
        fill = partial(placeholders.filled, placeholder=placeholders.FOLDER, value=self.folder)
        script = placeholders.throughout(named_script(self._check, job), fill)
        checkpoint = fill(str(job.checkpoint or ""))
        resume = [fill(str(argument)) for argument in job.resume or ()]
        return ReadyJob(script, os.path.realpath(script.cwd), job.steps or 0, checkpoint, resume)

    def written_folders(self) -> dict[str, Path]:
        """Return folders that hold all that the job has written since `clear`, and nothing else.

        The label of the job's folder is "". Others read as "in the working folder" or "on node02".
        Only read them, and not after the next run or the next call.
        """
        return {label: path for label, _, path in self._written()}

    def written_files(self) -> Iterator[tuple[str, str, Path]]:
        """Yield all in those folders: their label, its path as the job knows it, and on disk."""
        for label, real, folder in self._written():
            for path in list(disks.entries(folder))[1:]:
                yield label, os.path.join(real, path.relative_to(folder)), path

    def new_scratch_name(self) -> Path:
        return self.scratch / f"kept-{next(self._numbers)}"

    def locate(self, path: str) -> Path:
        """Return where a file is on disk that the job, on its first node, knows by this path."""
        if is_below(path, [str(self.scratch)]) or not (self.home / "sandbox").is_dir():
            return Path(path)
        return Path(FileView(str(self.home / "sandbox")).find(path).on_disk)

    def clear(self) -> None:
        """Let the next run be the job's first, with an empty folder."""
        __tracebackhide__ = True
        sandboxes.remove_folder(self.home)
        self.folder.mkdir(parents=True)

    def raise_for(self, findings: Iterable[Finding]) -> None:
        """Raise for findings that come from several runs, so that no one run's timeline fits."""
        __tracebackhide__ = True
        if RECORDING in (stash := self._driver.item.stash):
            del stash[RECORDING]
        raise_unless_accepted(findings)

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
        other_seeds: bool = False,
    ) -> JobRun:
        """Run the job. It is a restart if it finds what an earlier run has left.

        With `may_stop`, a function may raise, and the other ranks go on. With `other_seeds`, the
        generators that the job does not seed give other numbers than in all other runs.
        """
        __tracebackhide__ = True
        self.begin_stage(stage, extra_seconds)
        config, view, returned = self._driver.item.config, self.home / "sandbox", list[Any]()
        is_restart = view.exists() or any(self.folder.iterdir())
        self.watched = self._folders_to_watch(job)
        target = self._restarted(job, world_size) if is_restart else job.target
        start = self._start_of(job, is_restart, "again" if other_seeds else "")
        with sandboxes.open_sandbox(
            config, self.settings, view, shared=[self.scratch], job_folder=self.folder
        ) as sandbox:
            settings = replace(
                self.settings, world_size=world_size, extra_seconds=extra_seconds, sandbox=sandbox
            )
            settings = replace(settings, job=start)
            if steering is not None:
                more, own = list(self.watched.values()), list(sandbox.writable)
                steering.watch = replace(steering.watch, more_folders=more, exceptions=own)
                steering.temporary = sandbox.temporary
            if not (isinstance(target, Script) and target.own_ranks):
                # A node keeps its GPUs when fewer ranks run on it.
                gpus = max(own.layout.virtual_gpus for own in (settings, self.settings))
                settings = replace(settings, virtual_gpus=gpus or None)
            with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
                if isinstance(target, Script):
                    result = self._driver.launch_script(settings, target, steering, plan=plan)[1]
                else:
                    call: FunctionCall = _call_job, (target, self.folder, may_stop), {}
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
        elif not isinstance(target, Script):
            from pytest_ddp._state import shards  # It imports torch.

            returned = shards.joined([unpickling.loads(own.payload, "cpu") for own in outcomes])
        is_undisturbed = not (is_restart or may_stop or (steering and steering.watch.stops))
        if is_undisturbed and verdict.status == "passed" and not self._first_marks:
            self._first_marks = start.marks
        cut_off = [outcome.rank for outcome in outcomes if outcome.peer_lost]
        cut_off += [r for r, v in enumerate(returned) if isinstance(v, _Stopped) and v.lost_peer]
        # A steering's trace has every call, and the request's only the first from each line.
        trace = steering.traces[-1] if steering and steering.traces else result.trace or Trace([])
        run = JobRun(result, trace, returned, cut_off, output.getvalue(), report)
        self.note_run(run, plan)
        return run

    def _start_of(self, job: ReadyJob, is_restart: bool, salt: str) -> JobStart:
        if not job.steps:
            return JobStart(salt)
        (marks := self.scratch / f"marks-{next(self._numbers)}").mkdir()
        return JobStart(salt, job.steps, str(marks), self._first_marks if is_restart else "")

    def _folders_to_watch(self, job: ReadyJob) -> dict[str, str]:
        folders = {"": str(self.folder), "in the working folder": job.cwd}
        if job.checkpoint:
            fixed = os.path.join(job.cwd, job_files.fixed_folder(job.checkpoint))
            if not is_below(fixed := os.path.realpath(fixed), folders.values()):
                folders[f"in {os.path.relpath(fixed, job.cwd)}"] = fixed
        return folders

    def _written(self) -> Iterator[tuple[str, str, Path]]:
        """Yield each watched folder on each disk: its label, its path and what was written."""
        sandboxes.remove_folder(mirrors := self.scratch / "written")
        first = self.home / "sandbox"
        views = [first, *sorted(first.glob("disk-*"))]
        for number, (view, (label, real)) in enumerate(
            itertools.product(views, self.watched.items())
        ):
            if view == first and not label:
                yield label, real, self.folder
                continue
            node, mirror = Path(FileView(str(view)).tree + real), mirrors / str(number)
            # What a node's job folder has in common with the first node's, it has also written.
            job_files.mirror_written(node, Path(real if label else os.devnull), mirror)
            where = "" if view == first else f"on {view.name.removeprefix('disk-')}"
            yield f"{label} {where}".strip(), real, mirror

    def _restarted(self, job: ReadyJob, world_size: int) -> Callable[[Path], object] | Script:
        """Add the arguments of a restart, if there is something to resume from."""
        if not (isinstance(script := job.target, Script) and job.resume):
            return script
        newest = self._newest_checkpoint(job, world_size) if job.checkpoint else ""
        if job.checkpoint and not newest:
            return script
        more = [placeholders.filled(text, placeholders.CHECKPOINT, newest) for text in job.resume]
        return replace(script, argv=[*script.argv, *more])

    def _newest_checkpoint(self, job: ReadyJob, world_size: int) -> str:
        """Only what the job's runs have written counts, and no checkpoint of the user's own."""
        pattern = placeholders.with_world_size(job.checkpoint, world_size)
        fixed = job_files.fixed_folder(pattern)
        whole = os.path.realpath(os.path.join(job.cwd, fixed))
        root = max((r for r in self.watched.values() if is_below(whole, [r])), key=len, default="")
        places = [p / os.path.relpath(whole, r) for _, r, p in self._written() if r == root]
        name = job_files.newest_match(pattern.removeprefix(fixed).lstrip("/"), places)
        return name and os.path.join(fixed, name)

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


R = TypeVar("R", bound=JobRunner)


def running_jobs(
    check: str, driver: Driver, settings: Settings
) -> AbstractContextManager[JobRunner]:
    """Give a check its runner, with a folder below pytest's temporary one that lasts as long."""
    return running_with(JobRunner, check, driver, settings)


@contextmanager
def running_with(
    make: Callable[[str, Driver, Settings, Path], R], check: str, driver: Driver, settings: Settings
) -> Iterator[R]:
    """Like `running_jobs`, for a runner of a subclass."""
    __tracebackhide__ = True
    if settings.inject:
        raise ValueError(f"{check} takes no faults, got inject=; leave that out")
    scratch = sandboxes.new_folder_name(driver.item.config, "job")
    try:
        with sandboxes.naming_full_disk(scratch), cautions.accepting(settings.accept):
            scratch.mkdir(0o700)
            yield make(check, driver, replace(settings, explore=False), scratch)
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
