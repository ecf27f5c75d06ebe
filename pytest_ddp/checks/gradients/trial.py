"""One comparison of a newly built distributed model with a single process, and its verdict."""

import gc
import math
from contextlib import closing
from dataclasses import dataclass, replace

from pytest_ddp._common import linux
from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import Tolerance
from pytest_ddp._state.store import TensorStore
from pytest_ddp.checks.gradients import causes
from pytest_ddp.checks.gradients.inputs import CHECK, TrialInputs
from pytest_ddp.checks.gradients.mismatches import GradientMismatch, find_mismatches
from pytest_ddp.checks.gradients.model_under_test import LARGE_MODEL
from pytest_ddp.checks.gradients.reference_run import ReferenceRun, run_reference
from pytest_ddp.checks.gradients.replica_run import Precision, ReplicaStep, run_replica
from pytest_ddp.checks.support.failures import LikelyCause, failure

#: By parameter name, the largest absolute element of the reference's gradient.
_Peaks = dict[str, float]


@dataclass(frozen=True)
class Finding:
    """Gradients that differ."""

    error: AssertionError
    #: The gap is narrow enough for rounding in some dtype.
    may_be_rounding: bool
    names: list[str]


class Trial:
    """All ranks must create it and call its methods together."""

    def __init__(self, inputs: TrialInputs, precision: Precision | None = None) -> None:
        """Run both models. With `precision`, the weights are also changed slightly first."""
        __tracebackhide__ = True
        self._inputs, self._peers, self._precision = inputs, inputs.peers, precision
        with closing(TensorStore()) as store:
            self.replica = run_replica(inputs, store, perturbed=precision is not None)
            self.free_models()
            self._reference = run_reference(inputs, self.replica)
        self.free_models()
        self._dtypes = precision.dtypes if precision else self.replica.dtypes
        self._tolerances = {name: self._tolerance(name) for name in self._dtypes}

    def free_models(self) -> None:
        """Free the models that are no longer used. Their wrappers have cycles of references."""
        if sum(shape.numel() for shape in self.replica.shapes.values()) > LARGE_MODEL:
            gc.collect()
            linux.release_free_memory()

    def first_finding(self) -> Finding | None:
        """Return the first step's gap that is too wide. Raise for a fault that is not a gap."""
        __tracebackhide__ = True
        own = self._reference
        judged = [find_mismatches(pairs, self._tolerances) for pairs in own.steps]
        peaks = [{name: pair.gap.peaks[1] for name, pair in pairs.items()} for pairs in own.steps]
        gathered = self._peers.gather((own.unmatched, own.problem, judged, peaks))
        unmatched, problems, mismatches, all_peaks = zip(*gathered.values(), strict=True)
        if any(unmatched) and self.replica.is_flattened:
            raise TypeError(
                f"{CHECK} cannot compare the flat shards of FullyShardedDataParallel; let `wrap` "
                "use fully_shard or DDP"
            )
        _require_same_parameters(set().union(*unmatched))
        _require_alone(own, problems)
        for index in range(min(map(len, mismatches))):
            step_peaks = [of_rank[index] for of_rank in all_peaks]
            _require_usable_gradients(index + 1, step_peaks)
            by_rank = {rank: found[index] for rank, found in zip(gathered, mismatches, strict=True)}
            if found := [one for of_rank in by_rank.values() for one in of_rank]:
                error = self._failure(index, by_rank, step_peaks)
                names = list(dict.fromkeys(one.name for one in found))
                return Finding(error, all(one.may_be_rounding for one in found), names)
        self._require_whole_run()
        return None

    def _require_whole_run(self) -> None:
        """Fail for what was wrong with the distributed model, although its gradients matched."""
        __tracebackhide__ = True
        replica = self.replica
        if difference := replica.weight_difference:
            cause = causes.explain_started_apart(replica.parallelism)
            raise failure(f"the replicas differ before step 1: {difference}", cause)
        if len(replica.steps) < self._inputs.steps and (why := replica.steps[-1].disagreement):
            raise failure(f"at step {len(replica.steps)} the ranks' gradients differ", why)

    def _tolerance(self, name: str) -> Tolerance:
        tolerance, rtol = Tolerance.for_dtype(self._dtypes[name]), self._inputs.rtol
        return tolerance if rtol is None else replace(tolerance, relative=rtol)

    def _failure(
        self, index: int, by_rank: dict[int, list[GradientMismatch]], peaks: list[_Peaks]
    ) -> AssertionError:
        """Build the error for a step whose gradients differ, with the most certain cause."""
        step = self.replica.steps[index]
        mismatches = next(own for own in by_rank.values() if own)
        first = next((one for one in mismatches if one.missing), mismatches[0])
        ranks = [rank for rank, own in by_rank.items() if first.name in (one.name for one in own)]
        place = f"at step {index + 1} on {name_ranks(ranks)}"
        headline = f"{place}, the gradient of {first.name} {first.text}"
        details = self._details(first, mismatches, gradient_count=len(peaks[0]))
        if cause := step.disagreement or self._proven_cause(step, mismatches):
            return failure(headline, cause, *details)
        if reasons := self._reasons_for_unfairness(step, peaks):
            return _unfair_comparison(reasons, headline)
        if difference := self.replica.buffer_difference:
            remedy = "broadcast rank 0's buffers in `wrap`, or seed inside `make_model`"
            return failure(headline, LikelyCause(f"at the start, {difference}", remedy), *details)
        rescales = self._precision is not None and self._precision.rescales
        cause = causes.explain_rest(self.replica.parallelism, rescales=rescales)
        return failure(headline, cause, *details)

    def _details(
        self, first: GradientMismatch, mismatches: list[GradientMismatch], gradient_count: int
    ) -> list[str]:
        names = abbreviate_list([one.name for one in mismatches])
        lines = [
            f"{len(mismatches)} of {gradient_count} gradients differ from one process's: {names}."
        ]
        if math.isfinite(first.relative_error) and not first.missing:
            lines.append(
                f"The error is {100 * first.relative_error:.3g}% of that gradient; "
                f"{100 * self._tolerances[first.name].relative:.3g}% is allowed for "
                f"{tensors.dtype_name(self._dtypes[first.name])}."
            )
        if difference := self.replica.weight_difference:
            lines.append(f"The replicas also started apart: {difference}.")
        return lines

    def _proven_cause(
        self, step: ReplicaStep, mismatches: list[GradientMismatch]
    ) -> LikelyCause | None:
        """Look for a fault that BatchNorm, dropout and an uneven split could not account for."""
        if any(one.missing for one in mismatches) and not step.drew_random_numbers:
            return causes.explain_missing(mismatches)
        return causes.explain_common_factor(
            [one.factor for one in mismatches],
            element_count=sum(self.replica.shapes[one.name].numel() for one in mismatches),
            sizes=(len(self.replica.split.rows), self._peers.size),
            rtol=max(1e-3, *(self._tolerances[one.name].relative for one in mismatches)),
            parallelism=self.replica.parallelism,
            rescales=self._precision is not None and self._precision.rescales,
        )

    def _reasons_for_unfairness(self, step: ReplicaStep, peaks: list[_Peaks]) -> list[LikelyCause]:
        """List what would make the gradients differ even if the user's code were correct."""
        replica, reasons = self.replica, []
        sizes = [len(rows) for rows in replica.split.rows]
        if (norms := replica.batch_norms) and len(sizes) > 1:
            text = f"BatchNorm ({abbreviate_list(norms)}) takes its statistics from one rank's rows"
            reasons.append(LikelyCause(text, "put BatchNorm in eval() mode, or use SyncBatchNorm"))
        rtol = max(tolerance.relative for tolerance in self._tolerances.values())
        references_agree = all(_peaks_agree(peaks[0], own, rtol) for own in peaks)
        if step.drew_random_numbers:
            names = abbreviate_list(replica.dropouts)
            who = f"dropout ({names})" if names else "the code, like dropout,"
            text = f"{who} draws random numbers, which change when the batch is split"
            reasons.append(LikelyCause(text, "turn dropout off, and put any noise into the batch"))
        elif not references_agree and replica.buffer_difference is None:
            text = "the ranks compute different gradients even when each runs the whole batch alone"
            remedy = "put all data into `batch`, and ask torch.distributed for the rank"
            reasons.append(LikelyCause(text, remedy))
        if len(set(sizes)) > 1:
            text = (
                f"the split is uneven ({sum(sizes)} rows as {sizes}), and the reduction gives "
                "every rank the same weight however many rows it has"
            )
            remedy = f"use a batch whose size is a multiple of {len(sizes)}"
            reasons.append(LikelyCause(text, remedy))
        return reasons


