"""Whether training on several ranks gives the gradients of training on one.

Each rank holds two models: its replica, and a reference that lives in a world of one rank. Before
every step the reference takes the replica's weights, so rounding errors cannot grow from step to
step, and the tolerance can be tight.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._common.arguments import require_count, require_function, require_tolerance
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import abbreviate_list, first_line, name_ranks
from pytest_ddp._compat.torch.precision import dtypes_used
from pytest_ddp.checks.gradients import mismatches as mismatch
from pytest_ddp.checks.gradients.mismatches import Gradients, Mismatch, Tolerance
from pytest_ddp.checks.gradients.model_under_test import Loss, Trainee
from pytest_ddp.checks.replicas.comparison import RankComparison, RankDifference
from pytest_ddp.checks.single_rank_world import world_of_one
from pytest_ddp.checks.support import batches, tensors
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.gaps import rms, to_double
from pytest_ddp.checks.support.name_patterns import as_patterns, matches_any, without_ignored
from pytest_ddp.checks.support.peers import Peers
from pytest_ddp.checks.support.state_entries import (
    state_entries,
)

_CHECK = "assert_matches_single_process"
#: How far a step moves the weight with the largest gradient.
_STRIDE = 0.01
_STARTS_APART = LikelyCause(
    "nothing made the replicas equal at the start; each rank has its own random seed",
    "broadcast rank 0's parameters in `wrap`, as DDP does, or seed inside `make_model`",
)


def assert_matches_single_process(
    make_model: Callable[[], nn.Module],
    loss: Callable[[Any, Any], Any],
    batch: Any,
    *,
    wrap: Callable[[Any], Any] = DistributedDataParallel,
    steps: int = 3,
    reference: Callable[[Any, Any], Any] | None = None,
    ignore: str | Iterable[str] = (),
    rtol: float | None = None,
) -> None:
    """Fail unless `batch`, split over the ranks, gives the gradients that it gives one rank.

    Every rank must call it; rank 0's `batch` counts, and is split along dim 0. The model is
    `wrap(make_model())`. `loss(model, batch)` returns a scalar, and may use collectives and run
    backward passes of its own. The same code, or `reference` in place of `loss`, then runs on the
    whole batch while torch.distributed reports a world of one rank. `ignore` takes patterns of
    parameter names, and `rtol` replaces the tolerance that suits the dtypes in use.
    """
    __tracebackhide__ = True
    peers = Peers.of(_CHECK)
    require_function(f"{_CHECK}: make_model", make_model)
    require_function(f"{_CHECK}: wrap", wrap)
    require_count(f"{_CHECK}: steps", steps)
    require_tolerance(f"{_CHECK}: rtol", rtol)
    batch = _common_batch(peers, batch)
    plan = _Plan(peers, make_model, wrap, loss, reference or loss, batch, as_patterns(ignore), rtol)
    try:
        _Trial(plan).run(steps)
    except _Suspicion as suspicion:
        certain = suspicion.certain
    else:
        return
    # It may be rounding: autocast and hooks do not show in the parameters' dtypes, and an input
    # that lies right at the kink of a ReLU can fall on either side. A fault stays when the
    # weights are nudged.
    own = dtypes_used(lambda: Trainee.build(make_model, wrap).backward(loss, plan.shard()))
    _Trial(replace(plan, dtypes=set().union(*peers.gather(own).values()))).run(steps)
    if certain is not None:
        raise certain


class _Suspicion(Exception):
    """The gradients differ. A second trial, which knows the dtypes, tells why or clears them."""

    def __init__(self, certain: AssertionError | None) -> None:
        #: The failure, if the gap is too wide for rounding in any dtype.
        self.certain = certain


@dataclass(frozen=True)
class _Plan:
    peers: Peers
    make_model: Callable[[], nn.Module]
    wrap: Callable[[Any], Any]
    loss: Loss
    reference: Loss
    batch: Any
    ignore: tuple[str, ...]
    rtol: float | None
    #: All that the code computes in; known only in a second trial.
    dtypes: set[torch.dtype] | None = None

    @property
    def shares(self) -> list[range]:
        return batches.split_rows(batches.row_counts(self.batch)[0], self.peers.size)

    def shard(self) -> Any:
        share = self.shares[self.peers.rank]
        return batches.copy_rows(self.batch, share.start, share.stop)

    def whole(self) -> Any:
        return batches.copy_rows(self.batch, 0, self.shares[-1].stop)


class _Trial:
    def __init__(self, plan: _Plan) -> None:
        __tracebackhide__ = True
        self._plan, self._peers = plan, plan.peers
        before = RandomState.now()
        self._ours = Trainee.build(plan.make_model, plan.wrap)
        with _replayed_alone(before):
            self._single = Trainee.build(plan.make_model, plan.wrap)
        self._require_same_parameters()
        self._start_gap = self._equalize()
        buffers = state_entries(self._ours.module, ["buffer"])
        self._buffer_gap = RankComparison(self._peers, buffers).first_difference()
        self._single.copy_buffers(self._ours)
        self._dtypes = {p.dtype for p in self._ours.parameters.values() if p.requires_grad}
        self._dtypes |= plan.dtypes or set()
        suited = Tolerance.of(self._dtypes)
        self._tolerance = suited if plan.rtol is None else replace(suited, relative=plan.rtol)
        self._drew = False
        if plan.dtypes is not None:
            self._nudge()

    def run(self, steps: int) -> None:
        __tracebackhide__ = True
        for step in range(1, steps + 1):
            self._step(step)
        if self._start_gap is not None:
            raise failure(f"the replicas differ before step 1: {self._start_gap}", _STARTS_APART)

    def _step(self, step: int) -> None:
        __tracebackhide__ = True
        plan, before = self._plan, RandomState.now()
        self._single.copy_weights(self._ours)
        with _measuring_shares(self._ours) as shares:
            self._ours.backward(plan.loss, plan.shard())
        self._drew = RandomState.now() != before
        with _replayed_alone(before):
            self._single.backward(plan.reference, plan.whole())
        ours, theirs = self._ours.gradients(), self._single.gradients()
        theirs = {name: one for name, one in theirs.items() if not matches_any(name, plan.ignore)}
        gathered = self._peers.gather((shares, _peaks(theirs)))
        peaks = [own for _, own in gathered.values()]
        self._require_gradients(step, peaks)
        shares = {name: max(own.get(name, 0) for own, _ in gathered.values()) for name in theirs}
        found = self._peers.gather(mismatch.mismatches(ours, theirs, shares, self._tolerance))
        if any(found.values()):
            error = self._failure(step, found, peaks)
            small = all(one.small for own in found.values() for one in own)
            raise _Suspicion(None if small else error) if plan.dtypes is None else error
        self._ours.descend(_STRIDE / max(_STRIDE, *peaks[0].values()))

    def _failure(
        self, step: int, found: dict[int, list[Mismatch]], peaks: list[dict[str, float]]
    ) -> AssertionError:
        __tracebackhide__ = True
        wrong = next(own for own in found.values() if own)
        first = next((one for one in wrong if one.missing), wrong[0])
        ranks = [rank for rank, own in found.items() if first.name in (one.name for one in own)]
        headline = f"at step {step} on {name_ranks(ranks)}, the gradient of {first.name}"
        headline += f" {first.text}"
        dtype = tensors.dtype_name(max(self._dtypes, key=lambda kind: torch.finfo(kind).eps))
        details = [
            f"{len(wrong)} of {len(peaks[0])} gradients differ from one process's: "
            f"{abbreviate_list([one.name for one in wrong])}.",
            f"The error is {100 * first.error:.3g}% of that gradient; "
            f"{100 * self._tolerance.relative:.3g}% is allowed for {dtype}."
            * math.isfinite(first.error),
            f"The replicas also started apart: {self._start_gap}." * bool(self._start_gap),
        ]
        if cause := self._proven_cause(wrong):
            return failure(headline, cause, *details)
        if unfair := self._unfairness(peaks):
            text, remedy = ("; ".join(p) for p in zip(*map(_parts, unfair), strict=True))
            lead = "the comparison with one process is not fair, so this shows no bug"
            return failure(
                f"{lead}: {unfair[0].text}", LikelyCause(text, remedy), f"Seen {headline}."
            )
        if self._buffer_gap is not None:
            remedy = "let DDP broadcast the buffers, or seed inside `make_model`"
            return failure(
                headline, LikelyCause(f"at the start, {self._buffer_gap}", remedy), *details
            )
        return failure(headline, mismatch.OTHER, *details)

    def _proven_cause(self, wrong: list[Mismatch]) -> LikelyCause | None:
        """What neither BatchNorm nor dropout nor an uneven split could bring about."""
        __tracebackhide__ = True
        leaves = without_ignored(
            [*self._ours.leaves(), *self._ours.gradient_leaves()], self._plan.ignore
        )
        comparison = RankComparison(self._peers, leaves, rtol=self._tolerance.relative)
        if gradient := comparison.first_difference("gradient"):
            cause = comparison.explain_gradients(gradient)
            return LikelyCause(f"{cause.text}. Between the ranks, {gradient}", cause.remedy)
        drew = any(self._peers.gather(self._drew).values())
        if any(one.missing for one in wrong) and not drew:
            return mismatch.missing(wrong)
        sized = sum(self._ours.parameters[one.name].numel() for one in wrong)
        slack = max(1e-3, self._tolerance.relative)
        return mismatch.scaling(wrong, sized, self._peers.size, slack)

    def _unfairness(self, peaks: list[dict[str, float]]) -> list[LikelyCause]:
        __tracebackhide__ = True
        causes, sizes = [], [len(share) for share in self._plan.shares]
        if norms := self._ours.batch_norms():
            text = f"BatchNorm ({abbreviate_list(norms)}) takes its statistics from one rank's rows"
            causes.append(LikelyCause(text, "put BatchNorm in eval() mode, or use SyncBatchNorm"))
        if any(self._peers.gather(self._drew).values()):
            dropouts = self._ours.dropouts()
            who = (
                f"dropout ({abbreviate_list(dropouts)})"
                if dropouts
                else "the code, as dropout does,"
            )
            text = f"{who} draws random numbers, and other ones for a part of the batch"
            causes.append(LikelyCause(text, "turn dropout off, and put any noise into the batch"))
        elif not all(_alike(peaks[0], own, self._tolerance) for own in peaks):
            text = "even alone and on one batch, the ranks compute different gradients"
            remedy = "put all data into `batch`, and ask torch.distributed for the rank"
            causes += [LikelyCause(text, remedy)] * (self._buffer_gap is None)
        if len(set(sizes)) > 1:
            text = f"the split is uneven ({sum(sizes)} rows as {sizes}), and ranks count equally"
            causes.append(
                LikelyCause(text, f"use a batch whose size is a multiple of {len(sizes)}")
            )
        return causes

    def _require_gradients(self, step: int, peaks: list[dict[str, float]]) -> None:
        """Two runs that both compute nothing, or NaN, would seem to agree."""
        __tracebackhide__ = True
        if broken := [name for own in peaks for name in own if not math.isfinite(own[name])]:
            raise failure(
                f"at step {step} the gradient of {broken[0]} is NaN or infinite even in one "
                "process, so nothing can be compared",
                LikelyCause(
                    "the loss or its scale, not the ranks", "make it finite in one process"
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

    def _require_same_parameters(self) -> None:
        __tracebackhide__ = True
        ours, single = (
            {f"{name} {list(one.shape)}" for name, one in trainee.parameters.items()}
            for trainee in (self._ours, self._single)
        )
        if odd := set().union(*self._peers.gather(ours ^ single).values()):
            raise failure(
                f"the model has other parameters in a world of one rank: "
                f"{abbreviate_list(sorted(odd))}",
                LikelyCause(
                    "`make_model` or `wrap` depends on the rank or the world size",
                    "build the same model everywhere, and shard it with fully_shard",
                ),
            )

    def _equalize(self) -> RankDifference | None:
        """Give every replica rank 0's weights, and say whether that was needed."""
        __tracebackhide__ = True
        leaves = without_ignored(self._ours.leaves(), self._plan.ignore)
        gap = RankComparison(self._peers, leaves).first_difference()
        for leaf in leaves if gap else ():
            tensors.assign(leaf.value, self._peers.broadcast(tensors.full_copy(leaf.value)))
        return gap

    def _nudge(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for parameter in self._ours.parameters.values():
            if parameter.requires_grad:
                noise = torch.randn(parameter.shape, generator=generator, device="cpu")
                values = tensors.full_copy(parameter)
                tensors.assign(parameter, (values * (1 + _STRIDE * noise)).to(values.dtype))


@contextmanager
def _replayed_alone(start: RandomState) -> Iterator[None]:
    """A world of one, which draws the random numbers that this rank drew since `start`."""
    __tracebackhide__ = True
    after = RandomState.now()
    start.restore()
    try:
        with world_of_one():
            yield
    except Exception as error:
        raise failure(
            f"the code fails in a world of one rank: {first_line(repr(error), 200)}",
            LikelyCause(
                "it ran on the ranks, so it may hold on to their number or their group",
                "ask torch.distributed for the rank and the world size inside the function",
            ),
        ) from error
    finally:
        after.restore()


@contextmanager
def _measuring_shares(trainee: Trainee) -> Iterator[dict[str, float]]:
    """Collects the size of this rank's own gradients, before they are reduced."""
    sizes: dict[str, float] = {}

    def note(name: str, gradient: Tensor | None) -> None:
        if gradient is not None and math.isfinite(size := rms(tensors.local_copy(gradient))):
            sizes[name] = max(sizes.get(name, 0.0), size)

    with ExitStack() as hooks:
        for name, parameter in trainee.parameters.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(partial(note, name)))
        yield sizes


