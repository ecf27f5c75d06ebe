"""`assert_same_training`: running a whole job at several world sizes, and comparing how it trains.

1. In the first run, on the fewest ranks, each rank stores every update (`_probe/training.py`).
2. In a later run each rank compares its own updates with those (`_probe/follower.py`).
3. `_rules/training.py` makes findings of the differences in the trace.
4. If even a correct job could differ so, both runs are made again without the reasons for that
   (`_rules/fairness.py`, `_probe/fairness.py`), and that pair decides.
5. `outputs.py` compares what the runs have left, logged and returned.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_count, require_tolerance
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._protocol.jobs import SAME_TRAINING as CHECK
from pytest_ddp._protocol.jobs import Fairness, TrainingPlan
from pytest_ddp._pytest import sandboxes
from pytest_ddp._pytest.commands import Job
from pytest_ddp._pytest.handle import GroupHandle, driver_and_settings
from pytest_ddp._pytest.jobs import AnyJob, JobRunner, ReadyJob, running_jobs
from pytest_ddp._rules.fairness import FLOAT32_EPSILON, fairer_plans, lines_up
from pytest_ddp._rules.training import GRADIENTS, UNFAIR, compare_training
from pytest_ddp._rules.training_runs import TrainingRun
from pytest_ddp._state.compare import tolerance_for
from pytest_ddp._state.state_entries import as_patterns
from pytest_ddp.checks.gradient_faults import explain_common_factor
from pytest_ddp.checks.outputs import OutputCollector, Outputs, output_findings
from pytest_ddp.trace import Finding
from pytest_ddp.trace.codes import NOT_REPEATABLE
from pytest_ddp.trace.finding import LikelyCause


def assert_same_training(
    ddp_group: GroupHandle,
    job: AnyJob,
    *,
    world_sizes: Sequence[int] = (1, 2),
    reference: AnyJob | None = None,
    rtol: float | None = None,
    ignore: str | Iterable[str] = (),
) -> None:
    """Fail unless a job trains alike at each world size, or as `reference` does on one rank.

    `job` is a `Job`, a function that each rank calls with a folder, or a script with its arguments.
    `rtol` is the share by which a step's gradient or update, or an output, may differ. `ignore`
    takes patterns of the names of parameters, buffers, settings, files, W&B keys and results.
    """
    __tracebackhide__ = True
    driver, settings = driver_and_settings(CHECK, ddp_group)
    require_tolerance(f"{CHECK}: rtol", rtol)
    given = [world_sizes] if isinstance(world_sizes, int | str) else list(world_sizes)
    for size in given:
        require_count(f"{CHECK}: each of world_sizes", size)
        ddp_group.using(world_size=size)
    if len(sizes := sorted(set(given))) < (2 if reference is None else 1):
        raise ValueError(
            f"{CHECK} has nothing to compare with world_sizes={world_sizes!r}; give two different "
            "sizes, such as (1, 2), or a reference="
        )
    with running_jobs(CHECK, driver, settings) as runner:
        for findings in compare_runs(runner, job, sizes, reference, rtol, as_patterns(ignore)):
            runner.raise_for(findings)


def compare_runs(
    runner: JobRunner,
    job: AnyJob,
    sizes: Sequence[int],
    reference: AnyJob | None,
    rtol: float | None,
    ignore: Iterable[str],
) -> Iterator[list[Finding]]:
    """Yield the findings on each run but the first. Raise `AssertionError` if one fails."""
    __tracebackhide__ = True
    ready = runner.prepare(job)
    runs = [_Run(ready, size, f"at world size {size}") for size in sizes]
    if reference is not None:
        runs.insert(0, _Run(runner.prepare(reference), 1, "in the reference"))
    baseline = _Baseline(runner, TrainingPlan("", rtol, list(ignore)), runs[0])
    for run in runs[1:]:
        yield _fair_findings(baseline, run)


def first_global_batch(runner: JobRunner, job: Job, size: int) -> tuple[int, int]:
    """Run one step of the job, and count its samples and their numbers, over all ranks."""
    __tracebackhide__ = True
    plan, label = TrainingPlan(mkdtemp(dir=runner.scratch), None, []), f"at world size {size}"
    runner.clear()
    made = runner.run(runner.prepare(replace(job, steps=1)), f"one step {label}", size, plan)
    sandboxes.remove_folder(Path(plan.folder))
    if not made.has_finished:
        raise AssertionError(f"the job fails {label}:\n{made.report}")
    run = TrainingRun(made.trace, label)
    return run.keys(1).total(), sum(samples.elements for samples in run.batch(1))


class _Run(NamedTuple):
    """A run to be made."""

    job: ReadyJob
    size: int
    #: Where a value comes from, as in "at world size 2".
    label: str


class _Baseline:
    """The first run. It is made again only to learn whether a difference is the job's own noise."""

    def __init__(self, runner: JobRunner, plan: TrainingPlan, run: _Run) -> None:
        __tracebackhide__ = True
        self._runner, self._run = runner, run
        self.plan = replace(plan, folder=mkdtemp(dir=runner.scratch))
        self.training, self.outputs = self._make(run, self.plan)
        self.plan.baseline = self.training.parameters
        _require_training(self.training, self.plan.folder)

    def made_again(self, fairness: Fairness) -> "_Baseline":
        __tracebackhide__ = True
        plan = replace(self.plan, baseline=None, fairness=fairness)
        return _Baseline(self._runner, plan, self._run)

    def follow(self, run: _Run) -> "_Pair":
        """Make a later run. It keeps its own random numbers, so no fault in those is hidden."""
        __tracebackhide__ = True
        plan = replace(self.plan, fairness=replace(self.plan.fairness, replay=None))
        return _Pair(self, *self._make(run, plan))

    @cached_property
    def again(self) -> "_Pair":
        __tracebackhide__ = True
        run = self._run._replace(label="in a second run")
        return _Pair(self, *self._make(run, replace(self.plan, skews_clock=True)))

    def _make(self, run: _Run, plan: TrainingPlan) -> tuple[TrainingRun, Outputs]:
        __tracebackhide__ = True
        self._runner.clear()
        collector = OutputCollector(self._runner)
        made = self._runner.run(run.job, f"running the job {run.label}", run.size, plan)
        made.show_output()
        if not made.has_finished:
            changed = " with the changes that make a comparison fair" * plan.fairness.smooths_kinks
            raise AssertionError(f"the job fails {run.label}{changed}:\n{made.report}")
        return TrainingRun(made.trace, run.label), collector.outputs_of(made, run.label, run.size)


