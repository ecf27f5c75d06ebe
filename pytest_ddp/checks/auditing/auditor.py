"""What the checks of one audit share: the job, what is known of it, and the way to the report."""

import re
import shlex
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ddp._common.stacks import is_users
from pytest_ddp._common.text import first_line
from pytest_ddp._common.unpatched import os
from pytest_ddp._config.settings import CHECKS as WATCHERS
from pytest_ddp._config.settings import Settings
from pytest_ddp._protocol.jobs import JobPlan
from pytest_ddp._protocol.outputs import Survey
from pytest_ddp._protocol.watch import Order
from pytest_ddp._pytest.commands import Job
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._pytest.jobs import JobRun, JobRunner, ReadyJob, running_with
from pytest_ddp._run.monitor import Diagnosis
from pytest_ddp._run.steering import Steering
from pytest_ddp._wandb.handle import WandbServer
from pytest_ddp.checks.auditing.arguments import TRAINERS_OPTIONS
from pytest_ddp.checks.auditing.report import AuditReport, CheckResult, Entry, Plot
from pytest_ddp.checks.auditing.source import Option, Source
from pytest_ddp.strategies.launchers import RankEnvironment
from pytest_ddp.trace import Finding, codes

#: How many runs each check takes as a rule, until it knows better.
_USUAL_RUNS = {
    "run": 1,
    "odd-ranks": 1,
    "nodes": 1,
    "orders": 2,
    "world-sizes": 6,
    "preemption": 12,
}
#: About the seconds that a run takes before its first event and after its last.
_START_AND_EXIT = 0.3
_FRAME = re.compile(r'^  File "(.*)", line .*\n(?:    .*\n)*', re.MULTILINE)
_PLACE = re.compile(r"([^\s(),]+\.py):(\d+)")


class NotChecked(Exception):
    """A check cannot be made. Its text is the reason, with what would allow it."""


@dataclass(frozen=True)
class AuditOptions:
    """What the user has asked for, besides the job and the settings."""

    #: The checks to make.
    checks: Sequence[str]
    #: Whether the user has chosen those, and so wants them even where they seem needless.
    are_named: bool = False
    strict: bool = False
    rtol: float | None = None
    ignore: Sequence[str] = ()
    #: The only order to force.
    order: Order | None = None


class Listener:
    """Hears of an audit as it goes. This one shows nothing."""

    def running(self, check: str, stage: str, seconds_left: float | None) -> None:
        """A run of the job begins."""

    def reworded(self, finding: Finding) -> Finding:
        """Put a finding in the terms of whoever has asked for the audit."""
        return finding

    def found(self, entry: Entry) -> None:
        """A bug has been found that was not known."""

    def concluded(self, result: CheckResult) -> None:
        """A check is over."""


@dataclass
class FirstRun:
    """What the job's first run has shown."""

    steps: int = 0
    #: The audit has ended it, and it would have gone on.
    is_cut: bool = False
    #: The last step for the checks that make many runs; None lets the job go to its end.
    short_steps: int | None = None
    survey: Survey = field(default_factory=Survey)
    #: The user's line that calls `optimizer.step()`.
    step_at: str = ""
    #: The length of rank 0's first batch, and the number of batches in its first step.
    rows: int = 0
    passes: int = 0
    #: Whether it has left any file from after its first step; and those that may hold weights, as
    #: a `Job` would name them.
    has_outputs: bool = False
    checkpoints: list[str] = field(default_factory=list)
    handles_sigterm: bool = False


class SharedRun(NamedTuple):
    """The job's first run, whose runner stays open for the check of orders to go on from."""

    runner: "AuditRunner"
    job: ReadyJob
    steering: Steering
    run: JobRun


