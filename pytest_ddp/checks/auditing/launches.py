"""The audit's checks that each launch the job once: as it is, on an odd size, on nodes, by srun."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from pytest_ddp._common import clock
from pytest_ddp._common.process_trees import kill_together
from pytest_ddp._common.text import first_line
from pytest_ddp._common.unpatched import os
from pytest_ddp._config.settings import Settings
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._pytest import placeholders
from pytest_ddp._pytest.commands import Job
from pytest_ddp._pytest.jobs import JobRun
from pytest_ddp._rules import audit as rules
from pytest_ddp._rules.history import (
    changes_with_steps,
    files_read,
    steps_taken,
)
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp._run import own_ranks, script_supervisor
from pytest_ddp._run.steering import Steering
from pytest_ddp._sandbox.view import CACHE_NAMES, is_below
from pytest_ddp._wandb.handle import findings_on_runs
from pytest_ddp.checks.auditing.auditor import (
    Auditor,
    AuditRunner,
    FirstRun,
    NotChecked,
    SharedRun,
    diagnosed,
)
from pytest_ddp.checks.auditing.orders import Fault, race_behind
from pytest_ddp.checks.auditing.source import Source, is_refusal
from pytest_ddp.checks.foreign_files import may_hold_weights
from pytest_ddp.strategies.launchers import RankEnvironment
from pytest_ddp.trace import Finding, Trace, codes
from pytest_ddp.trace.events import Event, OptimizerStepped

#: A job with no `steps` is ended after so many. That lets most trial runs come to their own end.
_MOST_STEPS = 300
#: If it is ended, the checks that make many runs give it so many, or more to get to its saves.
_FEW_STEPS = 20
#: Its first run is given up after so many steps and seconds of training, for a shorter one.
_TOO_SLOW = ((10, 20.0), (2, 60.0))
_WATCHERS = {"sync": "check_sync", "data": "check_data", "rng": "check_rng"}
_PASSES = {
    "sync": "the replicas are equal after each step",
    "data": "each rank has its own samples",
    "rng": "each rank has its own random numbers",
}
_LAST_LINES = 12


class _Launch:
    """One run with all watchers on, and what is found in it. It needs its runner to stay open."""

    def __init__(self, auditor: Auditor, runner: AuditRunner, job: Job, stage: str) -> None:
        __tracebackhide__ = True
        self._auditor, self.runner, self.job = auditor, runner, job
        self.ready, self.pace = runner.prepare(job), _Pace(may_stop=auditor.job.steps is None)
        runner.clear()
        self.run = runner.run(self.ready, stage, runner.settings.world_size, None, self.pace)
        self.trace, self.steps = self.run.trace, steps_taken(self.run.trace)

    @property
    def refusal(self) -> str:
        """The script's own words, if it has turned this launch down on purpose."""
        run, causes = self.run, self.run.result.verdict.causes
        if self.steps or any("layout" in note for note in run.result.verdict.notes):
            return ""
        if own_ranks.ranks_started(run.report):
            return f"it starts {own_ranks.ranks_started(run.report)} ranks, whatever it is given"
        has_trained = any(survey.backward_at for survey in rules.surveys(self.trace))
        if has_trained or not all(is_refusal(cause.outcome) for cause in causes):
            return ""
        raised = (cause.outcome.summary for cause in causes if cause.outcome.path)
        printed = re.sub(r"^\[rank \d+\] ", "", run.output.strip().rpartition("\n")[2])
        return first_line(next(raised, printed or "it exits before it trains"), 160)

    def failures(self) -> Iterator[Fault]:
        """Yield what is wrong with the run itself."""
        __tracebackhide__ = True
        run, layout = self.run, self.runner.settings.layout
        if run.has_finished:
            read = [os.path.basename(p) for p in files_read(self.trace) if self.holds_weights(p)]
            for finding in rules.untrained(self.trace, sorted(read)):
                ending = run.output.splitlines()[-_LAST_LINES:] if not self.steps else []
                yield Fault(replace(finding, details="\n".join(ending)), run)
            disks = [0 if layout.shared_disk else node for node in layout.node_ranks]
            found = rules.several_writers(self.trace, self.holds_weights, disks)
            yield from (Fault(finding, run) for finding in found)
        elif not run.result.findings or diagnosed(run):  # Or else a rule has failed it.
            yield race_behind(self.runner, self.ready, self.pace, run) or Fault(_failure(run), run)
            yield from (Fault(finding, run) for finding in diagnosed(run)[1:])
        for check in ("gpus", "rules"):
            yield from (Fault(finding, run) for finding in self.watched(check))

    def watched(self, check: str) -> list[Finding]:
        trainer = next((own.trainer for own in rules.surveys(self.trace)), "")
        found = self.run.result.findings.get(check, ())
        return [rules.graded(own, trainer) for own in found if own.code != codes.UNCHECKED]

    def of_wandb(self) -> Iterator[Finding]:
        """One rank may make many runs, as for a sweep; and several may, if they have one group."""
        server = self._auditor.wandb
        runs = server.runs
        groups = {run.group or run.rank for run in runs}
        for finding in findings_on_runs(server.url, runs):
            is_by_several = len({run.rank for run in runs}) > 1 and len(groups) > 1
            if is_by_several or finding.code != "several-wandb-runs":
                yield finding
        unfinished = [run for run in runs if run.exit_code is None and self.steps != self.job.steps]
        steps = {run.id: [row.get("_step", -1) for row in run.history] for run in unfinished}
        yield from rules.lost_rows(self.trace, {k: max(v, default=-1) for k, v in steps.items()})

    def holds_weights(self, path: str) -> bool:
        return may_hold_weights(str(self.runner.locate(path)))


