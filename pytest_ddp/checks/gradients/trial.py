"""Training a replica and a single-process reference side by side, and comparing each step.

Each rank holds two models: its replica, and a reference that lives in a world of one rank. Before
every step the reference takes the replica's weights, so rounding errors cannot grow from step to
step, and the tolerance can be tight.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import abbreviate_list, first_line, name_ranks
from pytest_ddp.checks.gradients import causes
from pytest_ddp.checks.gradients.mismatches import GradientMismatch, Gradients, find_mismatches
from pytest_ddp.checks.gradients.model_under_test import Loss, ModelUnderTest
from pytest_ddp.checks.gradients.tolerance import Tolerance
from pytest_ddp.checks.replicas.comparison import RankComparison, RankDifference
from pytest_ddp.checks.single_rank_world import single_rank_world
from pytest_ddp.checks.support import batches, tensors
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.gaps import to_double
from pytest_ddp.checks.support.name_patterns import matches_any, without_ignored
from pytest_ddp.checks.support.peers import Peers
from pytest_ddp.checks.support.state_entries import state_entries

#: The most that a step moves any weight.
_MAX_UPDATE = 0.01
#: The fraction by which the second trial changes each initial weight.
_PERTURBATION = 0.01

#: By parameter name, the largest absolute element of the reference's gradient.
_Peaks = dict[str, float]


class NeedsSecondTrial(Exception):
    """The gradients differ in a first trial, which does not know the dtypes in use."""

    def __init__(self, definite_failure: AssertionError | None) -> None:
        #: The failure, if the gap is too wide to be rounding in any dtype.
        self.definite_failure = definite_failure


@dataclass(frozen=True)
class TrialInputs:
    """The arguments of `assert_matches_single_process`, with a batch that all ranks share."""

    peers: Peers
    make_model: Callable[[], nn.Module]
    wrap: Callable[[Any], Any]
    loss: Loss
    reference_loss: Loss
    batch: Any
    ignore: tuple[str, ...]
    rtol: float | None

    @property
    def rows_by_rank(self) -> list[range]:
        return batches.split_rows(batches.row_counts(self.batch)[0], self.peers.size)

    def own_batch(self) -> Any:
        """Return a new copy of this rank's rows."""
        rows = self.rows_by_rank[self.peers.rank]
        return batches.copy_rows(self.batch, rows.start, rows.stop)

    def whole_batch(self) -> Any:
        """Return a new copy of all rows."""
        return batches.copy_rows(self.batch, 0, self.rows_by_rank[-1].stop)


