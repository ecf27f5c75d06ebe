"""Finding the first thing in which two runs' training differs, and its likely cause."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pytest_ddp._common import cautions
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state.state_entries import matches_any
from pytest_ddp.checks.gradient_faults import explain_common_factor
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.training.messages import Difference
from pytest_ddp.checks.training.runs import CHECK, ObservedRun
from pytest_ddp.checks.training.samples import RunSamples

_ORDER = ("unpaired", "start", "samples", "rate", "gradient", "update", "steps", "end")
#: About one activation in this many is within rounding of a kink, such as ReLU's at 0.
_ACTIVATIONS_PER_KINK = 1_000_000
_KEEP_BATCH = "divide the batch size, or the accumulation, by the number of data-parallel ranks"


class _Found(NamedTuple):
    """A candidate for the first difference."""

    step: float
    kind: str
    error: AssertionError | None = None


class Comparison:
    """A later run, beside the first."""

    def __init__(self, run: ObservedRun, first: ObservedRun, ignore: list[str]) -> None:
        self._run, self._first, self._ignore = run, first, ignore
        self._samples, self._first_samples = RunSamples(run), RunSamples(first)
        self._differences = [one for rank in run.ranks for one in rank.differences]

    def first_difference(self) -> AssertionError | None:
        """Return the error for the earliest difference in the training itself, if there is one."""
        self._excuse_kinks()
        found = [_Found(one.step, one.kind) for one in self._differences]
        found += [*self._repeated_samples(), *self._other_steps()]
        if not found:
            return None
        step, kind, error = min(found, key=lambda one: (one.step, _ORDER.index(one.kind)))
        return error or self._explain(
            [d for d in self._differences if (d.step, d.kind) == (step, kind)]
        )

    def _excuse_kinks(self) -> None:
        steps = sorted({one.step for one in self._differences if one.is_slight})
        allowed = sum(rank.activations for rank in self._run.ranks) // _ACTIVATIONS_PER_KINK
        if 0 < len(steps) <= min(allowed, self._run.steps // 4):
            self._differences = [one for one in self._differences if not one.is_slight]
            cautions.remark(
                f"{CHECK} let gradients pass that differ by under 2% at step "
                f"{abbreviate_list(list(map(str, steps)))} alone, as by rounding at a ReLU's kink"
            )

    def _repeated_samples(self) -> Iterator[_Found]:
        """Ranks that all train on the whole batch get the right gradient, and gain nothing."""
        for step, first, second in self._samples.repeats():
            if self._samples.keys(step) != self._first_samples.keys(step):
                error = failure(
                    f"step {step}: ranks {first} and {second} train on the same samples "
                    f"{self._run.label}, so the global batch has each of them more than once",
                    LikelyCause(
                        "the data is not split between the ranks",
                        "use a DistributedSampler, or slice each batch by rank",
                    ),
                )
                yield _Found(step, "samples", error)
                return

    def _other_steps(self) -> Iterator[_Found]:
        run, first = self._run, self._first
        stored = [pieces[0] for pieces in first.parameters()]
        counts = [(r.rank, *pair) for r in run.ranks for pair in r.updates]
        for position in sorted(set(range(len(stored))) - {position for _, position, _ in counts}):
            if not matches_any(name := stored[position].name, self._ignore):
                error = failure(
                    f"parameter {name} is trained {first.label}, and by no rank {run.label}",
                    LikelyCause(
                        "no optimizer holds it, as when one is made before the model is sharded",
                        "make the optimizer last, from the parameters of the wrapped model",
                    ),
                )
                yield _Found(1, "steps", error)
        for rank, position, count in counts:
            if count != (expected := stored[position].updates):
                error = failure(
                    f"the job takes {count} optimizer steps {run.label} (on rank {rank}), and "
                    f"{expected} {first.label}",
                    LikelyCause(
                        "the length of the run is reckoned from one rank's loader, or divided by "
                        "the world size twice; or a last batch is dropped, or a step skipped",
                        "count steps from the global batch and the whole data set",
                    ),
                    f"They agree up to step {min(count, expected)}.",
                )
                yield _Found(min(count, expected) + 1, "steps", error)

    def _explain(self, same: list[Difference]) -> AssertionError:
        worst = max(same, key=lambda one: (one.relative_error, len(one.rates)))
        step, text = worst.step, self._filled(worst.text)
        if worst.kind == "rate":
            return failure(f"step {step}: the learning rate {text}", self._cause_of_rate(worst))
        when = {"end": "after the last step", "start": "before step 1"}.get(
            worst.kind, f"step {step}"
        )
        headline, details = f"{when}: parameter {worst.name} {text}", []
        if 0 < worst.relative_error < math.inf:
            what = "gradient" if worst.kind == "gradient" else "update"
            details.append(f"That is {worst.relative_error:.2%} of its {what}.")
        if others := sorted({one.name for one in same} - {worst.name}):
            details.append(f"Others that differ: {abbreviate_list(others)}.")
        if worst.kind in ("gradient", "update"):
            if cause := self._common_factor(same) or self._split_batch(step):
                return failure(headline, cause, *details)
            if reasons := list(self._unfairness(step)):
                return failure(
                    f"the comparison is not fair, so this shows no bug: {reasons[0].text}",
                    LikelyCause(
                        "; ".join(r.text for r in reasons), "; ".join(r.remedy for r in reasons)
                    ),
                    f"The difference: {headline}.",
                )
        return failure(headline, self._cause(worst, same), *details)

    def _filled(self, text: str) -> str:
        return text.replace("{here}", self._run.label).replace("{there}", self._first.label)

    def _cause_of_rate(self, found: Difference) -> LikelyCause:
        ours, *theirs = found.rates
        ratio = self._run.world_size // self._first.world_size
        ahead = (found.step - 1) * (ratio - 1)
        if 0 < ahead < len(theirs) and math.isclose(ours, theirs[ahead], rel_tol=1e-6):
            return LikelyCause(
                f"the schedule advances {ratio} times as fast: it steps once for each rank, as "
                "one does that accelerate has prepared, or its length is from one rank's data",
                "multiply its length by the number of processes, or keep it out of prepare()",
            )
        scales = (ratio, 1 / ratio, math.sqrt(ratio)) if ratio > 1 and theirs else ()
        if any(math.isclose(ours, theirs[0] * scale, rel_tol=1e-6) for scale in scales):
            return LikelyCause(
                "the rate, or the length of its warm-up, is scaled by the world size",
                "scale it by the global batch size, which is the same in both runs",
            )
        return LikelyCause(
            "the schedule's length is reckoned from one rank's loader, it steps on some ranks or "
            "micro-batches only, or it follows a value that is not reduced over the ranks",
            "step it once for each optimizer step, on every rank, with the same values",
        )

    def _common_factor(self, same: list[Difference]) -> LikelyCause | None:
        """A gradient that is exactly a multiple of the right one is so whatever else is unfair."""
        factors = [one.factor for one in same]
        if None in factors or sum(one.elements for one in same) < 2:
            return None
        if _replicas_differ(same, "gradient"):
            return None
        rank = self._run.ranks[0]
        sizes = max(1, len(rank.data_ranks)), self._run.world_size
        cause = explain_common_factor(
            factors,
            element_count=1,
            sizes=sizes,
            rtol=1e-2,
            parallelism=Parallelism(rank.wrapper),
            rescales=False,
        )
        if cause is not None:
            return cause
        shown = abbreviate_list(list(dict.fromkeys(f"{factor:.3g}" for factor in factors)))
        return LikelyCause(
            f"each gradient is the right one times a factor ({shown}), as when a rank clips by the "
            "norm of its own stage, shard or batch, or the loss is scaled by the wrong count",
            "clip after the reduction, by the norm of all ranks' parameters together; divide the "
            "loss by the global count of samples or tokens",
        )

    def _split_batch(self, step: int) -> LikelyCause | None:
        if (pair := self._samples.unlike_partners(step)) is None:
            return None
        return LikelyCause(
            f"tensor-parallel ranks {pair[0]} and {pair[1]} were given different samples",
            "split the data by the rank in the mesh's data-parallel dimension",
        )

    def _unfairness(self, step: int) -> Iterator[LikelyCause]:
        run, first = self._run, self._first
        both = self._samples, self._first_samples
        ours, theirs = (samples.keys(step).total() for samples in both)
        # A later step alone may have a short or a padded batch, which is a fault.
        is_throughout = ours and theirs and (step == 1 or ours % theirs == 0)
        if is_throughout and ours != theirs and len({one.elements(step) for one in both}) > 1:
            counts = f"{ours} samples {run.label}, and {theirs} {first.label}"
            yield LikelyCause(f"the global batch of step {step} has {counts}", _KEEP_BATCH)
        if ours == theirs and self._other_samples(step) and both[0].is_reordering_of(both[1]):
            yield LikelyCause(
                "the runs shuffle their samples in different orders, as when one rank has a "
                "RandomSampler and several have a DistributedSampler",
                "turn shuffling off for this check, use a DistributedSampler at every size, or "
                "compare only sizes above 1",
            )
        if places := self._samples.draw_places(step):
            yield LikelyCause(
                f"the job trains on random numbers, such as dropout or noise ({places[0]}), which "
                "fall on other samples when the batch is split",
                "turn dropout off for this check, and draw any noise for the global batch",
            )
        if norms := run.ranks[0].batch_norms:
            yield LikelyCause(
                f"BatchNorm ({abbreviate_list(norms)}) takes its statistics from one rank's rows",
                "put BatchNorm in eval() mode, or use SyncBatchNorm",
            )

    def _cause(self, worst: Difference, same: list[Difference]) -> LikelyCause:
        if worst.kind in _PLAIN_CAUSES:
            return _PLAIN_CAUSES[worst.kind]
        if worst.settings:
            return LikelyCause(self._filled(worst.settings), "give both runs the same settings")
        if worst.kind == "update":
            return LikelyCause(
                "no gradient was seen to differ. The optimizer may work on a shard as if it were "
                "the whole (a norm, an orthogonalization), a gradient may be missing in one run, "
                "or other code changes the parameter between steps",
                "look at what touches this parameter besides its gradient",
            )
        if _replicas_differ(same, "values"):
            return LikelyCause(
                "ranks that hold the same parameter had different values as this step began, so "
                "code has changed it on some ranks only",
                "do whatever changes a parameter between steps on every rank alike",
            )
        if _replicas_differ(same, "gradient"):
            return LikelyCause(
                "ranks that hold the same parameter have different gradients, so these were not "
                "reduced, or were changed by each rank afterwards",
                "call the wrapper and not .module, leave no_sync before the last micro-batch, and "
                "all_reduce the gradient of any parameter that the wrapper does not cover",
            )
        return self._other_samples(worst.step) or LikelyCause(
            "the mean of the ranks' losses may not be the whole batch's: the loss mixes rows, or "
            "divides by a count that differs by rank (tokens, a mask), or a collective in it "
            "passes no gradient back. Or each rank clips its own gradient, or has other samples",
            "gather rows with a differentiable collective, divide by the global count, and clip "
            "after the reduction",
        )

    def _other_samples(self, step: int) -> LikelyCause | None:
        """Hashes tell only if the runs have some in common; padding, for one, changes them all."""
        ours, theirs = self._samples.keys(step), self._first_samples.keys(step)
        if ours == theirs or not self._first_samples.has_any(ours):
            return None
        return LikelyCause(
            f"the step trains on other samples: {ours.total()} {self._run.label} and "
            f"{theirs.total()} {self._first.label}, with {(ours & theirs).total()} in common",
            "shuffle with one seed on all ranks, give each rank every Nth sample of that order, "
            "and see that the last batch is neither padded nor dropped on its own",
        )


def _replicas_differ(same: list[Difference], digest: Literal["gradient", "values"]) -> bool:
    pieces = Counter(piece for piece, _ in {(one.piece, getattr(one, digest)) for one in same})
    return max(pieces.values()) > 1


_PLAIN_CAUSES = {
    "unpaired": LikelyCause(
        "the runs train different models, or this one is flattened, as by FSDP1",
        "build the same model in both, and shard it with fully_shard",
    ),
    "start": LikelyCause(
        "the model is not built from one seed, or it is initialized after it is sharded or cut "
        "into stages, or a rank does not get rank 0's weights",
        "seed, build the whole model, and only then distribute it; or load one checkpoint",
    ),
    "end": LikelyCause(
        "code changes it after training, as by averaging or by loading the best checkpoint",
        "do that alike on every rank, and choose by a value that is reduced over the ranks",
    ),
}