class _Pair:
    """A later run, beside its first."""

    def __init__(self, first: _Baseline, run: TrainingRun, outputs: Outputs) -> None:
        self.first, self.run, self._outputs = first, run, outputs

    @cached_property
    def training_findings(self) -> list[Finding]:
        first, explain = self.first, partial(_explain_factor, self.run)
        replay = first.plan.fairness.replay
        return compare_training(self.run, first.training, cautions.accepts, explain, replay)

    @cached_property
    def findings(self) -> list[Finding]:
        """The outputs count only if the training has no error."""
        __tracebackhide__ = True
        first = self.first
        if self.training_findings and (noise := first.again.training_findings):
            if not cautions.accepts(NOT_REPEATABLE):
                return [_not_repeatable(noise[0], first.training.label)]
            noisy = {finding.code for finding in noise}
            noisy |= {GRADIENTS, UNFAIR} if noisy & {GRADIENTS, UNFAIR} else set()
        else:
            noisy = set()
        steady = [finding for finding in self.training_findings if finding.code not in noisy]
        if any(finding.severity == "error" for finding in steady):
            return steady
        outputs = output_findings(
            self._outputs, first.outputs, lambda: first.again._outputs, first.plan
        )
        # A padded batch changes the training's own metrics, so only a known cause is news then.
        return steady + [finding for finding in outputs if finding.cause or not steady]

    @property
    def is_coarse(self) -> bool:
        """Whether half precision has widened the tolerance so far that it could hide a fault."""
        epsilon = max(self.run.epsilon, self.first.training.epsilon)
        return self.first.plan.rtol is None and epsilon > FLOAT32_EPSILON

    def discard(self) -> None:
        sandboxes.remove_folder(Path(self.first.plan.folder))
        for outputs in self._outputs, self.first.outputs:
            outputs.discard()


