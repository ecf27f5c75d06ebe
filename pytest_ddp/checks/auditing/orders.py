"""The audit's check of other orders of the ranks.

A test has assertions by which an order can fail it. A job has none, so it also counts as failed if
a watcher finds something new, or if the job trains or reports otherwise than it did unforced.
"""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from pytest_ddp._common.text import distinct_numbers, first_line
from pytest_ddp._explore.findings import finding_on
from pytest_ddp._explore.search import (
    Failure,
    ForcedRun,
    Plan,
    Search,
    Suspicion,
    pairs_in,
    plan_orders,
    without_accepted,
)
from pytest_ddp._protocol.outputs import RankOutputs
from pytest_ddp._protocol.watch import FileOrder, LateResult, Order, SeparateInterpreters, Stop
from pytest_ddp._pytest.early_runs import EarlyRuns
from pytest_ddp._pytest.jobs import JobRun, JobRunner, ReadyJob
from pytest_ddp._run.steering import Steering
from pytest_ddp._state import endings
from pytest_ddp._state.job_files import JobFiles
from pytest_ddp.checks.auditing.auditor import Auditor, AuditRunner, NotChecked, SharedRun
from pytest_ddp.trace import Finding, Trace

#: A run that fails by itself may have lost the race of one of its last so many pairs of accesses.
_MOST_SUSPECTS = 3
#: Another order may round a sum otherwise, and training builds that up.
_RTOL = 1e-3


class Fault(NamedTuple):
    """A finding, with the run that shows it and the order that this was forced into, if any."""

    finding: Finding
    run: JobRun | None = None
    order: Order | None = None


class _Attempts:
    """Runs a job under one order after another."""

    def __init__(self, runner: AuditRunner, job: ReadyJob, usual_seconds: float) -> None:
        self._runner, self._job, self.usual_seconds = runner, job, usual_seconds
        #: The orders that are yet to be asked for, which may be run side by side.
        self.upcoming: list[Order] = []
        self._early = EarlyRuns[Order](runner, job)
        self._forced: dict[Order, ForcedRun] = {}

    def __call__(self, order: Order | None, purpose: str) -> tuple[ForcedRun, Failure | None]:
        __tracebackhide__ = True
        forced, run = self._made_early(order, purpose) or self.make(order, purpose)
        text = self.why_failed(run, order)
        return forced, Failure(run, first_line(text), text) if text else None

    def make(self, order: Order | None, purpose: str) -> tuple[ForcedRun, JobRun]:
        __tracebackhide__ = True
        forced = ForcedRun(order, self.usual_seconds)
        self._runner.clear()
        return forced, self._run(forced, purpose, self._runner)

    def _run(self, forced: ForcedRun, purpose: str, runner: JobRunner) -> JobRun:
        __tracebackhide__ = True
        usual = runner.settings
        runner.settings = replace(usual, hash_seeds=forced.hash_seeds or usual.hash_seeds)
        try:
            how = self._job, purpose, usual.world_size, None, forced
            return runner.run(*how, extra_seconds=forced.extra_seconds)
        finally:
            runner.settings = usual

    def _made_early(self, order: Order | None, purpose: str) -> tuple[ForcedRun, JobRun] | None:
        __tracebackhide__ = True
        if order is None or order not in self.upcoming:
            return None
        next_ones = self.upcoming[self.upcoming.index(order) :][: self._early.room]
        self.upcoming.remove(order)
        if order not in self._early and len(next_ones) > 1:
            self._early.drop()
            self._forced = {own: ForcedRun(own, self.usual_seconds) for own in next_ones}
            self._runner.clear()
            self._runner.begin_stage(purpose, self._forced[order].extra_seconds)
            runs = self._forced.items()
            self._early.make({own: (None, partial(self._run, run, purpose)) for own, run in runs})
        if (run := self._early.take(order)) is None:
            return None
        self._runner.note_run(run, None)
        return self._forced[order], run

    def why_failed(self, run: JobRun, order: Order | None) -> str:
        return run.report


class _Comparisons(_Attempts):
    """Holds each run against an unforced one, whose files the runner still has."""

    def __init__(self, first: SharedRun) -> None:
        runner, job, unforced, self.first = first
        super().__init__(runner, job, unforced.longest_request)
        self._files = JobFiles(runner.written_folders().values(), runner.scratch)
        #: It is turned off for a job that does not repeat itself.
        self.compares = True

    def close(self) -> None:
        self._files.close()

    def why_failed(self, run: JobRun, order: Order | None) -> str:
        __tracebackhide__ = True
        known = {finding.code for finding in _findings(self.first)}
        new = (str(own) for own in _findings(run) if own.code not in known)
        if text := run.report or next(new, ""):
            return text
        text = next(_other_losses(run.trace, self.first.trace), "") if self.compares else ""
        # Holding a rank back changes the times that the job logs, and a late result does not.
        if self.compares and not text and isinstance(order, LateResult):
            files = self._other_files().items()
            text = next((f"{name} {how}" for name, how in files if name not in self._unsteady), "")
        return text and f"It ends well, but {text}."

    def _other_files(self) -> dict[str, str]:
        with closing(
            JobFiles(self._runner.written_folders().values(), self._runner.scratch)
        ) as own:
            found = endings.file_differences(own, self._files, _RTOL, ())
        return dict.fromkeys(found, "is not as in a run with no order forced")

    @cached_property
    def _unsteady(self) -> dict[str, str]:
        __tracebackhide__ = True
        self.make(None, "running again with no order forced")
        return self._other_files()