def _require_same_parameters(unmatched: set[str]) -> None:
    """Fail unless the distributed model and the reference have the same names and shapes."""
    __tracebackhide__ = True
    if unmatched:
        listed = abbreviate_list(sorted(unmatched))
        raise failure(
            f"the model's parameters are not the same in a world of one rank: {listed}",
            LikelyCause(
                "`make_model` or `wrap` depends on the rank or the world size",
                "build the same model everywhere, and let `wrap` shard it as DTensors",
            ),
        )


def _require_alone(own: ReferenceRun, problems: tuple[str, ...]) -> None:
    """Fail if the reference could not run on some rank, or did not run alone."""
    __tracebackhide__ = True
    if problem := next(filter(None, problems), ""):
        raise failure(
            f"the code fails in a world of one rank: {problem}",
            LikelyCause(
                "the same code ran on several ranks, so it may use a world size, a rank or a "
                "distributed model that it stored earlier",
                "ask torch.distributed for the rank and the world size inside the function",
            ),
        ) from own.error


def _require_usable_gradients(step: int, peaks: list[_Peaks]) -> None:
    """Fail if the reference's gradients are not finite or all zero: any two such runs agree."""
    __tracebackhide__ = True
    if not_finite := [name for own in peaks for name in own if not math.isfinite(own[name])]:
        raise failure(
            f"at step {step} the gradient of {not_finite[0]} is NaN or infinite even in one "
            "process, so nothing can be compared",
            LikelyCause(
                "the fault is in the loss or in its scaling, and not in the use of several ranks",
                "make the gradient finite in one process first",
            ),
        )
    if step == 1 and not any(peak for own in peaks for peak in own.values()):
        raise failure(
            "the loss gives no parameter a gradient, even in one process",
            causes.explain_no_gradient(),
        )


def _unfair_comparison(reasons: list[LikelyCause], observation: str) -> AssertionError:
    """Build the error for gradients that differ for reasons which are no fault of the code."""
    texts, remedies = [one.text for one in reasons], [one.remedy for one in reasons]
    return failure(
        f"the comparison with one process is not fair, so this shows no bug: {texts[0]}",
        LikelyCause("; ".join(texts), "; ".join(remedies)),
        f"The difference: {observation}.",
    )


def _peaks_agree(one: _Peaks, other: _Peaks, rtol: float) -> bool:
    """Tell whether the references on two ranks computed roughly the same gradients."""
    allowed = 10 * rtol * max(one.values(), default=0.0)
    return all(abs(peak - other.get(name, 0.0)) <= allowed for name, peak in one.items())
