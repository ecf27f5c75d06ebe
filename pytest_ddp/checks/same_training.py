"""`assert_same_training`: running a whole job at several world sizes, and comparing how it trains.

1. In the first run each rank stores every update (`_probe/training.py`).
2. In the others each rank compares its own updates with those (`_probe/follower.py`).
3. `_rules/training.py` makes findings of the differences in the trace.
4. `outputs.py` compares what the runs have logged and returned.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_count, require_tolerance
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._protocol.jobs import SAME_TRAINING as CHECK
from pytest_ddp._protocol.jobs import TrainingPlan
from pytest_ddp._pytest.handle import GroupHandle, driver_and_settings
from pytest_ddp._pytest.jobs import AnyJob, JobRunner, ReadyJob, running_jobs
from pytest_ddp._rules.training import GRADIENTS, UNFAIR, TrainingRun, compare_training
from pytest_ddp._state.state_entries import as_patterns
from pytest_ddp.checks.gradient_faults import explain_common_factor
from pytest_ddp.checks.outputs import OutputCollector, Outputs, output_findings
from pytest_ddp.trace import Finding
from pytest_ddp.trace.codes import NOT_REPEATABLE
from pytest_ddp.trace.finding import LikelyCause, raise_unless_accepted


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

    `job` is a function that each rank calls with a folder, or a script with its arguments, in which
    "{folder}" stands for that. `rtol` is the share by which a step's gradient or update, or an
    output, may differ. `ignore` takes patterns of the names of parameters, W&B keys and results.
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
        plan = TrainingPlan(str(runner.scratch), rtol, list(as_patterns(ignore)))
        ready = runner.prepare(job)
        if reference is None:
            size, *sizes = sizes
            baseline = _Baseline(runner, plan, ready, size, f"at world size {size}")
        else:
            baseline = _Baseline(runner, plan, runner.prepare(reference), 1, "in the reference")
        for size in sizes:
            raise_unless_accepted(baseline.compare(ready, size))


class _Baseline:
    """The first run. It is made again only to learn whether a difference is the job's own noise."""

    def __init__(
        self, runner: JobRunner, plan: TrainingPlan, job: ReadyJob, size: int, label: str
    ) -> None:
        __tracebackhide__ = True
        self._runner, self._plan, self._job = runner, plan, job
        self._first, self._outputs = self._run(job, size, label)
        self._plan = replace(plan, baseline=self._first.parameters)
        ranks = self._first.ranks.values()
        for step in filter(None, (rank.full_at for rank in ranks)):
            raise AssertionError(
                f"{CHECK} cannot store the first run: the disk of {plan.folder} is nearly full at "
                f"step {step}; make the job shorter or its model smaller, or pass a --basetemp "
                "with more room"
            )
        if not ranks:
            cautions.cannot_compare(
                f"{CHECK} has nothing to compare: the job took no optimizer step {label}; train "
                "with a torch.optim.Optimizer, in the job's own process"
            )
        if not any(rank.has_learned for rank in ranks):
            cautions.cannot_compare(
                f"{CHECK} has nothing to compare: no optimizer step changed a parameter {label}.\n"
                "The optimizer holds other parameters than the model now has, as when it is made "
                "before fully_shard; or the gradients are cleared before the step. Make the "
                "optimizer last, and call zero_grad before the backward pass."
            )
        if all(shards[0].is_ignored for shards in self._first.parameters):
            cautions.nothing_compared(
                f"{CHECK} compared no parameter, since ignore= matches them all; narrow it"
            )

    def compare(self, job: ReadyJob, size: int) -> list[Finding]:
        """Make a run at this size. Its outputs count only if its training has no fault."""
        __tracebackhide__ = True
        run, outputs = self._run(job, size, f"at world size {size}")
        if run.steps_with_kinks:
            steps = abbreviate_list(list(map(str, run.steps_with_kinks)))
            cautions.remark(
                f"{CHECK} let gradients pass that differ by under 2% at step {steps} alone, as by "
                "rounding at a ReLU's kink"
            )
        if findings := self._training_findings(run):
            findings = self._unless_repeatable() or self._without_noise(findings)
        if findings:
            return findings
        return output_findings(outputs, self._outputs, lambda: self._again[1], self._plan)

    def _run(self, job: ReadyJob, size: int, label: str) -> tuple[TrainingRun, Outputs]:
        __tracebackhide__ = True
        collector = OutputCollector(self._runner)
        self._runner.clear()
        run = self._runner.run(job, f"running the job {label}", size, self._plan)
        run.show_output()
        if not run.has_finished:
            raise AssertionError(f"the job fails {label}:\n{run.report}")
        return TrainingRun(run.trace, label), collector.outputs_of(run, label, size)

    @cached_property
    def _again(self) -> tuple[TrainingRun, Outputs]:
        __tracebackhide__ = True
        return self._run(self._job, self._first.world_size, "in a second run")

    def _training_findings(self, run: TrainingRun) -> list[Finding]:
        accepted = self._runner.settings.accept
        return compare_training(run, self._first, accepted, partial(_explain_factor, run))

    def _without_noise(self, findings: list[Finding]) -> list[Finding]:
        """Leave out the kinds of difference that two runs at one size have too."""
        noisy = {finding.code for finding in self._training_findings(self._again[0])}
        noisy |= {GRADIENTS, UNFAIR} if noisy & {GRADIENTS, UNFAIR} else set()
        return [finding for finding in findings if finding.code not in noisy]

    def _unless_repeatable(self) -> list[Finding]:
        """Return a finding if two runs at one size differ, and the test does not accept that."""
        __tracebackhide__ = True
        noise = self._training_findings(self._again[0])
        if not noise or cautions.accepts(NOT_REPEATABLE):
            return []
        finding = Finding(
            NOT_REPEATABLE,
            f"{CHECK} cannot judge the job, since two runs of it {self._first.label} differ",
            details=f"The difference: {noise[0].message}.",
            cause="its weights or its data come from a generator that it does not seed",
            remedy="seed every random generator at its start, and use deterministic algorithms",
        )
        return [finding]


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