def _common_batch(peers: Peers, batch: Any) -> Any:
    """Rank 0's, since ranks are seeded differently. Its tensors stay on this rank's devices."""
    __tracebackhide__ = True
    own = batches.columns(batch)
    shared = peers.broadcast([c.detach().cpu() if isinstance(c, Tensor) else c for c in own])
    if len(set(peers.gather(len(own)).values())) > 1:
        raise ValueError(f"{_CHECK}: batch has another structure on some ranks; pass the same one")
    given = iter(shared)

    def take(column: Any) -> Any:
        if isinstance(column, Tensor):
            return next(given).to(column.device).requires_grad_(column.requires_grad)
        return next(given)

    batch = batches.map_columns(batch, take)
    sizes = batches.row_counts(batch)
    if len(sizes) != 1 or sizes[0] < peers.size:
        raise ValueError(
            f"{_CHECK}: batch must hold tensors of one size along dim 0, with a row for each of "
            f"the {peers.size} ranks; got the sizes {sizes}. Let `loss` close over anything else"
        )
    return batch


def _peaks(gradients: Gradients) -> dict[str, float]:
    return {
        name: float(to_double(one).abs().max())
        for name, one in gradients.items()
        if one is not None and one.numel()
    }


def _alike(one: dict[str, float], other: dict[str, float], tolerance: Tolerance) -> bool:
    slack = 10 * tolerance.relative * max(one.values(), default=0.0)
    return all(abs(peak - other.get(name, 0.0)) <= slack for name, peak in one.items())


def _parts(cause: LikelyCause) -> tuple[str, str]:
    return cause.text, cause.remedy
