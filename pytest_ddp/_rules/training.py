"""Judging whether a later run of a job has trained as the first run did.

The ranks have compared the tensors, and reported each `ParameterDifference`. This rule adds what
only all ranks together can show, finds the first difference of each kind, and names its cause.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._protocol.jobs import (
    HERE,
    THERE,
    ParameterDifference,
    RankTraining,
    StepSamples,
    TrainedShard,
)
from pytest_ddp.trace import Finding, Trace
from pytest_ddp.trace.finding import LikelyCause

START, SAMPLES, STEPS = "wrong-start", "same-samples", "wrong-steps"
RATES, GRADIENTS, UPDATES = "wrong-learning-rate", "wrong-gradient", "wrong-update"
UNFAIR = "unfair-comparison"
#: Each kind of difference with its code, in the order in which they can arise within a step.
_CODES = {
    "unpaired": START, "start": START, "left out": START, "samples": SAMPLES, "timing": STEPS,
    "rate": RATES, "gradient": GRADIENTS, "update": UPDATES, "count": STEPS, "end": UPDATES,
}  # fmt: skip
#: After any of these, it is no news that a gradient differs.
_CHANGE_GRADIENTS = {START, SAMPLES, STEPS, GRADIENTS, UNFAIR}
#: About one activation in this many is within float32's rounding of a kink, such as ReLU's at 0.
_ACTIVATIONS_PER_KINK = 1_000_000
#: A kink is an accident. What happens in more than one step of this many is a fault.
_STEPS_PER_KINK = 4

#: Given each gradient's factor, it names their cause if they are a power of a number of ranks.
ExplainFactor = Callable[[Sequence[float | None]], LikelyCause | None]


class TrainingRun:
    """What the trace of one whole run says of its training."""

    def __init__(self, trace: Trace, label: str) -> None:
        #: The label says where a value comes from, as in "at world size 2".
        self.trace, self.label, self.world_size = trace, label, len(trace.ranks)
        #: The ranks that have taken a step; and by step, what each has trained on.
        self.ranks: dict[int, RankTraining] = {}
        self.samples: defaultdict[int, dict[int, StepSamples]] = defaultdict(dict)
        self.differences = [d for rank in trace.ranks for d in rank.records_of(ParameterDifference)]
        for rank in trace.ranks:
            for record in (record for record in rank.records_of(RankTraining) if record.steps):
                self.ranks[record.rank] = record
                for samples in rank.records_of(StepSamples):
                    self._add_samples(record.rank, samples)
        self.steps = max((rank.steps for rank in self.ranks.values()), default=0)

    def _add_samples(self, rank: int, samples: StepSamples) -> None:
        """Several optimizers may take part in a step."""
        known = self.samples[samples.step].setdefault(rank, StepSamples(samples.step))
        known.keys += samples.keys
        known.elements += samples.elements
        known.losses += samples.losses
        known.draws |= samples.draws
        known.is_placeholder |= samples.is_placeholder

    @cached_property
    def parameters(self) -> list[list[TrainedShard]]:
        """In the first run, each parameter's shards, with one of each set of replicas."""
        found: defaultdict[str, dict[str, TrainedShard]] = defaultdict(dict)
        for shard in (shard for rank in self.ranks.values() for shard in rank.shards):
            found[shard.identity].setdefault(f"{shard.values.offsets} {shard.values.shape}", shard)
        distinct: dict[frozenset[str], list[TrainedShard]] = {}
        for shards in (list(by_place.values()) for by_place in found.values()):
            distinct.setdefault(frozenset(shard.digest for shard in shards), shards)
        return list(distinct.values())

    @cached_property
    def steps_with_kinks(self) -> list[int]:
        """The steps whose gradients differ slightly, if so few do that rounding explains them."""
        steps = sorted({found.step for found in self.differences if found.is_slight})
        kinks = sum(rank.activations for rank in self.ranks.values()) // _ACTIVATIONS_PER_KINK
        return steps if len(steps) <= min(kinks, self.steps // _STEPS_PER_KINK) else []

    @cached_property
    def all_keys(self) -> Counter[int]:
        return Counter(key for step in list(self.samples) for key in self.keys(step).elements())

    def keys(self, step: int) -> Counter[int]:
        """Count each sample in a step's global batch."""
        return Counter(key for samples in self.batch(step) for key in samples.keys)

    def batch(self, step: int) -> Iterator[StepSamples]:
        """Yield the samples of each rank, but of only one of those that share a batch."""
        for rank, samples in self.samples[step].items():
            if rank == min(self.ranks[rank].model_ranks, default=rank):
                yield samples

    def unlike_partners(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield two ranks that compute one batch together, and have different samples for it."""
        for (first, own), (second, other) in itertools.combinations(self.samples[step].items(), 2):
            if second in self.ranks[first].model_ranks and own.keys != other.keys:
                yield first, second

    def repeats(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield two data-parallel ranks that have the same samples and loss."""
        for (first, own), (second, other) in itertools.combinations(self.samples[step].items(), 2):
            ranks = self.ranks[first]
            are_partners = second in ranks.data_ranks and second not in ranks.model_ranks
            is_same = (own.keys, own.losses) == (other.keys, other.losses)
            if are_partners and is_same and own.keys and not own.is_placeholder:
                yield first, second

    def draw_places(self, step: int) -> Iterator[str]:
        """Yield the lines that drew random numbers for a step, if certainly or in another too."""
        others = (ranks.values() for number, ranks in self.samples.items() if number != step)
        elsewhere = {place for ranks in others for samples in ranks for place in samples.draws}
        for samples in self.samples[step].values():
            yield from (p for p, certain in samples.draws.items() if certain or p in elsewhere)


def compare_training(
    run: TrainingRun, first: TrainingRun, accepted: Collection[str], explain_factor: ExplainFactor
) -> list[Finding]:
    """Return the first finding of each code that is not accepted, less the effects of others."""
    comparison, findings = _Comparison(run, first, explain_factor), dict[str, Finding]()
    for same in comparison.differences():
        if not (_follows_gradient(same[0]) and findings.keys() & _CHANGE_GRADIENTS):
            finding = comparison.explain(same)
            if finding.code not in accepted:
                findings.setdefault(finding.code, finding)
    return list(findings.values())


@dataclass
class _Comparison:
    """A later run, beside the first."""

    run: TrainingRun
    first: TrainingRun
    explain_factor: ExplainFactor

    def differences(self) -> Iterator[list[ParameterDifference]]:
        """Yield those of one step and kind together, causes before effects."""
        run = self.run
        # A gradient was computed before the rank took the first run's initial values over.
        restarts = {d.step for d in run.differences if d.kind == "start"}
        found = [d for d in run.differences if not (d.is_slight and run.steps_with_kinks)]
        # Ranks that have different optimizers may number their steps in another way, harmlessly.
        if all(d.kind == "timing" for d in found):
            found = []
        found = [d for d in found if not (d.step in restarts and _follows_gradient(d))]
        found = sorted([*found, *self._left_out(), *self._repeated_samples()], key=_place_in_order)
        return (list(same) for _, same in itertools.groupby(found, _place_in_order))

    def _left_out(self) -> Iterator[ParameterDifference]:
        paired = {position for rank in self.run.ranks.values() for position in rank.paired}
        for position, (shard, *_) in enumerate(self.first.parameters):
            if position not in paired and not shard.is_ignored:
                text = f"is trained {THERE}, and by no rank {HERE}"
                yield ParameterDifference(1, "left out", shard.name, text)

    def _repeated_samples(self) -> Iterator[ParameterDifference]:
        """Ranks that all train on the whole batch get the right gradient, and gain nothing."""
        for step in sorted(self.run.samples):
            for first, second in self.run.repeats(step):
                if self.run.keys(step) != self.first.keys(step):
                    text = (
                        f"ranks {first} and {second} train on the same samples {HERE}, so the "
                        "global batch has each of them more than once"
                    )
                    yield ParameterDifference(step, "samples", "", text)
                    return

    def explain(self, same: list[ParameterDifference]) -> Finding:
        worst = max(same, key=lambda difference: difference.relative_error)
        message, details = self._headline(worst), []
        if 0 < worst.relative_error < math.inf:
            details.append(f"That is {worst.relative_error:.2%} of its {worst.kind}.")
        others = sorted({difference.name for difference in same} - {worst.name})
        if others and f"parameter {worst.name}" in message:
            details.append(f"Others that differ: {abbreviate_list(others)}.")
        cause = None
        if _follows_gradient(worst):
            cause = self._common_factor(same) or self._split_batch(worst.step)
            if cause is None and (reasons := list(self._unfairness(worst.step))):
                return Finding(
                    UNFAIR,
                    f"the comparison is not fair, so this shows no bug: {reasons[0].text}",
                    details=f"The difference: {message}.",
                    cause="; ".join(reason.text for reason in reasons),
                    remedy="; ".join(reason.remedy for reason in reasons),
                    step=worst.step,
                )
        cause = cause or self._cause(worst, same)
        return cause.finding(_CODES[worst.kind], message, *details, step=worst.step)

    def _headline(self, found: ParameterDifference) -> str:
        run, first, text = self.run, self.first, self._filled(found.text)
        if found.kind == "count" and run.steps != first.steps:
            theirs = f"{first.steps} {first.label}"
            return f"the job takes {run.steps} optimizer steps {run.label}, and {theirs}"
        subjects = {"samples": "", "rate": "the learning rate "}
        subject = subjects.get(found.kind, f"parameter {found.name} ")
        when = {"end": "after the last step", "start": f"before step {found.step}"}
        return f"{when.get(found.kind, f'step {found.step}')}: {subject}{text}"

    def _filled(self, text: str) -> str:
        return text.replace(HERE, self.run.label).replace(THERE, self.first.label)

    def _cause(self, worst: ParameterDifference, same: list[ParameterDifference]) -> LikelyCause:
        if worst.settings:
            return LikelyCause(self._filled(worst.settings), "give both runs the same settings")
        if worst.kind == "rate":
            return self._cause_of_rate(worst.step, *worst.rates)
        if worst.kind != "gradient":
            return _CAUSES[worst.kind]
        if _replicas_differ({(found.shard, found.values) for found in same}):
            return LikelyCause(
                "ranks that hold the same parameter had different values as this step began, so "
                "code has changed it on some ranks only",
                "do whatever changes a parameter between steps on every rank alike",
            )
        if _replicas_differ({(found.shard, found.gradient) for found in same}):
            return LikelyCause(
                "ranks that hold the same parameter have different gradients, so these were not "
                "reduced, or were changed by each rank afterwards",
                "call the wrapper and not .module, leave no_sync before the last micro-batch, and "
                "all_reduce the gradient of any parameter that the wrapper does not cover",
            )
        return self._other_samples(worst.step) or _CAUSES["gradient"]

    def _cause_of_rate(self, step: int, ours: float, theirs: float) -> LikelyCause:
        ratio = self.run.world_size // self.first.world_size
        ahead = 1 + (step - 1) * ratio
        later = (s for rank in self.first.trace.ranks for s in rank.steps if s.number == ahead)
        if ahead > step and any(_is_about(ours, r) for s in later for r in s.learning_rates):
            return LikelyCause(
                f"the schedule advances {ratio} times as fast: it steps once for each rank, as "
                "one does that accelerate has prepared, or its length is from one rank's data",
                "multiply its length by the number of processes, or keep it out of prepare()",
            )
        if ratio > 1 and any(_is_about(ours, theirs * ratio**power) for power in (1, -1, 0.5)):
            return LikelyCause(
                "the rate, or the length of its warm-up, is scaled by the world size",
                "scale it by the global batch size, which is the same in both runs",
            )
        return _CAUSES["rate"]

    def _common_factor(self, same: list[ParameterDifference]) -> LikelyCause | None:
        """A gradient that is exactly a multiple of the right one is so whatever else is unfair."""
        factors = [found.factor for found in same]
        # Any single number is a multiple of any other.
        if None in factors or sum(found.elements for found in same) < 2:
            return None
        if _replicas_differ({(found.shard, found.gradient) for found in same}):
            return None
        shown = abbreviate_list(list(dict.fromkeys(f"{factor:.3g}" for factor in factors)))
        return self.explain_factor(factors) or LikelyCause(
            f"each gradient is the right one times a factor ({shown}), as when a rank clips by the "
            "norm of its own stage, shard or batch, or the loss is scaled by the wrong count",
            "clip after the reduction, by the norm of all ranks' parameters together; divide the "
            "loss by the global count of samples or tokens",
        )

    def _split_batch(self, step: int) -> LikelyCause | None:
        for first, second in self.run.unlike_partners(step):
            return LikelyCause(
                f"tensor-parallel ranks {first} and {second} were given different samples",
                "split the data by the rank in the mesh's data-parallel dimension",
            )
        return None

    def _unfairness(self, step: int) -> Iterator[LikelyCause]:
        both = run, first = self.run, self.first
        ours, theirs = (each.keys(step).total() for each in both)
        elements = {sum(samples.elements for samples in each.batch(step)) for each in both}
        # A later step alone may have a short or a padded batch, which is a fault.
        is_throughout = ours and theirs and (step == 1 or ours % theirs == 0)
        if is_throughout and ours != theirs and len(elements) > 1:
            yield LikelyCause(
                f"the global batch of step {step} has {ours} samples {run.label}, and {theirs} "
                f"{first.label}",
                "divide the batch size, or the accumulation, by the number of data-parallel ranks",
            )
        # Another order of the same samples repeats none more often.
        is_reordered = ours == theirs and self._other_samples(step)
        if is_reordered and max(run.all_keys.values()) <= max(first.all_keys.values()):
            yield LikelyCause(
                "the runs shuffle their samples in different orders, as when one rank has a "
                "RandomSampler and several have a DistributedSampler",
                "turn shuffling off for this check, use a DistributedSampler at every size, or "
                "compare only sizes above 1",
            )
        if place := next(run.draw_places(step), None):
            yield LikelyCause(
                f"the job trains on random numbers, such as dropout or noise ({place}), which "
                "fall on other samples when the batch is split",
                "turn dropout off for this check, and draw any noise for the global batch",
            )
        if norms := run.ranks[min(run.ranks)].batch_norms:
            yield LikelyCause(
                f"BatchNorm ({abbreviate_list(norms)}) takes its statistics from one rank's rows",
                "put BatchNorm in eval() mode, or use SyncBatchNorm",
            )

    def _other_samples(self, step: int) -> LikelyCause | None:
        """Hashes tell only if the runs have some in common; padding, for one, changes them all."""
        ours, theirs = self.run.keys(step), self.first.keys(step)
        if ours == theirs or self.first.all_keys.keys().isdisjoint(ours):
            return None
        return LikelyCause(
            f"the step trains on other samples: {ours.total()} {self.run.label} and "
            f"{theirs.total()} {self.first.label}, with {(ours & theirs).total()} in common",
            "shuffle with one seed on all ranks, give each rank every Nth sample of that order, "
            "and see that the last batch is neither padded nor dropped on its own",
        )


def _place_in_order(found: ParameterDifference) -> tuple[bool, int, int, bool]:
    """Another model comes first, even if the parameter that shows it is trained only later."""
    rank_of_kind = list(_CODES).index(found.kind)
    return _CODES[found.kind] != START, found.step, rank_of_kind, found.had_same_gradient


def _follows_gradient(found: ParameterDifference) -> bool:
    return found.kind in ("gradient", "update") and not found.had_same_gradient


def _replicas_differ(digests: set[tuple[str, str]]) -> bool:
    """Say whether a shard appears with two digests."""
    return len({shard for shard, _ in digests}) < len(digests)


def _is_about(rate: float, other: float) -> bool:
    """A schedule may compute in float32, which has seven digits."""
    return math.isclose(rate, other, rel_tol=1e-6)


_CAUSES = {
    "unpaired": LikelyCause(
        "the runs train different models, or this one is flattened, as by FSDP1",
        "build the same model in both, and shard it with fully_shard",
    ),
    "start": LikelyCause(
        "the model is not built from one seed, or it is initialized after it is sharded or cut "
        "into stages, or a rank does not get rank 0's weights",
        "seed, build the whole model, and only then distribute it; or load one checkpoint",
    ),
    "left out": LikelyCause(
        "no optimizer holds it, as when one is made before the model is sharded",
        "make the optimizer last, from the parameters of the wrapped model",
    ),
    "samples": LikelyCause(
        "the data is not split between the ranks",
        "use a DistributedSampler, or slice each batch by rank",
    ),
    "timing": LikelyCause(
        "the interval between an optimizer's steps depends on the world size",
        "count that interval in global steps",
    ),
    "rate": LikelyCause(
        "the schedule's length is reckoned from one rank's loader, it steps on some ranks or "
        "micro-batches only, or it follows a value that is not reduced over the ranks",
        "step it once for each optimizer step, on every rank, with the same values",
    ),
    "gradient": LikelyCause(
        "the mean of the ranks' losses may not be the whole batch's: the loss mixes rows, or "
        "divides by a count that differs by rank (tokens, a mask), or a collective in it "
        "passes no gradient back. Or each rank clips its own gradient, or has other samples",
        "gather rows with a differentiable collective, divide by the global count, and clip "
        "after the reduction",
    ),
    "update": LikelyCause(
        "its gradient does not explain that. The optimizer may work on a shard as if it were "
        "the whole (a norm, an orthogonalization), a gradient may be missing in one run, "
        "or other code changes the parameter between steps",
        "look at what touches this parameter besides its gradient",
    ),
    "count": LikelyCause(
        "the length of the run is reckoned from one rank's loader, or divided by "
        "the world size twice; or a last batch is dropped, or a step skipped",
        "count steps from the global batch and the whole data set",
    ),
    "end": LikelyCause(
        "code changes it after training, as by averaging or by loading the best checkpoint",
        "do that alike on every rank, and choose by a value that is reduced over the ranks",
    ),
}
