"""Training the distributed model for a few steps, and storing what the reference will need.

The model is gone before the reference is built, so that only one of them is in memory at a time.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pytest_ddp._common import cautions
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import name_ranks
from pytest_ddp._compat.torch.precision import PrecisionTrace
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state import compare, tensors
from pytest_ddp._state.compare import least_precise
from pytest_ddp._state.state_entries import matches_any, state_entries, without_ignored
from pytest_ddp._state.store import StoredTensor, TensorStore
from pytest_ddp.checks.gradients.inputs import CHECK, BatchSplit, TrialInputs
from pytest_ddp.checks.gradients.model_under_test import ModelUnderTest
from pytest_ddp.checks.replicas.comparison import RankComparison, RankDifference
from pytest_ddp.checks.support.failures import LikelyCause

#: The most that a step moves any weight.
_MAX_UPDATE = 0.01
#: The fraction by which the second trial changes each initial weight.
_PERTURBATION = 0.01


@dataclass(frozen=True)
class Precision:
    """What a traced backward pass has shown, on any rank."""

    #: By parameter, the least precise dtype on the way to its gradient.
    dtypes: dict[str, torch.dtype]
    #: The code multiplies the gradients in place after the backward pass, as clipping does.
    rescales: bool


@dataclass(frozen=True)
class ReplicaStep:
    """One step of the distributed model. Its tensors are whole, however they were sharded."""

    random_state: RandomState
    weights: dict[str, StoredTensor]
    gradients: dict[str, StoredTensor | None]
    #: For each gradient, its largest size on any rank before the reduction.
    unreduced_sizes: dict[str, float]
    drew_random_numbers: bool
    #: Why the ranks' gradients differ from each other, if they do.
    disagreement: LikelyCause | None


@dataclass
class ReplicaRun:
    """All that is kept of the distributed model."""

    random_state: RandomState
    parallelism: Parallelism
    split: BatchSplit
    #: The parameters' names, with their shapes and dtypes.
    shapes: dict[str, torch.Size]
    dtypes: dict[str, torch.dtype]
    buffers: list[StoredTensor]
    batch_norms: list[str]
    dropouts: list[str]
    #: It is wrapped by FSDP's first version, which flattens its parameters.
    is_flattened: bool
    #: How the ranks' weights and buffers differed at the start, if they did.
    weight_difference: RankDifference | None
    buffer_difference: RankDifference | None
    steps: list[ReplicaStep] = field(default_factory=list)


def run_replica(inputs: TrialInputs, store: TensorStore, *, perturbed: bool) -> ReplicaRun:
    """Build and train the model. All ranks must call it."""
    __tracebackhide__ = True
    random_state = RandomState.now()
    model = ModelUnderTest.build(inputs.make_model, inputs.wrap)
    parallelism = Parallelism.of(model.parameters.values())
    _require_comparable(inputs, model)
    run = ReplicaRun(
        random_state,
        parallelism,
        inputs.split(parallelism),
        shapes={name: one.shape for name, one in model.parameters.items()},
        dtypes={name: one.dtype for name, one in model.parameters.items()},
        buffers=[store.add(tensors.whole(one)) for one in model.module.buffers()],
        batch_norms=model.unsynced_batch_norms(),
        dropouts=model.active_dropouts(),
        is_flattened=any(
            type(m).__name__ == "FullyShardedDataParallel" for m in model.module.modules()
        ),
        weight_difference=_equalize_weights(inputs, model),
        buffer_difference=RankComparison(
            inputs.peers, state_entries(model.module, ["buffer"])
        ).first_difference(),
    )
    if perturbed:
        model.perturb_weights(_PERTURBATION)
    for _ in range(inputs.steps):
        if not _take_step(inputs, model, run, store):
            break
    return run


def trace_precision(inputs: TrialInputs) -> Precision:
    """Build a model and run one backward pass, to see which dtypes lead to each gradient."""
    __tracebackhide__ = True
    model, trace = ModelUnderTest.build(inputs.make_model, inputs.wrap), PrecisionTrace()
    parallelism = Parallelism.of(model.parameters.values())
    batch = inputs.own_batch(inputs.split(parallelism))
    with trace.tracing():
        model.backward(inputs.loss, batch)
    reduced_in = trace.communicated if parallelism.wrapper == "DDP" else set()
    gradients = {name: one.grad for name, one in model.parameters.items() if one.grad is not None}
    own = {name: trace.dtypes_behind(one) | reduced_in for name, one in gradients.items()}
    gathered = inputs.peers.gather((own, any(map(trace.was_rescaled, gradients.values())))).values()
    dtypes = {
        name: least_precise({one.dtype}.union(*(seen.get(name, ()) for seen, _ in gathered)))
        for name, one in model.parameters.items()
    }
    return Precision(dtypes, any(rescales for _, rescales in gathered))


def _require_comparable(inputs: TrialInputs, model: ModelUnderTest) -> None:
    __tracebackhide__ = True
    if model.parameters and all(matches_any(name, inputs.ignore) for name in model.parameters):
        cautions.cannot_compare(f"{CHECK}: ignore={inputs.ignore!r} leaves no parameter to compare")


def _take_step(
    inputs: TrialInputs, model: ModelUnderTest, run: ReplicaRun, store: TensorStore
) -> bool:
    """Add a step to the run, and say whether the model can take another."""
    __tracebackhide__ = True
    random_state = RandomState.now()
    weights = {name: store.add(tensors.whole(one)) for name, one in model.parameters.items()}
    with model.measuring_unreduced_gradients() as own_sizes:
        model.backward(inputs.loss, inputs.own_batch(run.split))
    drew = RandomState.now() != random_state
    kept = {n: one for n, one in model.parameters.items() if not matches_any(n, inputs.ignore)}
    has_gradient = {name: one.grad is not None for name, one in kept.items() if one.requires_grad}
    gradients = {name: _stored_gradient(one, store) for name, one in kept.items()}
    peak = max((compare.peak(one) for one in gradients.values() if one is not None), default=0.0)
    gathered = inputs.peers.gather((own_sizes, drew, peak, all(has_gradient.values())))
    sizes, drawn, peaks, complete = zip(*gathered.values(), strict=True)
    disagreement = _explain_disagreement(inputs, model, run.parallelism)
    unreduced = {name: max(own.get(name, 0.0) for own in sizes) for name in kept}
    step = ReplicaStep(random_state, weights, gradients, unreduced, any(drawn), disagreement)
    run.steps.append(step)
    # After a reduction that unused parameters left unfinished, DDP's next forward pass raises.
    is_stuck = disagreement is not None and not all(complete) and run.parallelism.wrapper == "DDP"
    if is_stuck or not math.isfinite(max(peaks)):
        return False
    model.sgd_step(_MAX_UPDATE / max(_MAX_UPDATE, *peaks))
    return True


def _stored_gradient(parameter: Tensor, store: TensorStore) -> StoredTensor | None:
    return None if parameter.grad is None else store.add(tensors.whole(parameter.grad))


def _explain_disagreement(
    inputs: TrialInputs, model: ModelUnderTest, parallelism: Parallelism
) -> LikelyCause | None:
    """Say why the ranks have different gradients, if they do."""
    __tracebackhide__ = True
    entries = [*model.parameter_entries(), *model.gradient_entries()]
    comparison = RankComparison(inputs.peers, without_ignored(entries, inputs.ignore), rtol=1e-4)
    if (difference := comparison.first_difference("gradient")) is None:
        return None
    cause = comparison.explain_gradients(difference, parallelism)
    covered = len(parallelism.data_ranks) * len(parallelism.model_ranks)
    if 0 < covered < inputs.peers.size:
        cause = LikelyCause(
            f"{parallelism.wrapper} averages over {name_ranks(parallelism.data_ranks)} only, and "
            "nothing reduces the gradients with those of the other ranks",
            "give it a group or a mesh with all data-parallel ranks; if the others are meant to "
            "get the same rows, pass its group as data_group=",
        )
    return LikelyCause(f"{cause.text}. Between the ranks, {difference}", cause.remedy)


def _equalize_weights(inputs: TrialInputs, model: ModelUnderTest) -> RankDifference | None:
    """Give every replica rank 0's weights, and return how they differed before, if they did."""
    __tracebackhide__ = True
    entries = without_ignored(model.parameter_entries(), inputs.ignore)
    difference = RankComparison(inputs.peers, entries).first_difference()
    if difference is not None and not difference.structural:
        for entry in entries:
            values = tensors.local_copy(tensors.whole(entry.value))
            for chunk in tensors.chunks(values):
                chunk.copy_(inputs.peers.broadcast(chunk.clone()))
            tensors.assign(entry.value, values)
    return difference