class _Pace(Steering):
    """Records all file accesses, and kills a job with no last step if it trains for too long."""

    def __init__(self, *, may_stop: bool) -> None:
        super().__init__(Watch())
        self._may_stop, self._steps, self._since = may_stop, 0, 0.0
        self.has_stopped = False

    def see(self, rank: int, event: Event) -> None:
        if isinstance(event, OptimizerStepped):
            self._steps, self._since = event.number, self._since or clock.seconds()

    def act(self, ranks: Sequence[RankProcess], ledger: Ledger, finished: Collection[int]) -> None:
        taken = clock.seconds() - self._since
        is_slow = any(self._steps >= steps and taken > seconds for steps, seconds in _TOO_SLOW)
        if is_slow and self._may_stop and not (self.has_stopped or finished):
            self.has_stopped = True
            kill_together({process.root_pid for process in ranks if process.root_pid})


def _failure(run: JobRun) -> Finding:
    if found := diagnosed(run):
        layout = "".join(note for note in run.result.verdict.notes if "layout" in note)
        return replace(found[0], details=found[0].details + layout)
    first = run.result.verdict.causes[0]
    outcome, remedy = first.outcome, "fix the error"
    if outcome.origin == "timeout":
        remedy = "if it is only slow, give it a smaller model, fewer steps or a longer timeout="
    return Finding(
        codes.JOB_FAILS,
        f"the job fails: {first_line(first.headline)}",
        details=run.report.partition("\n")[2],
        remedy="" if "Remedy:" in run.report else remedy,
        where=f"{os.path.basename(outcome.path)}:{outcome.line}" if outcome.path else "",
        ranks=first.ranks,
    )


def first_run(auditor: Auditor) -> bool:
    """Make all checks that the first run serves, and say whether others can follow."""
    __tracebackhide__ = True
    while True:
        job = replace(auditor.job, steps=auditor.job.steps or _MOST_STEPS)
        settings = auditor.settings_for(auditor.size, is_watched=True)
        runner = auditor.stack.enter_context(auditor.runner(settings))
        launch = _Launch(auditor, runner, job, f"running the job on {auditor.size} ranks")
        if not _is_corrected(auditor, launch):
            break
    if (on_cpu := _go_on_without_gpus(auditor, launch)) is not None:
        return on_cpu
    may_go_on, first = _judge_first(auditor, launch), auditor.first
    if auditor.job == job and (not first.is_cut or first.short_steps == job.steps):
        auditor.shared_run = SharedRun(runner, launch.ready, launch.pace, launch.run)
    return may_go_on