class Auditor:
    """One audit in progress."""

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        job: Job,
        options: AuditOptions,
        wandb: WandbServer,
        listener: Listener,
    ) -> None:
        self.driver, self.options, self.wandb, self.listener = driver, options, wandb, listener
        #: The first run may correct these, as for a script that turns out to start its own ranks.
        self.settings, self.job = settings, job
        #: As the user has given it, for the command that replays a finding.
        self.given_job = job
        self.report, self.first = AuditReport(options.strict), FirstRun()
        self.source = Source([os.path.join(job.cwd or "", word) for word in self.argv[:1]])
        #: The check in progress, and for it and each later one, the runs that are still to come.
        self.check = "run"
        self.runs_left = {name: _USUAL_RUNS.get(name, 0) for name in ("run", *options.checks)}
        self._seconds: list[float] = []
        #: It is closed when the audit ends.
        self.stack = ExitStack()
        self.shared_run: SharedRun | None = None

    @property
    def size(self) -> int:
        return self.settings.world_size

    @property
    def argv(self) -> list[str]:
        """The job's command line; empty for a function."""
        return [] if callable(self.job.command) else list(map(str, self.job.command))

    @property
    def job_options(self) -> list[Option]:
        """The options that the job's command line may have: its own, and its trainer's."""
        is_under_trainer = self.first.survey.trainer == "Trainer"
        return [*self.source.options, *(TRAINERS_OPTIONS if is_under_trainer else ())]

    @property
    def short_job(self) -> Job:
        return replace(self.job, steps=self.first.short_steps)

    def settings_for(self, size: int, *, is_watched: bool = False, **changes: Any) -> Settings:
        """Return the settings for runs on up to so many ranks."""
        env = self.settings.env
        if env and env.world_size != size:
            changes = {"env": RankEnvironment(env.launcher, size), "nodes": None} | changes
        # The audit reads the watchers' findings itself, so they must not end a run as failed.
        accept = *self.settings.accept, codes.OTHER_RANKS_GPU, *codes.WATCHED * is_watched
        changes = {"accept": accept, **dict.fromkeys(WATCHERS, is_watched), **changes}
        # One hash seed leaves it to "orders" to vary that, and lets all runs share their imports.
        changes["hash_seeds"] = "same" if self.argv else ""
        changes["rules"] = self.settings.rules if is_watched else ()
        unnamed: dict[str, Any] = {"named": frozenset(), "named_by_using": frozenset()}
        settings = replace(self.settings, world_size=size, is_surveyed=True, **changes, **unnamed)
        if settings.device == "auto" and not self.driver.has_real_gpus(settings):
            settings = replace(settings, device="virtual")
        return settings

    @contextmanager
    def runner(self, settings: Settings) -> Iterator["AuditRunner"]:
        __tracebackhide__ = True
        with running_with(partial(AuditRunner, self), "the audit", self.driver, settings) as runner:
            yield runner

    def found(
        self,
        finding: Finding,
        run: JobRun | None = None,
        *,
        plots: Sequence[Plot] = (),
        order: Order | None = None,
    ) -> None:
        """Report a finding of the check in progress, with the run that it has made fail if any."""
        if finding.code in self.settings.accept:
            return
        finding = replace(finding, where=self._place_of(finding), details=_shorter(finding.details))
        entry = Entry(self.listener.reworded(finding), self.check, self._replay(order), plots=plots)
        entry.path = self.source.find(os.path.basename(finding.where.rpartition(":")[0]))
        if run is not None and not run.has_finished:
            entry.failure, entry.recording = _kind_of_failure(run), run.result.recording
        if self.report.add(entry):
            self.listener.found(entry)

    def conclude(self, note: str, *, is_checked: bool = True) -> None:
        self.runs_left.pop(self.check, None)
        self.listener.concluded(self.report.conclude(self.check, note, is_checked=is_checked))

    def begin_run(self, stage: str) -> None:
        self.runs_left[self.check] = max(1, self.runs_left.get(self.check, 0))
        usual = statistics.median(self._seconds[-9:]) if self._seconds else None
        self.listener.running(self.check, stage, usual and usual * sum(self.runs_left.values()))

    def end_run(self, run: JobRun) -> None:
        """Its time is taken from its events, which leaves out what only a first launch imports."""
        times = [event.time for rank in run.trace.ranks for event in rank.events]
        self._seconds.append(
            _START_AND_EXIT + (max(times, default=0) - min(times, default=0)) / 1e9
        )
        self.runs_left[self.check] = self.runs_left.get(self.check, 1) - 1

    def _place_of(self, finding: Finding) -> str:
        """A finding with no line of its own gets the user's first in its text, or the loop's."""
        texts = finding.where, finding.cause, finding.message, finding.details
        for name, line in _PLACE.findall(" ".join(texts)):
            if self.source.find(name):
                return f"{name}:{line}"
        survey = self.first.survey
        nearest = {"wrong-learning-rate": survey.schedule_at, "wrong-gradient": survey.backward_at}
        return finding.where or nearest.get(finding.code) or self.first.step_at

    def _replay(self, order: Order | None) -> str:
        if not self.argv:
            return f"audit(ddp_group, job, only={self.check!r})"
        job, settings, options = self.given_job, self.settings, self.options
        cwd = job.cwd and os.path.relpath(job.cwd)
        named = [
            ("only", "orders" if order and self.check == "run" else self.check),
            ("order", order and order.code),
            ("world-size", self.size != 2 and self.size),
            ("nodes", settings.nodes),
            ("device", settings.device != "auto" and settings.device),
            ("cwd", cwd != "." and cwd and (job.cwd if cwd.startswith("..") else cwd)),
            *(("env", f"{name}={value}") for name, value in (job.environ or {}).items()),
            ("steps", job.steps),
            ("checkpoint", job.checkpoint),
            ("resume", shlex.join(map(str, job.resume or ()))),
            ("accept", ",".join(code for code in settings.accept)),
            *(("local-parameters", pattern) for pattern in settings.local_parameters),
            *(("ignore", pattern) for pattern in options.ignore),
            ("rtol", options.rtol is not None and str(options.rtol)),
            ("timeout", settings.timeout),
            ("budget", settings.budget),
        ]
        words = [f"--{name}={value}" for name, value in named if value]
        words += ["--no-shared-disk"] * (not settings.shared_disk)
        words += ["--allow-network"] * settings.allow_network + ["--strict"] * options.strict
        launcher = ["python"] if self.job.own_ranks else ["srun", "python"] if settings.env else []
        assert not callable(job.command)
        return shlex.join(["pytest-ddp", "audit", *words, *launcher, *map(str, job.command)])


