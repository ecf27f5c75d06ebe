"""Judging whether a later run of a job has trained as the first run did.

The ranks have compared the tensors, and reported each `ParameterDifference`. This rule adds what
only all ranks together can show, finds the first difference of each kind, and names its cause.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._protocol.jobs import (
    HERE,
    THERE,
    ParameterDifference,
    Replay,
)
from pytest_ddp._rules import fairness
from pytest_ddp._rules.training_runs import TrainingRun
from pytest_ddp.trace import Finding
from pytest_ddp.trace.finding import LikelyCause

START, SAMPLES, STEPS = "wrong-start", "same-samples", "wrong-steps"
RATES, GRADIENTS, UPDATES = "wrong-learning-rate", "wrong-gradient", "wrong-update"
BUFFERS, UNFAIR = "wrong-buffer", "unfair-comparison"
#: Each kind of difference with its code, in the order in which they can arise within a step.
_CODES = {
    "unpaired": START, "start": START, "left out": START, "samples": SAMPLES, "timing": STEPS,
    "rate": RATES, "setting": UPDATES, "buffer": BUFFERS, "gradient": GRADIENTS,
    "update": UPDATES, "count": STEPS, "end": UPDATES,
}  # fmt: skip
#: After any of these, it is no news that a gradient differs.
_CHANGE_GRADIENTS = {START, SAMPLES, STEPS, GRADIENTS, UNFAIR}
#: A schedule may compute in float32, which has seven digits.
_SETTING_RTOL = 1e-6

#: Given each gradient's factor, it names their cause if they are a power of a number of ranks.
ExplainFactor = Callable[[Sequence[float | None]], LikelyCause | None]


def compare_training(
    run: TrainingRun,
    first: TrainingRun,
    is_accepted: Callable[[str], bool],
    explain_factor: ExplainFactor,
    replay: Replay | None = None,
) -> list[Finding]:
    """Return the first finding of each code that is not accepted, less the effects of others."""
    comparison, findings = _Comparison(run, first, explain_factor, replay), dict[str, Finding]()
    for same in comparison.differences():
        causes = _CHANGE_GRADIENTS - {GRADIENTS} if same[0].kind == "buffer" else _CHANGE_GRADIENTS
        may_follow = _follows_gradient(same[0]) or same[0].kind == "buffer"
        errors = {code for code, finding in findings.items() if finding.severity == "error"}
        is_an_effect = bool(may_follow and errors & causes)
        is_an_effect |= RATES in findings and comparison.is_scheduled(same[0])
        if not (is_an_effect or (same[0].kind == "update" and comparison.settings)):
            finding = comparison.explain(same)
            is_graver = finding.severity == "error" and finding.code not in errors
            if not is_accepted(finding.code) and (is_graver or finding.code not in findings):
                findings[finding.code] = finding
    masks = fairness.tensor_parallel_dropout(run, first)
    return [*findings.values(), *(finding for finding in masks if not is_accepted(finding.code))]


@dataclass
class _Comparison:
    """A later run, beside the first."""

    run: TrainingRun
    first: TrainingRun
    explain_factor: ExplainFactor
    replay: Replay | None

    def differences(self) -> Iterator[list[ParameterDifference]]:
        """Yield those of one step and kind together, causes before effects."""
        run = self.run
        # A gradient was computed before the rank took the first run's initial values over.
        restarts = {d.step for d in run.differences if d.kind == "start"}
        found = run.differences
        # Ranks that have different optimizers may number their steps in another way, harmlessly.
        if all(d.kind == "timing" for d in found):
            found = []
        found = [d for d in found if not (d.step in restarts and _follows_gradient(d))]
        found += [*self._left_out(), *self._repeated_samples(), *self.settings]
        found.sort(key=_place_in_order)
        return (list(same) for _, same in itertools.groupby(found, _place_in_order))

    def _left_out(self) -> Iterator[ParameterDifference]:
        paired = {position for rank in self.run.ranks.values() for position in rank.paired}
        for position, (shard, *_) in enumerate(self.first.parameters):
            if position not in paired and not shard.is_ignored:
                text = f"is trained {THERE}, and by no rank {HERE}"
                yield ParameterDifference(1, "left out", shard.name, text)

    def _repeated_samples(self) -> Iterator[ParameterDifference]:
        """Ranks that all train on the whole batch get the right gradient, and gain nothing."""
        # A replay gives the first run the same repeats. Chance does not, in every step.
        is_replayed = self.replay is not None and self.replay.joins_rows
        is_always = is_replayed and all(any(self.run.repeats(n)) for n in list(self.run.samples))
        for step in sorted(self.run.samples):
            for first, second in self.run.repeats(step):
                if is_always or self.run.keys(step) != self.first.keys(step):
                    text = (
                        f"ranks {first} and {second} train on the same samples {HERE}, so the "
                        "global batch has each of them more than once"
                    )
                    yield ParameterDifference(step, "samples", "", text)
                    return

    @cached_property
    def settings(self) -> list[ParameterDifference]:
        """The first setting of an optimizer that both runs have, with other values."""
        for step in sorted(self.run.samples.keys() & self.first.samples.keys()):
            ours, theirs = (_settings(each, step) for each in (self.run, self.first))
            for name in (name for name in ours if name in theirs):
                if not (_has_all(ours[name], theirs[name]) and _has_all(theirs[name], ours[name])):
                    one, other = (", ".join(map(str, own[name])) for own in (ours, theirs))
                    text = f"the optimizer's {name} is {one} {HERE}, and {other} {THERE}"
                    return [ParameterDifference(step, "setting", name, text)]
        return []

    def is_scheduled(self, found: ParameterDifference) -> bool:
        """Say whether it is in a setting that changes over time, as OneCycleLR's momentum does."""
        steps = list(self.first.samples) if found.kind == "setting" else []
        return len({str(_settings(self.first, step).get(found.name)) for step in steps}) > 1

    def explain(self, same: list[ParameterDifference]) -> Finding:
        worst = max(same, key=lambda difference: difference.relative_error)
        message, details = self._headline(worst), []
        if 0 < worst.relative_error < math.inf:
            details.append(f"That is {worst.relative_error:.2%} of its {worst.kind}.")
        others = sorted({difference.name for difference in same} - {worst.name})
        if others and f" {worst.name} " in message:
            details.append(f"Others that differ: {abbreviate_list(others)}.")
        cause = self._plain_fault(worst, same) if _follows_gradient(worst) else None
        if cause is None and (_follows_gradient(worst) or worst.kind == "buffer"):
            for place, reason in self._unfairness(worst.step):
                text = f"the comparison is not fair from step {worst.step} on, in the gradients"
                details = [f"The difference: {message}.", "All else is still compared."]
                return reason.finding(UNFAIR, text, *details, where=place, step=worst.step)
        cause = cause or self._cause(worst, same)
        return cause.finding(_CODES[worst.kind], message, *details, step=worst.step)

    def _plain_fault(
        self, worst: ParameterDifference, same: list[ParameterDifference]
    ) -> LikelyCause | None:
        """Return a cause whose evidence holds whatever else is unfair."""
        if cause := self._split_batch(worst.step):
            return cause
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
        place = fairness.different_shuffles(self.run, self.first)
        if place and (samples := self._other_samples(worst.step)):
            text = f"{samples.text}. The ranks shuffle the data differently, at {place}"
            return LikelyCause(text, samples.remedy)
        return self._evened_out(worst.step) or self._common_factor(same)

    def _evened_out(self, step: int) -> LikelyCause | None:
        """Find the few samples that a sampler adds or drops, to give all ranks equally many."""
        ours, theirs = self.run.keys(step), self.first.keys(step)
        more, fewer = (ours - theirs).total(), (theirs - ours).total()
        is_few = 0 < more + fewer < len(self.run.shares) and not (more and fewer)
        sizes = {len(samples.keys) for samples in self.run.batch(step)}
        is_in_part = theirs.total() % len(self.run.shares) != 0
        # Earlier steps have agreed. A first step is an epoch's last only if no new samples follow.
        is_last = step > 1 or self.first.keys(2).keys() <= theirs.keys()
        if not (is_few and is_in_part and is_last and len(sizes) == 1):
            return None
        return LikelyCause(
            f"the step has {ours.total()} samples {self.run.label}, and {theirs.total()} "
            f"{self.first.label}: the last batch is {'padded' if more else 'cut'} so that the "
            "ranks have equally many, as a DistributedSampler does",
            "give the data set a length that the world size divides, or drop the last batch",
            "warning",
        )

    def _headline(self, found: ParameterDifference) -> str:
        run, first, text = self.run, self.first, self._filled(found.text)
        if found.kind == "count" and run.steps != first.steps:
            theirs = f"{first.steps} {first.label}"
            return f"the job takes {run.steps} optimizer steps {run.label}, and {theirs}"
        subjects = {"samples": "", "setting": "", "rate": "the learning rate "}
        subjects["buffer"] = f"buffer {found.name} "
        subject = subjects.get(found.kind, f"parameter {found.name} ")
        when = {"end": "after the last step", "start": f"before step {found.step}"}
        return f"{when.get(found.kind, f'step {found.step}')}: {subject}{text}"

    def _filled(self, text: str) -> str:
        return text.replace(HERE, self.run.label).replace(THERE, self.first.label)

    def _cause(self, worst: ParameterDifference, same: list[ParameterDifference]) -> LikelyCause:
        if worst.kind == "rate":
            return self._cause_of_rate(worst.step, *worst.rates)
        if worst.kind == "buffer" and _replicas_differ({(d.shard, d.values) for d in same}):
            return LikelyCause(
                "the ranks have different values in it, so each updates the buffer from its own "
                "batch; DDP then keeps rank 0's",
                "all_reduce what goes into the buffer first",
            )
        if worst.kind != "gradient":
            return _CAUSES[worst.kind]
        return self._other_samples(worst.step) or self._gather(worst.step) or _CAUSES["gradient"]

    def _gather(self, step: int, effect: str = "") -> LikelyCause | None:
        for place in filter(None, (own.gathered_at for own in self.run.samples[step].values())):
            return LikelyCause(
                f"{effect}the all_gather at {place} comes before the loss, and no collective takes "
                "a gradient back through it, so each rank has only its own rows' part of that",
                "gather with torch.distributed.nn.functional.all_gather, which is differentiable",
            )
        return None

    def _cause_of_rate(self, step: int, ours: float, theirs: float) -> LikelyCause:
        if self._count_rates(step) > self._count_rates(step - 1) == 1:
            return LikelyCause(
                "the ranks' rates were equal until this step, and now differ: the schedule follows "
                "a value that is not reduced over the ranks, or it steps on some ranks only",
                "all_reduce the value that it is given, and step it on every rank",
            )
        ratio = self.run.world_size // self.first.world_size
        ahead = 1 + (step - 1) * ratio
        later = (s for rank in self.first.trace.ranks for s in rank.steps if s.number == ahead)
        if ahead > step and any(_is_about(ours, r) for s in later for r in s.learning_rates):
            return LikelyCause(
                f"the schedule advances {ratio} times as fast: it steps once for each rank, as "
                "one does that accelerate has prepared, or its length is from one rank's data",
                "multiply its length by the number of processes, or keep it out of prepare()",
            )
        later = (s for rank in self.run.trace.ranks for s in rank.steps if s.number == ahead)
        if ahead > step and any(_is_about(theirs, r) for s in later for r in s.learning_rates):
            return LikelyCause(
                f"the schedule takes {ratio} times as many steps, as when its length is counted "
                "from all the data, and the batch size of one rank",
                "take its length from the loader once that is sharded, or from the global batch",
            )
        if ratio > 1 and any(_is_about(ours, theirs * ratio**power) for power in (1, -1, 0.5)):
            return LikelyCause(
                "the rate, or the length of its warm-up, is scaled by the world size",
                "scale it by the global batch size, which is the same in both runs",
            )
        return self._other_length() or _CAUSES["rate"]

    def _other_length(self) -> LikelyCause | None:
        ours, theirs = (
            {name: count for rank in run.ranks.values() for name, count in rank.schedule.items()}
            for run in (self.run, self.first)
        )
        for name in (name for name in ours if ours[name] != theirs.get(name, ours[name])):
            return LikelyCause(
                f"the schedule's {name} is {ours[name]} {self.run.label}, and {theirs[name]} "
                f"{self.first.label}",
                "count it in optimizer steps: from the loader once that is sharded, or from the "
                "global batch",
            )
        return None

    def _count_rates(self, step: int) -> int:
        """Count the distinct lists of learning rates that the ranks have in this step."""
        steps = (s for rank in self.run.trace.ranks for s in rank.steps if s.number == step)
        return len({tuple(s.learning_rates) for s in steps})

    def _common_factor(self, same: list[ParameterDifference]) -> LikelyCause | None:
        """A gradient that is exactly a multiple of the right one is so whatever else is unfair."""
        factors = [found.factor for found in same]
        # Any single number is a multiple of any other.
        if None in factors or sum(found.elements for found in same) < 2:
            return None
        ratio = len(self.run.shares) / len(self.first.shares)
        # Parameters that come after the gather, such as a temperature, get their whole gradient.
        is_share = all(math.isclose((factor or 0) * ratio, 1, rel_tol=1e-2) for factor in factors)
        if is_share and (cause := self._gather(same[0].step, f"it is {ratio:g} times too small: ")):
            return cause
        shown = abbreviate_list(list(dict.fromkeys(f"{factor:.3g}" for factor in factors)))
        return self.explain_factor(factors) or LikelyCause(
            f"each gradient is the right one times a factor ({shown})",
            "look for a loss that is divided by another count than the global one of samples or "
            "tokens, and for a rank that clips by the norm of its own stage, shard or batch",
        )

    def _split_batch(self, step: int) -> LikelyCause | None:
        for first, second in self.run.unlike_partners(step):
            return LikelyCause(
                f"tensor-parallel ranks {first} and {second} were given different samples",
                "split the data by the rank in the mesh's data-parallel dimension",
            )
        return None

    def _unfairness(self, step: int) -> Iterator[tuple[str, LikelyCause]]:
        """Yield each reason after its line, if it has one."""
        both = run, first = self.run, self.first
        ours, theirs = (each.keys(step).total() for each in both)
        elements = {sum(samples.elements for samples in each.batch(step)) for each in both}
        # A later step alone may have a short or a padded batch, which is a fault.
        is_throughout = ours and theirs and (step == 1 or ours % theirs == 0)
        if is_throughout and ours != theirs and len(elements) > 1:
            text = (
                f"the global batch of step {step} has {ours} samples {run.label}, and {theirs} "
                f"{first.label}"
            )
            remedy = (
                "divide the batch size, or the accumulation, by the number of data-parallel ranks; "
                "a Job's arguments may have {8/world_size} in them"
            )
            yield "", LikelyCause(text, remedy)
        yield from fairness.unreplayed_draws(run, first, step, self.replay)
        # Another order of the same samples repeats none more often.
        moved = (run.keys(step) - first.keys(step)).keys() & first.all_keys.keys()
        is_reordered = ours == theirs and moved
        if is_reordered and max(run.all_keys.values()) <= max(first.all_keys.values()):
            text = "the runs take their samples in different orders"
            yield "", LikelyCause(text, "use one sampler at every size, or compare sizes above 1")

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
    return math.isclose(rate, other, rel_tol=_SETTING_RTOL)