def _go_on_without_gpus(auditor: Auditor, failed: _Launch) -> bool | None:
    """If GPUs refuse a job that trains on the CPU, report that and go on there; else None."""
    __tracebackhide__ = True
    run, settings = failed.run, auditor.settings
    is_refused = not diagnosed(run) and "\nRemedy: " in run.report
    if not (is_refused and (settings.device, failed.runner.settings.device) == ("auto", "virtual")):
        return None
    with auditor.runner(
        auditor.settings_for(auditor.size, is_watched=True, device="cpu")
    ) as runner:
        launch = _Launch(auditor, runner, failed.job, "running the job on the CPU")
        if not (launch.run.has_finished and launch.steps):
            return None
        auditor.source = _source_of(auditor, failed)
        auditor.settings = replace(settings, accept=())  # It cannot run where it is meant to.
        auditor.found(_failure(run), run)
        auditor.settings = replace(settings, device="cpu")
        auditor.report.remarks.append("run: it fails on GPUs, so the other checks are on the CPU")
        return _judge_first(auditor, launch)


def _is_corrected(auditor: Auditor, launch: _Launch) -> bool:
    """If the run shows that the job is to be started in another way, change to that. Each once."""
    job, settings, report = auditor.job, auditor.settings, launch.run.report
    started, codes_found = own_ranks.ranks_started(report), [f.code for f in diagnosed(launch.run)]
    if launch.pace.has_stopped:
        auditor.job = replace(job, steps=min(launch.steps, _FEW_STEPS))
        auditor.given_job = replace(auditor.given_job, steps=auditor.job.steps)
    elif script_supervisor.STARTS_RANKS in report and len(settings.layout.ranks_per_node) == 1:
        auditor.job = replace(job, own_ranks=True)
        auditor.settings = replace(settings, env=None)
    elif started > settings.world_size and not settings.virtual_gpus:
        auditor.settings = replace(settings, world_size=started, virtual_gpus=settings.world_size)
    elif "KeyError: 'SLURM_" in report and not (settings.env or job.own_ranks):
        env = RankEnvironment("srun", settings.layout.ranks_per_node)
        auditor.settings = replace(settings, env=env)
    elif codes_found and set(codes_found).isdisjoint([*codes.FATAL, *settings.accept]):
        for finding in diagnosed(launch.run):
            auditor.found(finding, launch.run)
        auditor.settings = replace(settings, accept=(*settings.accept, *codes_found))
    else:
        return False
    return True


def _source_of(auditor: Auditor, launch: _Launch) -> Source:
    imported = (path for survey in rules.surveys(launch.trace) for path in survey.sources)
    raised = (cause.outcome.path for cause in launch.run.result.verdict.causes)
    paths = *auditor.source.paths, *imported, *raised
    return Source(os.path.realpath(path) for path in paths if os.path.isfile(path))