class Trial:
    """One comparison, on newly built models. All ranks must create and run it together."""

    def __init__(self, inputs: TrialInputs, dtypes_used: set[torch.dtype] | None = None) -> None:
        """`dtypes_used`, all that the code computes in, makes this a second and final trial."""
        __tracebackhide__ = True
        self._inputs, self._peers = inputs, inputs.peers
        self._is_final = dtypes_used is not None
        random_state = RandomState.now()
        self._replica = ModelUnderTest.build(inputs.make_model, inputs.wrap)
        with _as_single_process(random_state):
            self._reference = ModelUnderTest.build(inputs.make_model, inputs.wrap)
        self._require_same_parameters()
        self._initial_weight_difference = self._equalize_weights()
        buffers = state_entries(self._replica.module, ["buffer"])
        self._initial_buffer_difference = RankComparison(self._peers, buffers).first_difference()
        self._reference.copy_buffers_from(self._replica)
        self._dtypes = {p.dtype for p in self._replica.parameters.values() if p.requires_grad}
        self._dtypes |= dtypes_used or set()
        self._tolerance = Tolerance.for_dtypes(self._dtypes)
        if inputs.rtol is not None:
            self._tolerance = replace(self._tolerance, relative=inputs.rtol)
        self._drew_random_numbers = False
        if self._is_final:
            self._replica.perturb_weights(_PERTURBATION)

    def run(self, steps: int) -> None:
        """Raise AssertionError on a fault, or `NeedsSecondTrial` if a first trial finds a gap."""
        __tracebackhide__ = True
        for step in range(1, steps + 1):
            self._step(step)
        if difference := self._initial_weight_difference:
            raise failure(f"the replicas differ before step 1: {difference}", causes.STARTED_APART)

    def _step(self, step: int) -> None:
        __tracebackhide__ = True
        own_sizes = self._run_both_backward_passes()
        actual, expected = self._replica.gradients(), self._reference.gradients()
        ignore = self._inputs.ignore
        expected = {name: one for name, one in expected.items() if not matches_any(name, ignore)}
        gathered = self._peers.gather((own_sizes, _peaks(expected))).values()
        sizes, peaks = [own for own, _ in gathered], [own for _, own in gathered]
        _require_usable_gradients(step, peaks)
        unreduced_sizes = {name: max(own.get(name, 0) for own in sizes) for name in expected}
        own_mismatches = find_mismatches(actual, expected, unreduced_sizes, self._tolerance)
        mismatches = self._peers.gather(own_mismatches)
        if any(mismatches.values()):
            error = self._failure(step, mismatches, peaks)
            if self._is_final:
                raise error
            may_be_rounding = all(one.may_be_rounding for own in mismatches.values() for one in own)
            raise NeedsSecondTrial(None if may_be_rounding else error)
        self._replica.sgd_step(_MAX_UPDATE / max(_MAX_UPDATE, *peaks[0].values()))

    def _run_both_backward_passes(self) -> dict[str, float]:
        """Compute both models' gradients. Return the sizes of the replica's, before reduction."""
        __tracebackhide__ = True
        inputs, random_state = self._inputs, RandomState.now()
        self._reference.copy_weights_from(self._replica)
        with self._replica.measuring_unreduced_gradients() as sizes:
            self._replica.backward(inputs.loss, inputs.own_batch())
        self._drew_random_numbers = RandomState.now() != random_state
        with _as_single_process(random_state):
            self._reference.backward(inputs.reference_loss, inputs.whole_batch())
        return sizes

    def _failure(
        self, step: int, by_rank: dict[int, list[GradientMismatch]], peaks: list[_Peaks]
    ) -> AssertionError:
        """Build the error for a step whose gradients differ, with the most certain cause."""
        __tracebackhide__ = True
        mismatches = next(own for own in by_rank.values() if own)
        first = next((one for one in mismatches if one.missing), mismatches[0])
        ranks = [rank for rank, own in by_rank.items() if first.name in (one.name for one in own)]
        headline = (
            f"at step {step} on {name_ranks(ranks)}, the gradient of {first.name} {first.text}"
        )
        details = self._details(first, mismatches, gradient_count=len(peaks[0]))
        if cause := self._proven_cause(mismatches):
            return failure(headline, cause, *details)
        if reasons := self._reasons_for_unfairness(peaks):
            return _unfair_comparison(reasons, headline)
        if difference := self._initial_buffer_difference:
            remedy = "let DDP broadcast the buffers, or seed inside `make_model`"
            return failure(headline, LikelyCause(f"at the start, {difference}", remedy), *details)
        return failure(headline, causes.LOSS_DOES_NOT_AVERAGE, *details)

    def _details(
        self, first: GradientMismatch, mismatches: list[GradientMismatch], gradient_count: int
    ) -> list[str]:
        names = abbreviate_list([one.name for one in mismatches])
        lines = [
            f"{len(mismatches)} of {gradient_count} gradients differ from one process's: {names}."
        ]
        if math.isfinite(first.relative_error):
            least_precise = max(self._dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            lines.append(
                f"The error is {100 * first.relative_error:.3g}% of that gradient; "
                f"{100 * self._tolerance.relative:.3g}% is allowed for "
                f"{tensors.dtype_name(least_precise)}."
            )
        if self._initial_weight_difference:
            lines.append(f"The replicas also started apart: {self._initial_weight_difference}.")
        return lines

    def _proven_cause(self, mismatches: list[GradientMismatch]) -> LikelyCause | None:
        """Look for a fault that BatchNorm, dropout and an uneven split could not account for."""
        __tracebackhide__ = True
        replica, rtol = self._replica, self._tolerance.relative
        entries = [*replica.parameter_entries(), *replica.gradient_entries()]
        entries = without_ignored(entries, self._inputs.ignore)
        comparison = RankComparison(self._peers, entries, rtol=rtol)
        if difference := comparison.first_difference("gradient"):
            cause = comparison.explain_gradients(difference)
            return LikelyCause(f"{cause.text}. Between the ranks, {difference}", cause.remedy)
        is_random = self._any_rank_drew_random_numbers()
        if any(one.missing for one in mismatches) and not is_random:
            return causes.explain_missing(mismatches)
        elements = sum(replica.parameters[one.name].numel() for one in mismatches)
        return causes.explain_common_factor(mismatches, elements, self._peers.size, max(1e-3, rtol))

    def _reasons_for_unfairness(self, peaks: list[_Peaks]) -> list[LikelyCause]:
        """List what would make the gradients differ even if the user's code were correct."""
        __tracebackhide__ = True
        reasons = []
        if norms := self._replica.unsynced_batch_norms():
            text = f"BatchNorm ({abbreviate_list(norms)}) takes its statistics from one rank's rows"
            reasons.append(LikelyCause(text, "put BatchNorm in eval() mode, or use SyncBatchNorm"))
        references_agree = all(_peaks_agree(peaks[0], own, self._tolerance) for own in peaks)
        if self._any_rank_drew_random_numbers():
            names = abbreviate_list(self._replica.active_dropouts())
            who = f"dropout ({names})" if names else "the code, like dropout,"
            text = f"{who} draws random numbers, which change when the batch is split"
            reasons.append(LikelyCause(text, "turn dropout off, and put any noise into the batch"))
        elif not references_agree and self._initial_buffer_difference is None:
            text = "the ranks compute different gradients even when each runs the whole batch alone"
            remedy = "put all data into `batch`, and ask torch.distributed for the rank"
            reasons.append(LikelyCause(text, remedy))
        sizes = [len(rows) for rows in self._inputs.rows_by_rank]
        if len(set(sizes)) > 1:
            text = (
                f"the split is uneven ({sum(sizes)} rows as {sizes}), and the reduction gives "
                "every rank the same weight however many rows it has"
            )
            remedy = f"use a batch whose size is a multiple of {len(sizes)}"
            reasons.append(LikelyCause(text, remedy))
        return reasons

    def _any_rank_drew_random_numbers(self) -> bool:
        __tracebackhide__ = True
        return any(self._peers.gather(self._drew_random_numbers).values())

    def _require_same_parameters(self) -> None:
        """Fail unless the replica and the reference have the same names and shapes."""
        __tracebackhide__ = True
        in_replica, in_reference = (
            {f"{name} {list(one.shape)}" for name, one in model.parameters.items()}
            for model in (self._replica, self._reference)
        )
        if unmatched := set().union(*self._peers.gather(in_replica ^ in_reference).values()):
            listed = abbreviate_list(sorted(unmatched))
            raise failure(
                f"the model's parameters are not the same in a world of one rank: {listed}",
                LikelyCause(
                    "`make_model` or `wrap` depends on the rank or the world size",
                    "build the same model everywhere, and shard it with fully_shard",
                ),
            )

    def _equalize_weights(self) -> RankDifference | None:
        """Give every replica rank 0's weights, and return how they differed before, if they did."""
        __tracebackhide__ = True
        entries = without_ignored(self._replica.parameter_entries(), self._inputs.ignore)
        difference = RankComparison(self._peers, entries).first_difference()
        if difference:
            for entry in entries:
                tensors.assign(entry.value, self._peers.broadcast(tensors.full_copy(entry.value)))
        return difference


@contextmanager
def _as_single_process(random_state: RandomState) -> Iterator[None]:
    """Run the block in a world of one rank, with the random generators set to `random_state`.

    So the reference draws the numbers that the replica has just drawn.
    """
    __tracebackhide__ = True
    current = RandomState.now()
    random_state.restore()
    try:
        with single_rank_world():
            yield
    except Exception as error:
        raise failure(
            f"the code fails in a world of one rank: {first_line(repr(error), 200)}",
            LikelyCause(
                "the same code ran on several ranks, so it may use a world size, a rank or a "
                "process group that it stored earlier",
                "ask torch.distributed for the rank and the world size inside the function",
            ),
        ) from error
    finally:
        current.restore()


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
            LikelyCause(
                "a missing gradient: the loss is constant, or cut off from the model",
                "plain collectives, detach() and no_grad() cut the graph; in a loss, use the "
                "collectives of torch.distributed.nn.functional",
            ),
        )


def _unfair_comparison(reasons: list[LikelyCause], observation: str) -> AssertionError:
    """Build the error for gradients that differ for reasons which are no fault of the code."""
    texts, remedies = [one.text for one in reasons], [one.remedy for one in reasons]
    return failure(
        f"the comparison with one process is not fair, so this shows no bug: {texts[0]}",
        LikelyCause("; ".join(texts), "; ".join(remedies)),
        f"The difference: {observation}.",
    )


def _peaks(gradients: Gradients) -> _Peaks:
    return {
        name: float(to_double(one).abs().max())
        for name, one in gradients.items()
        if one is not None and one.numel()
    }


def _peaks_agree(one: _Peaks, other: _Peaks, tolerance: Tolerance) -> bool:
    """Tell whether the references on two ranks computed roughly the same gradients."""
    allowed = 10 * tolerance.relative * max(one.values(), default=0.0)
    return all(abs(peak - other.get(name, 0.0)) <= allowed for name, peak in one.items())