def _findings(run: JobRun) -> Iterator[Finding]:
    return (f for own in run.result.findings.values() for f in own if f.severity == "error")


def _other_losses(ours: Trace, theirs: Trace) -> Iterator[str]:
    for own, other in zip(ours.ranks, theirs.ranks, strict=True):
        both = (
            [x for o in rank.records_of(RankOutputs) for x in o.losses] for rank in (own, other)
        )
        for loss, usual in zip(*both, strict=False):
            is_close = math.isclose(loss.value, usual.value, rel_tol=_RTOL, abs_tol=1e-6)
            if not is_close and math.isfinite(usual.value):
                one, two = distinct_numbers(loss.value, usual.value)
                yield f"its loss in step {loss.step} on rank {own.rank} is {one}, and not {two}"


@contextmanager
def _unforced_run(auditor: Auditor) -> Iterator[SharedRun]:
    __tracebackhide__ = True
    if auditor.shared_run is not None:
        yield auditor.shared_run
        return
    with auditor.runner(auditor.settings_for(auditor.size, is_watched=True)) as runner:
        job = runner.prepare(auditor.short_job)
        steering, run = _Attempts(runner, job, 0.0).make(None, "running with no order forced")
        if not run.has_finished:
            if race := race_behind(runner, job, steering, run):
                auditor.found(race.finding, race.run, order=race.order)
            raise NotChecked(f"run again, the job fails: {first_line(run.report)}")
        yield SharedRun(runner, job, steering, run)


def orders(auditor: Auditor) -> str:
    __tracebackhide__ = True
    settings, wanted = auditor.settings, auditor.options.order
    with _unforced_run(auditor) as first, closing(_Comparisons(first)) as attempt:
        plan: Plan = {wanted or SeparateInterpreters(): Suspicion()}
        plan = plan if wanted else plan_orders(first.steering) | plan
        attempt.upcoming = list(without_accepted(plan, settings.accept))
        auditor.runs_left["orders"] = min(len(plan), settings.explore_limit + 1)
        search = Search(settings.accept, settings.budget)
        outcome = search.try_orders(attempt, plan, settings.explore_limit)
        if outcome.unrepeatable and outcome.unrepeatable.original.has_finished:
            attempt.compares = False
            outcome = search.try_orders(attempt, plan, settings.explore_limit)
    for culprit in search.culprits:
        auditor.found(finding_on(culprit), culprit.failure.original, order=culprit.run.order)
    if outcome.unrepeatable:
        raise NotChecked(f"run again, the job fails in any order: {outcome.unrepeatable.gist}")
    left = f", and {outcome.left} left (raise explore_limit= or budget=)" if outcome.left else ""
    return f"{outcome.tried} other {'order' if outcome.tried == 1 else 'orders'} tried{left}"


def race_behind(
    runner: AuditRunner, job: ReadyJob, steering: Steering, run: JobRun
) -> Fault | None:
    """Find out whether a failed run has lost a race: it must pass under the opposite order."""
    __tracebackhide__ = True
    if any(cause.outcome.origin == "timeout" for cause in run.result.verdict.causes):
        return None
    attempt = _Attempts(runner, job, steering.longest_request)
    blamed = {rank for cause in run.result.verdict.causes for rank in cause.ranks}
    pairs = [p for p in pairs_in(steering) if blamed & {p.earlier.rank, p.later.rank}]
    # A rank that has failed does little more, so its last accesses are the likeliest.
    pairs.sort(key=lambda p: max(a.event.time for a in p[:2] if a.rank in blamed), reverse=True)
    seen = (
        FileOrder(*(Stop(a.rank, a.event.site, a.event.occurrence) for a in p[:2])) for p in pairs
    )
    for order in list(dict.fromkeys(seen))[:_MOST_SUSPECTS]:
        if attempt(order.reversed(), "looking into a failure")[1] is None:
            search = Search(())
            search.try_orders(attempt, {order: Suspicion()}, 1)
            for culprit in search.culprits:
                return Fault(finding_on(culprit), culprit.failure.original, culprit.run.order)
    return None