class AuditRunner(JobRunner):
    """Tells the auditor of each run, whichever check makes it."""

    def __init__(
        self, auditor: Auditor, check: str, driver: Driver, settings: Settings, scratch: Path
    ) -> None:
        super().__init__(check, driver, settings, scratch)
        self._auditor = auditor
        self.latest: JobRun | None = None
        #: Called after each run, with its plan.
        self.on_run: Callable[[JobRun, JobPlan | None], None] = lambda run, plan: None
        #: `clear` also empties the W&B server, where a run's fixed id would meet its earlier rows.
        self.clears_wandb = True

    def clear(self) -> None:
        __tracebackhide__ = True
        super().clear()
        if self.clears_wandb:
            self._auditor.wandb.reset()

    def run(
        self,
        job: ReadyJob,
        stage: str,
        world_size: int,
        plan: JobPlan | None,
        steering: Steering | None = None,
        **more: Any,
    ) -> JobRun:
        __tracebackhide__ = True
        settings = self.settings
        if settings.env and settings.env.world_size != world_size:
            env = RankEnvironment(settings.env.launcher, world_size)
            self.settings = replace(settings, env=env, nodes=None)
        try:
            return super().run(job, stage, world_size, plan, steering, **more)
        finally:
            self.settings = settings

    def explain_failure(self, error: AssertionError) -> str:
        """Word a check's error if a failed run of the job has caused it, and else return ""."""
        if self.latest is None or self.latest.has_finished:
            return ""
        return f"{first_line(str(error))} {first_line(self.latest.report, 160)}"

    def begin_stage(self, stage: str, extra_seconds: float = 0.0) -> None:
        super().begin_stage(stage, extra_seconds)
        self._auditor.begin_run(stage)

    def note_run(self, run: JobRun, plan: JobPlan | None) -> None:
        super().note_run(run, plan)
        self.latest = run
        self._auditor.end_run(run)
        for finding in run.result.findings.get("gpus", ()) if plan else ():
            self._auditor.found(finding)
        self.on_run(run, plan)


def diagnosed(run: JobRun) -> Sequence[Finding]:
    """Return what the diagnosis has found, if that has ended the run."""
    outcomes = (cause.outcome for cause in run.result.verdict.causes)
    return next((own.findings for own in outcomes if isinstance(own, Diagnosis)), ())


def _shorter(details: str) -> str:
    """Leave out of a traceback the frames of libraries, but for the one that has raised."""

    def kept(frame: re.Match[str]) -> str:
        is_last = not details.startswith('  File "', frame.end())
        lines = (line for line in frame[0].splitlines(True) if line.strip(" ^~\n"))
        return "".join(lines) if is_last or is_users(frame[1]) else ""

    return _FRAME.sub(kept, details)


def _kind_of_failure(run: JobRun) -> Hashable:
    for finding in diagnosed(run)[:1]:
        return finding.code, finding.where
    outcome = run.result.verdict.causes[0].outcome
    return (outcome.exception_name, outcome.path, outcome.line) if outcome.path else None