def _fair_findings(baseline: _Baseline, run: _Run) -> list[Finding]:
    """Compare the job as it is. If that does not settle it, compare it with each fairer plan."""
    __tracebackhide__ = True
    pair = baseline.follow(run)
    plans = fairer_plans(pair.run, baseline.training)
    if not plans or not (pair.is_coarse or pair.run.differences or pair.findings):
        return pair.findings
    for number, plan in enumerate(plans):
        if number:
            pair.discard()
        try:
            pair = baseline.made_again(plan).follow(run)
        except AssertionError:  # The job may not run in float32.
            if not plan.in_float32:
                raise
            pair = baseline.made_again(replace(plan, in_float32=False)).follow(run)
        assert plan.replay is not None
        if not pair.run.differences or lines_up(pair.run, pair.first.training, plan.replay):
            break
    if pair.is_coarse and not pair.findings:
        share = tolerance_for(max(pair.run.epsilon, pair.first.training.epsilon), None).relative
        cautions.issue(
            f"{CHECK} could not run the job in float32, and so allowed its gradients to differ by "
            f"{share:.0%}; give the job a float32 setting, or pass the rtol= that you accept"
        )
    findings = pair.findings
    pair.discard()
    return findings


def _require_training(first: TrainingRun, folder: str) -> None:
    __tracebackhide__ = True
    ranks, label = first.ranks.values(), first.label
    for step in filter(None, (rank.full_at for rank in ranks)):
        raise AssertionError(
            f"{CHECK} cannot store the first run: at step {step} it would take more than 20 GB, or "
            f"nearly fill the disk of {folder}; end the job sooner with Job(steps=), make its "
            "model smaller, or pass a --basetemp with more room"
        )
    if not ranks:
        cautions.cannot_compare(
            f"{CHECK} has nothing to compare: the job took no optimizer step {label}; train with a "
            "torch.optim.Optimizer, in the job's own process"
        )
    if any(rank.has_gradients for rank in ranks) and not any(rank.has_learned for rank in ranks):
        cautions.cannot_compare(
            f"{CHECK} has nothing to compare: in every step {label} the gradients are all zero.\n"
            "Look for a loss that does not depend on the weights, as cross entropy over one class "
            "does not, and for a zero_grad between the backward pass and the step."
        )
    if not any(rank.has_learned or rank.has_moved for rank in ranks):
        cautions.cannot_compare(
            f"{CHECK} has nothing to compare: no optimizer step changed a parameter {label}, and "
            "none had a gradient.\nThe optimizer holds other parameters than the model now has, as "
            "when it is made before fully_shard; or the gradients are cleared before the step. "
            "Make the optimizer last, and call zero_grad before the backward pass."
        )
    if all(shards[0].is_ignored for shards in first.parameters):
        cautions.nothing_compared(
            f"{CHECK} compared no parameter, since ignore= matches them all; narrow it"
        )


def _not_repeatable(noise: Finding, label: str) -> Finding:
    return Finding(
        NOT_REPEATABLE,
        f"{CHECK} cannot judge the job, since two runs of it {label} differ",
        details=f"The difference: {noise.message}.",
        cause="it uses a generator that it does not seed, or seeds from the clock or the system",
        remedy="give every generator that it makes a fixed seed, and use deterministic algorithms",
    )


def _explain_factor(run: TrainingRun, factors: Sequence[float | None]) -> LikelyCause | None:
    """With one element, only a power of a number of ranks is named. Those are far over 1% apart."""
    rank = run.ranks[min(run.ranks)]
    return explain_common_factor(
        factors,
        element_count=1,
        sizes=(max(1, len(rank.data_ranks)), run.world_size),
        rtol=1e-2,
        parallelism=Parallelism(rank.wrapper),
        rescales=False,
    )