def _learn_from(auditor: Auditor, launch: _Launch) -> None:
    trace, surveys = launch.trace, rules.surveys(launch.trace)
    auditor.source = _source_of(auditor, launch)
    auditor.report.recording = launch.run.result.recording
    first = auditor.first = FirstRun(launch.steps, is_cut=launch.steps == launch.job.steps)
    first.survey = next((own for own in surveys if own.backward_at), first.survey)
    for step in (step for rank in trace.ranks[:1] for step in rank.steps[:1]):
        first.step_at, first.passes = step.where, len(step.batches)
        first.rows = step.batches[0].size if step.batches else 0
    updates = (update for rank in trace.ranks for update in rank.events_of(OptimizerStepped))
    first.handles_sigterm = any(update.handles_sigterm for update in updates)
    outputs = _outputs(trace, launch.runner)
    saves = {path: steps for path, steps in outputs.items() if launch.holds_weights(path)}
    first.has_outputs = bool(outputs)
    first.checkpoints = [_as_in_a_job(path, launch) for path in saves]
    first.short_steps = auditor.job.steps
    if first.is_cut and auditor.job.steps is None:
        first_saves = sorted({step for steps in saves.values() for step in steps})[:2]
        first.short_steps = min(max([_FEW_STEPS, *(step + 2 for step in first_saves)]), first.steps)
    watched = launch.runner.watched.values()
    elsewhere = [os.path.dirname(path) for path in outputs if not is_below(path, watched)]
    if auditor.argv and elsewhere and not auditor.job.checkpoint:
        # The checks watch the folder of a job's checkpoints, besides its working folder.
        auditor.job = replace(auditor.job, checkpoint=f"{os.path.commonpath(elsewhere)}/*")
    auditor.job = replace(auditor.job, steps=launch.job.steps)


def _outputs(trace: Trace, runner: AuditRunner) -> dict[str, set[int]]:
    """Map each file that the run has left to the steps after which it was written."""
    found: dict[str, set[int]] = {}
    for access, step in changes_with_steps(trace):
        parts = access.path.split("/")
        if step and "wandb" not in parts and set(parts).isdisjoint(CACHE_NAMES):
            found.setdefault(access.path, set()).add(step)
    return {path: steps for path, steps in found.items() if runner.locate(path).is_file()}


def _as_in_a_job(path: str, launch: _Launch) -> str:
    in_folder = path.replace(str(launch.runner.folder), "{folder}", 1)
    return in_folder.removeprefix(os.path.join(launch.ready.cwd, ""))


def _judge_first(auditor: Auditor, launch: _Launch) -> bool:
    __tracebackhide__ = True
    _learn_from(auditor, launch)
    wanted, run, first = auditor.options.checks, launch.run, auditor.first
    # These come first, since looking into a failure makes other runs.
    of_wandb, wandb_runs = list(launch.of_wandb()), auditor.wandb.runs
    failures = list(launch.failures())
    blocks = not run.has_finished or any(own.code == codes.NO_TRAINING for own, *_ in failures)
    if blocks or "run" in wanted or auditor.report.entries:
        if blocks:  # No accepted code makes a pass of an audit that has checked nothing.
            auditor.settings = replace(auditor.settings, accept=())
        for finding, shown_by, order in failures:
            auditor.found(finding, shown_by, order=order)
        gpus = {"virtual": " with virtual GPUs", "cpu": ""}
        on = f"{auditor.size} ranks{gpus.get(launch.runner.settings.device, ' with GPUs')}"
        ending = ", where the audit ended it (steps= sets that)" if first.is_cut else ""
        auditor.conclude(f"{first.steps} optimizer steps on {on}{ending}")
    for check in (name for name in _WATCHERS if name in wanted):
        auditor.check, setting = check, _WATCHERS[check]
        for finding in launch.watched(setting):
            auditor.found(finding)
        reason = _why_idle(run, setting)
        auditor.conclude(reason or _PASSES[check], is_checked=not reason)
    if "wandb" in wanted:
        auditor.check = "wandb"
        for finding in of_wandb:
            auditor.found(finding)
        rows = sum(len(own.history) for own in wandb_runs)
        note = f"{rows} rows in {len(wandb_runs)} run{'s' * (len(wandb_runs) > 1)}"
        reason = _NO_RUN if not run.has_finished else "" if wandb_runs else _NO_WANDB
        auditor.conclude(reason or note, is_checked=not reason)
    return not blocks


_NO_RUN = "the job must first run to its end"
_NO_WANDB = "the job starts no online W&B run; pass its own flag for that, if it has one"


