"""Running a whole job at several world sizes, and comparing how it trains.

1. `runs` starts each run, in whose ranks `in_rank` follows the optimizer steps.
2. In the first run a `leader` stores every update. In the others a `follower` compares its own.
3. `explanations` words the earliest difference, and `outputs` compares what is logged and returned.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_count, require_tolerance
from pytest_ddp._common.text import abbreviate_list, first_line
from pytest_ddp._pytest.handle import GroupHandle
from pytest_ddp._state.state_entries import as_patterns, matches_any
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.jobs import Job, JobRunner, require_group, scratch_folder
from pytest_ddp.checks.training import outputs
from pytest_ddp.checks.training.explanations import Comparison
from pytest_ddp.checks.training.follower import tolerance_for
from pytest_ddp.checks.training.messages import TrainingPlan
from pytest_ddp.checks.training.outputs import OutputDifference
from pytest_ddp.checks.training.runs import CHECK, ObservedRun, Runs


def assert_same_training(
    ddp_group: GroupHandle,
    job: Job,
    *,
    world_sizes: Sequence[int] = (1, 2),
    reference: Job | None = None,
    rtol: float | None = None,
    ignore: str | Iterable[str] = (),
) -> None:
    """Fail unless a job trains alike at each world size, or as `reference` does on one rank.

    `job` is a function that each rank calls with a folder, or a script with its arguments, in which
    "{folder}" stands for that. `rtol` is the share by which a step's gradient or update, or an
    output, may differ. `ignore` takes patterns of the names of parameters, W&B keys and results.
    """
    __tracebackhide__ = True
    require_group(CHECK, ddp_group)
    require_tolerance(f"{CHECK}: rtol", rtol)
    sizes = _checked_sizes(ddp_group, world_sizes, least=2 if reference is None else 1)
    plan = TrainingPlan("", None, rtol, list(as_patterns(ignore)))
    with scratch_folder(ddp_group) as scratch:
        runs = Runs(ddp_group, scratch, plan)
        runner = runs.runner_for(job)
        if reference is None:
            size, *sizes = sizes
            baseline = _Baseline(runs, plan, runner, size, f"at world size {size}")
        else:
            baseline = _Baseline(runs, plan, runs.runner_for(reference), 1, "in the reference")
        for size in sizes:
            baseline.compare(runs.run(runner, size, f"at world size {size}", baseline.first))


def _checked_sizes(group: GroupHandle, world_sizes: Sequence[int], least: int) -> list[int]:
    __tracebackhide__ = True
    given = [world_sizes] if isinstance(world_sizes, int | str) else list(world_sizes)
    for size in given:
        require_count(f"{CHECK}: each of world_sizes", size)
        group.using(world_size=size)
    if len(sizes := sorted(set(given))) < least:
        raise ValueError(
            f"{CHECK} has nothing to compare with world_sizes={world_sizes!r}; give two different "
            "sizes, such as (1, 2), or a reference="
        )
    return sizes


class _Baseline:
    """The first run. It is made again only to learn whether a difference is the job's own noise."""

    def __init__(
        self, runs: Runs, plan: TrainingPlan, runner: JobRunner, size: int, label: str
    ) -> None:
        __tracebackhide__ = True
        self._runs, self._plan, self._runner = runs, plan, runner
        self.first = runs.run(runner, size, label, None)
        for problem in filter(None, (rank.problem for rank in self.first.ranks)):
            raise AssertionError(
                f"{CHECK} cannot store the first run: {problem}\nRemedy: make the job shorter or "
                "its model smaller, or pass a --basetemp with more room."
            )
        if not self.first.steps:
            cautions.cannot_compare(
                f"{CHECK} has nothing to compare: the job took no optimizer step {label}.\n"
                "Remedy: train with a torch.optim.Optimizer, in the job's own process."
            )
        if not any(rank.has_learned for rank in self.first.ranks):
            error = failure(
                f"{CHECK} has nothing to compare: no optimizer step changed a parameter {label}",
                LikelyCause(
                    "the optimizer holds other parameters than the model now has, as when it is "
                    "made before fully_shard; or the gradients are cleared before the step",
                    "make the optimizer last, and call zero_grad before the backward pass",
                ),
            )
            cautions.cannot_compare(str(error))
        if all(matches_any(one[0].name, plan.ignore) for one in self.first.parameters()):
            cautions.nothing_compared(
                f"{CHECK} compared no parameter, since ignore= matches them all; narrow it"
            )

    def compare(self, run: ObservedRun) -> None:
        __tracebackhide__ = True
        if error := Comparison(run, self.first, self._plan.ignore).first_difference():
            self._require_repeatable()
            raise error
        if not (found := self._output_differences(run)):
            return
        steady = [one for one in found if not one.is_a_reading]
        if steady:
            self._require_repeatable()
            unsteady = {one.name for one in self._output_differences(self._again)}
            steady = [one for one in steady if one.name not in unsteady]
        if steady:
            others = abbreviate_list([one.name for one in steady[1:]])
            raise failure(
                steady[0].headline, steady[0].cause, others and f"Others that differ: {others}."
            )
        names = abbreviate_list([one.name for one in found])
        cautions.remark(f"{CHECK} left out what seems to be measured, and not computed: {names}")

    @cached_property
    def _again(self) -> ObservedRun:
        __tracebackhide__ = True
        return self._runs.run(self._runner, self.first.world_size, "in a second run", self.first)

    def _require_repeatable(self) -> None:
        __tracebackhide__ = True
        if any(rank.differences for rank in self._again.ranks):
            error = Comparison(self._again, self.first, self._plan.ignore).first_difference()
            raise failure(
                f"{CHECK} cannot judge the job, since two runs of it {self.first.label} differ",
                LikelyCause(
                    "its weights or its data come from a generator that it does not seed",
                    "seed every random generator at its start, and use deterministic algorithms",
                ),
                f"The difference: {first_line(str(error))}.",
            )

    def _output_differences(self, run: ObservedRun) -> list[OutputDifference]:
        dtypes = (getattr(torch, rank.precision) for rank in (*run.ranks, *self.first.ranks))
        # Metrics are as a rule computed in float32 at best.
        epsilon = max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.float32))
        found = outputs.differences(run, self.first, tolerance_for(epsilon, self._plan.rtol))
        return [one for one in found if not matches_any(one.name, self._plan.ignore)]