def _settings(run: TrainingRun, step: int) -> dict[str, list[float]]:
    """Return the values that each setting has in any group on any rank."""
    found: defaultdict[str, set[float]] = defaultdict(set)
    for samples in run.samples[step].values():
        for name, values in samples.settings.items():
            found[name].update(value for value in values if not math.isnan(value))
    return {name: sorted(values) for name, values in found.items()}


def _has_all(values: list[float], wanted: list[float]) -> bool:
    return all(any(_is_about(value, one) for value in values) for one in wanted)


_CAUSES = {
    "unpaired": LikelyCause(
        "the runs train different models, or this one is flattened by hand",
        "build the same model in both",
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
        "the schedule's length depends on the world size, it steps on some ranks or micro-batches "
        "only, or it follows a value that is not reduced over the ranks",
        "give it the number of optimizer steps that the job takes as its length, and step it once "
        "for each, on every rank, with the same values",
    ),
    "setting": LikelyCause("", "reckon it from the global batch, and not from the world size"),
    "buffer": LikelyCause(
        "",
        "look for a sum over the ranks where a mean is meant, and for an update in each "
        "micro-batch; if it is meant to differ, name it in ignore=",
    ),
    "gradient": LikelyCause(
        "",
        "look for a loss that mixes rows or divides by a count that differs by rank (tokens, a "
        "mask), and for a rank that clips its own gradient",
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