def _why_idle(run: JobRun, setting: str) -> str:
    notices = [n for outcome in run.result.outcomes for n in outcome.notices]
    kinds = {notice.kind: notice.text for notice in notices if notice.setting == setting}
    if not run.has_finished:
        return _NO_RUN
    reason = kinds.get("idle") or kinds.get("off") or "its records of the ranks are incomplete"
    return "" if "compared" in kinds else reason.partition("; ")[0]


def odd_ranks(auditor: Auditor) -> str:
    __tracebackhide__ = True
    size = 5 if auditor.size == 3 else 3
    more = {"virtual_gpus": None} if auditor.job.own_ranks else {}
    settings = auditor.settings_for(size, is_watched=True, **more)
    return _launch_as(auditor, [(settings, f"on {size} ranks")])


def nodes(auditor: Auditor) -> str:
    __tracebackhide__ = True
    if auditor.job.own_ranks:
        raise NotChecked(
            "the script starts its own ranks; put torchrun before it, if it can take that"
        )
    if len(auditor.settings.layout.ranks_per_node) > 1:
        return "all runs of the job are on several nodes"
    return _launch_as(auditor, list(_on_two_nodes(auditor, srun=bool(auditor.settings.env))))


def srun(auditor: Auditor) -> str:
    __tracebackhide__ = True
    if auditor.settings.env:
        return "all runs of the job are under srun"
    if auditor.job.own_ranks or not (auditor.source.reads_slurm or auditor.options.are_named):
        raise NotChecked(
            "the script takes no rank from Slurm's variables; only=srun tries it anyway"
        )
    env = RankEnvironment("srun", auditor.size)
    one_node = auditor.settings_for(auditor.size, is_watched=True, env=env, nodes=None)
    ways = [*_on_two_nodes(auditor, srun=True), (one_node, "under srun")]
    # What fails on two nodes under torchrun would only fail again.
    has_failed = ("nodes", "failed") in (check[:2] for check in auditor.report.checks)
    return _launch_as(auditor, ways[-1:] if has_failed else ways)


def _on_two_nodes(auditor: Auditor, *, srun: bool) -> Iterator[tuple[Settings, str]]:
    """First as a cluster has it, with several ranks on each node; then with the job's own size."""
    for size in dict.fromkeys([max(4, auditor.size), auditor.size]):
        env = RankEnvironment("srun", [size - size // 2, size // 2]) if srun else None
        settings = auditor.settings_for(size, is_watched=True, nodes=2, env=env)
        yield settings, f"{'under srun, ' * srun}on {size} ranks over two nodes"


def _launch_as(auditor: Auditor, ways: Sequence[tuple[Settings, str]]) -> str:
    """Launch the job in the first way that it does not refuse, and report all that is found."""
    __tracebackhide__ = True
    reason = ""
    for settings, how in ways:
        with auditor.runner(settings) as runner:
            launch = _Launch(auditor, runner, _with_first_shares(auditor, settings), how)
            if "'scontrol'" in launch.run.report or "scontrol: " in launch.run.output:
                raise NotChecked("the script calls scontrol, which is not imitated")
            if refusal := launch.refusal:
                reason = reason or f"the script refuses to run {how}: {refusal}"
                continue
            seen = [own for check in _WATCHERS.values() for own in launch.watched(check)]
            others = [Fault(finding) for finding in (*seen, *launch.of_wandb())]
            for finding, run, _ in (*launch.failures(), *others):
                auditor.found(replace(finding, message=f"{how}, {finding.message}"), run)
            return f"{launch.steps} optimizer steps {how}"
    raise NotChecked(reason)


def _with_first_shares(auditor: Auditor, settings: Settings) -> Job:
    """A total such as {8/world_size} may not divide. Each rank then has the first run's share."""

    def filled(text: object) -> str:
        try:
            return placeholders.with_world_size(str(text), settings.world_size)
        except ValueError:
            return placeholders.with_world_size(str(text), auditor.size)

    job = auditor.job
    if not auditor.argv:
        return job
    environ = {name: filled(value) for name, value in (job.environ or {}).items()}
    return replace(job, command=list(map(filled, auditor.argv)), environ=environ)
