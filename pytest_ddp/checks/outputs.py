"""Collecting and judging what the runs of `assert_same_training` hold, leave, log and return.

`output_pairs.py` lists the differences, and `_rules/outputs.py` says which of them are faults.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from pytest_ddp._common import cautions
from pytest_ddp._common.environment import WANDB_ROOT
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._common.unpatched import os
from pytest_ddp._protocol.jobs import SAME_TRAINING, RankTraining, TrainingPlan
from pytest_ddp._protocol.outputs import RankOutputs
from pytest_ddp._pytest.jobs import JobRun, JobRunner
from pytest_ddp._rules.audit import surveys
from pytest_ddp._rules.outputs import (
    MEASURED,
    RECORDS_THE_LAUNCH,
    OutputDifference,
    OutputJudge,
    is_finite,
    series_of,
)
from pytest_ddp._state.compare import tolerance_for
from pytest_ddp._state.job_files import JobFiles
from pytest_ddp._state.state_entries import matches_any
from pytest_ddp._wandb.handle import WandbRun, WandbServer
from pytest_ddp.checks.output_pairs import OutputPair
from pytest_ddp.checks.output_pairs import Outputs as Outputs
from pytest_ddp.trace import Finding
from pytest_ddp.trace.finding import LikelyCause

OUTPUTS = "wrong-output"


class OutputCollector:
    """Made before a run, it gathers what that run gives out."""

    def __init__(self, runner: JobRunner) -> None:
        self._runner, self._url = runner, os.environ.get(WANDB_ROOT)
        self._before = WandbServer(self._url).runs if self._url else []

    def outputs_of(self, run: JobRun, label: str, size: int) -> Outputs:
        logged = _logged_since(self._before, WandbServer(self._url).runs) if self._url else []
        trained = (record for rank in run.trace.ranks for record in rank.records_of(RankTraining))
        epsilon = max((rank.epsilon for rank in trained), default=0.0)
        ranks = [[RankOutputs(), *rank.records_of(RankOutputs)][-1] for rank in run.trace.ranks]
        ranks += [RankOutputs()] * (size - len(ranks))
        files = JobFiles(self._runner.written_folders().values(), self._runner.scratch)
        trainer = next((survey.trainer for survey in surveys(run.trace)), "")
        return Outputs(label, ranks, run.returned, logged, files, epsilon, trainer)


def output_findings(
    run: Outputs, first: Outputs, again: Callable[[], Outputs], plan: TrainingPlan
) -> list[Finding]:
    """Judge a run whose training has no fault. `again` repeats the first, with skewed clocks."""
    __tracebackhide__ = True
    if cautions.accepts(OUTPUTS):
        return []
    # Metrics are as a rule computed in float32 at best.
    epsilon = max(torch.finfo(torch.float32).eps, run.epsilon, first.epsilon)
    tolerance = tolerance_for(epsilon, plan.rtol)
    pair = OutputPair(run, first, tolerance)
    judge, faults = OutputJudge(run.ranks, first.ranks, tolerance.relative, run.trainer), []
    for found in pair.differences():
        if _is_ignored([found.name, found.file], plan.ignore):
            continue
        if excuse := judge.excuse(found):
            pair.left_out[excuse].append(_shown(found))
        else:
            faults.append(found)
    if faults:
        measured = {found.key for found in OutputPair(again(), first, tolerance).differences()}
        pair.left_out[MEASURED] += [_shown(found) for found in faults if found.key in measured]
        faults = [found for found in faults if found.key not in measured]
    if faults:
        return _findings(faults, judge)
    for reason, names in pair.left_out.items():
        names = [n for n in dict.fromkeys(names) if not _is_ignored(n.split(" in "), plan.ignore)]
        if names and reason != RECORDS_THE_LAUNCH:
            cautions.remark(f"{SAME_TRAINING} left out {reason}: {abbreviate_list(names)}")
    return []


def _findings(faults: list[OutputDifference], judge: OutputJudge) -> list[Finding]:
    """Report the first error and the first warning, each with the names of the others.

    A number that is also stored under another name, as a best metric is, goes with its first.
    """
    causes: dict[object, LikelyCause] = {}
    grades: dict[str, list[OutputDifference]] = {"error": [], "warning": []}
    pairs = [
        (f, (f.value, f.other) if is_finite(f.value) and is_finite(f.other) else f.key)
        for f in faults
    ]
    for found, key in pairs:
        if key not in causes or causes[key].severity == "error":
            causes[key] = judge.cause(found)
    for found, key in pairs:
        grades[causes[key].severity].append(found)
    findings = []
    for same in filter(None, grades.values()):
        others = abbreviate_list(list(dict.fromkeys(map(_shown, same)))[1:])
        cause = causes[next(key for found, key in pairs if found is same[0])]
        findings.append(
            cause.finding(OUTPUTS, same[0].message, others and f"Others that differ: {others}.")
        )
    return findings


def _shown(found: OutputDifference) -> str:
    return " in ".join(filter(None, [series_of(found.name), found.file]))


def _is_ignored(names: list[str], patterns: list[str]) -> bool:
    """A pattern may leave out the start of a name, such as the job's variable or a folder."""
    ends = (
        name[at:]
        for name in (names if patterns else ())
        for at in range(len(name))
        if not at or name[at - 1] in "./"
    )
    return any(matches_any(end, patterns) or matches_any(series_of(end), patterns) for end in ends)


def _logged_since(before: list[WandbRun], now: list[WandbRun]) -> list[WandbRun]:
    known = {(run.project, run.id): run.history for run in before}
    found = []
    for run in now:
        earlier = known.get((run.project, run.id))
        if earlier is None or run.history[: len(earlier)] != earlier:
            found.append(run)
        elif run.history != earlier:
            found.append(replace(run, history=run.history[len(earlier) :]))
    return sorted(found, key=lambda run: run.rank or 0)
