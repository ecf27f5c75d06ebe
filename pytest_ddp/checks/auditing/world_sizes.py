"""The audit's comparison of world sizes, for which it first finds how to keep the global batch."""

from dataclasses import replace

from pytest_ddp._protocol.jobs import JobPlan, TrainingPlan
from pytest_ddp._pytest import placeholders
from pytest_ddp._pytest.commands import Job
from pytest_ddp._pytest.jobs import JobRun
from pytest_ddp._rules.training import UNFAIR
from pytest_ddp.checks.auditing import arguments
from pytest_ddp.checks.auditing.auditor import Auditor, AuditRunner, NotChecked
from pytest_ddp.checks.auditing.curves import Curves, plots_of
from pytest_ddp.checks.same_training import compare_runs, first_global_batch
from pytest_ddp.trace import Finding
from pytest_ddp.trace.codes import NOT_REPEATABLE

#: Each guess costs a run of one step.
_MOST_GUESSES = 5


class _OtherPath(NotChecked):
    """The job does not run at that size, or goes another way there. Another size may do."""


def world_sizes(auditor: Auditor) -> str:
    """Compare with one rank if that can be done, and else with twice as many as the job has."""
    __tracebackhide__ = True
    try:
        return _compare_with(auditor, 1)
    except _OtherPath as at_one:
        try:
            return _compare_with(auditor, 2 * auditor.size if auditor.size < 4 else 2)
        except NotChecked:
            raise at_one from None


def _compare_with(auditor: Auditor, other: int) -> str:
    __tracebackhide__ = True
    sizes = sorted([auditor.size, other])
    with auditor.runner(auditor.settings_for(sizes[-1])) as runner:
        # A script may start a rank for each GPU, so each of its runs has its own count of them.
        if auditor.job.own_ranks:
            runner.settings = replace(runner.settings, virtual_gpus=None)
        try:
            job, how = _with_one_global_batch(auditor, runner, other)
            findings = _compare(auditor, runner, job, sizes)
        except AssertionError as error:
            if not (reason := runner.explain_failure(error)):
                raise
            raise _OtherPath(reason) from None
    for finding in findings:
        if finding.code == NOT_REPEATABLE:
            raise NotChecked(f"two runs of the job differ; {finding.remedy}")
        if finding.code == UNFAIR:
            place = f" ({finding.where})" if finding.where else ""
            reason = f"the gradients cannot be compared, since {finding.cause}{place}"
            raise (NotChecked if place else _OtherPath)(f"{reason}; {finding.remedy}")
    return f"it trains alike on {sizes[0]} and {sizes[1]} ranks{how}"


def _with_one_global_batch(auditor: Auditor, runner: AuditRunner, other: int) -> tuple[Job, str]:
    """Return a job whose first step has been seen to have as many samples at both sizes."""
    __tracebackhide__ = True
    job, first, argv, size = auditor.short_job, auditor.first, auditor.argv, auditor.size
    measured: dict[tuple[object, ...], tuple[int, int]] = {}

    def batch_of(job: Job, ranks: int) -> tuple[int, int]:
        __tracebackhide__ = True
        words = [] if callable(job.command) else map(str, job.command)
        key = ranks, *(placeholders.with_world_size(word, ranks) for word in words)
        if key not in measured:
            measured[key] = first_global_batch(runner, job, ranks)
        return measured[key]

    guesses = arguments.batch_guesses(argv, auditor.job_options, first.rows, first.passes)
    counts = ""
    for guess in guesses[:_MOST_GUESSES]:
        total = guess.value * (other if guess.value * size % other else size)
        changed = replace(job, command=guess.command(argv, total)) if guess.name else job
        try:
            ours, theirs = batch_of(changed, size), batch_of(changed, other)
        except ValueError as error:  # The user's own total does not divide.
            raise NotChecked(str(error)) from None
        except AssertionError:
            if not guess.name:
                raise
            continue
        # Padding changes the number of elements, and a model may take its batch by columns.
        if ours[0] == theirs[0] or ours[1] == theirs[1]:
            return changed, guess.name and f", with {guess.name} as each rank's share"
        counts = (
            counts
            if guess.name
            else f"{ours[0]} samples on {size} ranks and {theirs[0]} on {other}"
        )
    raise NotChecked(
        f"a step has {counts or 'other samples at each size'}, and no argument seems to set that; "
        f"write the batch size in the command as {{{max(first.rows, 1) * size}/world_size}}"
    )


def _compare(auditor: Auditor, runner: AuditRunner, job: Job, sizes: list[int]) -> list[Finding]:
    """Report the faults, and return all findings."""
    __tracebackhide__ = True
    curves: dict[str, Curves] = {}

    def keep_curves(run: JobRun, plan: JobPlan | None) -> None:
        if isinstance(plan, TrainingPlan) and not plan.skews_clock:
            curves[f"world size {len(run.trace.ranks)}"] = Curves.of(run.trace)

    runner.on_run, options = keep_curves, auditor.options
    findings = next(compare_runs(runner, job, sizes, None, options.rtol, options.ignore))
    for finding in findings:
        if finding.code not in (UNFAIR, NOT_REPEATABLE):
            auditor.found(finding, plots=plots_of(curves))
    return findings
