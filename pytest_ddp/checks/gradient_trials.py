"""Running one trial of `assert_matches_single_process`.

First the distributed model trains for a few steps, and its weights and gradients are stored. Once
it is freed, the *reference* is built in a world of one rank and repeats those steps. Before each it
takes the weights that the distributed model had, so rounding errors cannot grow from step to step,
and the tolerance can be tight.
"""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytest_ddp._common import cautions, linux
from pytest_ddp._common.own_device import own_device
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import first_line, name_ranks
from pytest_ddp._compat.torch.precision import PrecisionTrace
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._probe.single_rank_world import single_rank_world
from pytest_ddp._state import batches, tensors
from pytest_ddp._state.compare import Gap, Tolerance, least_precise, peak, rms
from pytest_ddp._state.state_entries import StateEntry, matches_any, named_modules, state_entries
from pytest_ddp._state.store import StoredTensor, TensorStore
from pytest_ddp.checks.gradient_faults import GradientPair, Trial, TrialStep
from pytest_ddp.checks.in_sync import RankComparison, explain_gradients
from pytest_ddp.checks.peers import Peers
from pytest_ddp.trace.finding import LikelyCause

__tracebackhide__ = True
CHECK = "assert_matches_single_process"
#: A model with more elements than this is worth the time that it takes to free memory.
_LARGE_MODEL = 1 << 18
#: The most that a step moves any weight, so that training stays finite at any scale of the loss.
_MAX_UPDATE = 0.01
#: The fraction by which the second trial changes each initial weight. It is more than a rounding of
#: bfloat16, so it moves an input off a kink in any dtype.
_PERTURBATION = 0.01
#: The user's `loss(model, batch)`.
_Loss = Callable[[Any, Any], Any]


class _Model:
    """One instance of the user's model: a rank's replica, or the reference."""

    def __init__(self, make_model: Callable[[], nn.Module], wrap: Callable[[Any], Any]) -> None:
        """Build `wrap(make_model())`. A model on the CPU moves to this rank's GPU, if any."""
        inner = make_model()
        if not isinstance(inner, nn.Module):
            raise TypeError(f"make_model must return a module, got a {type(inner).__name__}")
        self._was_moved = own_device().type != "cpu" and all(p.is_cpu for p in inner.parameters())
        if self._was_moved:
            inner.to(own_device())
        wrapped = wrap(inner)
        #: What the loss receives. It need not be a module.
        self._wrapped = inner if wrapped is None else wrapped
        self.module = wrapped if isinstance(wrapped, nn.Module) else inner
        # Names come from the inner model, since `wrap` may differ with the world size.
        names = {id(entry.value): entry.name for entry in state_entries(inner, ["parameter"])}
        self.parameters: dict[str, Tensor] = {
            names.get(id(entry.value), entry.name): entry.value
            for entry in state_entries(self.module, ["parameter"])
        }
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def backward(self, loss: _Loss, batch: Any) -> None:
        """Replace the gradients by those of `loss` on `batch`.

        A loss that has run its own backward passes may return None, or a detached value.
        """
        self.drop_gradients()
        if _is_large(self.shapes):
            linux.release_free_memory()
        if self._was_moved:
            batch = batches.map_columns(batch, _to_own_device)
        with torch.enable_grad():
            value = loss(self._wrapped, batch)
        if isinstance(value, Tensor) and value.numel() == 1:
            if value.requires_grad:
                value.backward()
        elif not isinstance(value, float | None):
            got = tensors.dtype_and_shape(value) if torch.is_tensor(value) else type(value).__name__
            raise TypeError(f"loss(model, batch) must return a scalar tensor, got {got}")

    @contextmanager
    def measuring_unreduced_gradients(self) -> Iterator[dict[str, float]]:
        """Yield a dict that backward passes fill with the size of this rank's own gradients.

        A size is the largest root mean square that was seen before the reduction over the ranks.
        """
        sizes = dict.fromkeys(self.parameters, 0.0)

        def measure(name: str, gradient: Tensor | None) -> None:
            if gradient is not None and math.isfinite(size := rms(gradient)):
                sizes[name] = max(sizes[name], size)

        with ExitStack() as hooks:
            for name, parameter in self.parameters.items():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(partial(measure, name)))
            yield sizes

    @torch.no_grad()
    def sgd_step(self, learning_rate: float) -> None:
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-learning_rate)

    def perturb_weights(self) -> None:
        """Change each trainable weight slightly, in the same way on every rank."""
        for number, parameter in enumerate(self.parameters.values()):
            if parameter.requires_grad:
                shard = torch.atleast_1d(tensors.dense_view(parameter))
                generator = torch.Generator().manual_seed(number)
                rows_in_a_chunk = max(1, tensors.CHUNK * len(shard) // max(1, shard.numel()))
                for part in shard.split(rows_in_a_chunk):
                    noise = torch.randn(part.shape, generator=generator, device="cpu")
                    part.mul_((1 + _PERTURBATION * noise).to(part.device))

    def layers_where(self, condition: Callable[[nn.Module], bool]) -> list[str]:
        layers = named_modules(self.module)
        return [name or type(layer).__name__ for name, layer in layers if condition(layer)]


def _is_unsynced_batch_norm(layer: nn.Module) -> bool:
    """Tell whether the layer normalises by the statistics of one rank's rows."""
    return (
        any("BatchNorm" in base.__name__ for base in type(layer).__mro__)
        and not any(word in type(layer).__name__ for word in ("Sync", "Frozen"))
        and (layer.training or getattr(layer, "running_mean", None) is None)
    )


def _is_active_dropout(layer: nn.Module) -> bool:
    return "Drop" in type(layer).__name__ and layer.training and bool(vars(layer).get("p", 1))


def _to_own_device(column: Any) -> Any:
    return column.to(own_device()) if isinstance(column, Tensor) else column


def _is_large(shapes: dict[str, torch.Size]) -> bool:
    return sum(shape.numel() for shape in shapes.values()) > _LARGE_MODEL


def _free_models(shapes: dict[str, torch.Size]) -> None:
    """Free the models that are no longer used. Their wrappers have cycles of references."""
    if _is_large(shapes):
        gc.collect()
        linux.release_free_memory()


class _StoredStep(NamedTuple):
    """One step of the distributed model. Its tensors are whole, however they were sharded."""

    random_state: RandomState
    weights: dict[str, StoredTensor]
    gradients: dict[str, StoredTensor | None]
    #: For each gradient, its largest size on any rank before the reduction.
    unreduced_sizes: dict[str, float]


class _StoredRun(NamedTuple):
    """What the reference needs to repeat the distributed model's run."""

    #: From before the model was built.
    random_state: RandomState
    buffers: list[StoredTensor]
    steps: list[_StoredStep]
    #: The model is wrapped by FSDP's first version, which flattens its parameters.
    is_flattened: bool


@dataclass(frozen=True)
class TrialRunner:
    """The user's arguments, with a batch that all ranks share. Every rank must run each trial."""

    peers: Peers
    make_model: Callable[[], nn.Module]
    wrap: Callable[[Any], Any]
    loss: _Loss
    reference_loss: _Loss
    batch: Any
    steps: int
    ignore: tuple[str, ...]
    rtol: float | None
    data_group: dist.ProcessGroup | None

    def run(self, *, perturbed: bool = False) -> Trial:
        with closing(TensorStore()) as store:
            trial, stored = self._run_distributed(store, perturbed=perturbed)
            _free_models(trial.shapes)
            own = self._run_reference(trial, stored)
        _free_models(trial.shapes)
        problem = "" if trial.error is None else first_line(repr(trial.error), 200)
        for rank, (pairs, unmatched, reason) in self.peers.gather(
            (own, trial.unmatched, problem)
        ).items():
            trial.unmatched = trial.unmatched | unmatched
            trial.problem = trial.problem or reason
            for step, step_pairs in zip(trial.steps, pairs, strict=False):
                step.pairs[rank] = step_pairs
        if trial.unmatched and stored.is_flattened:
            raise TypeError(
                f"{CHECK} cannot compare the flat shards of FullyShardedDataParallel; let `wrap` "
                "use fully_shard or DDP"
            )
        return trial

    def run_second(self) -> Trial:
        """Run a trial from other weights, in which each gradient has the dtype of its own path."""
        dtypes, rescales, shapes = self._trace_precision()
        _free_models(shapes)
        return replace(self.run(perturbed=True), dtypes=dtypes, rescales=rescales)

    def _trace_precision(self) -> tuple[dict[str, torch.dtype], bool, dict[str, torch.Size]]:
        """Trace one backward pass. Return `Trial.dtypes`, `Trial.rescales` and `Trial.shapes`."""
        model, trace = _Model(self.make_model, self.wrap), PrecisionTrace()
        parallelism = Parallelism.of(model.parameters.values())
        _, rows = self._split_batch(parallelism)
        batch = batches.copy_rows(self.batch, rows.start, rows.stop)
        with trace.tracing():
            model.backward(self.loss, batch)
        reduced_in = trace.communicated if parallelism.wrapper == "DDP" else set()
        gradients = {name: p.grad for name, p in model.parameters.items() if p.grad is not None}
        own = {name: trace.dtypes_behind(grad) | reduced_in for name, grad in gradients.items()}
        seen = self.peers.gather(own).values()
        dtypes = {
            name: least_precise({p.dtype}.union(*(of_rank.get(name, ()) for of_rank in seen)))
            for name, p in model.parameters.items()
        }
        rescales = self.peers.gather(any(map(trace.was_rescaled, gradients.values())))
        return dtypes, any(rescales.values()), model.shapes

    def _split_batch(self, parallelism: Parallelism) -> tuple[list[int], range]:
        """Return each data-parallel rank's number of rows, and this rank's rows."""
        if self.data_group is not None:
            parts, own = self.data_group.size(), self.data_group.rank()
        else:
            # Not by the wrapper's own group: if that leaves ranks out, it is a fault to be found.
            teams = sorted(set(self.peers.gather(parallelism.model_ranks).values()))
            parts, own = len(teams), teams.index(parallelism.model_ranks)
        sizes = batches.row_counts(self.batch)
        if len(sizes) != 1 or sizes[0] < parts:
            raise ValueError(
                f"{CHECK}: batch must hold tensors of one size along dim 0, with a row for each of "
                f"the {parts} ranks; got the sizes {sizes}. Keep any other tensor out of batch, "
                "and let `loss` refer to it directly"
            )
        each, remainder = divmod(sizes[0], parts)
        counts = [each + (part < remainder) for part in range(parts)]
        return counts, range(sum(counts[:own]), sum(counts[: own + 1]))

    def _compared(self, model: _Model) -> dict[str, Tensor]:
        return {n: p for n, p in model.parameters.items() if not matches_any(n, self.ignore)}

    def _run_distributed(self, store: TensorStore, *, perturbed: bool) -> tuple[Trial, _StoredRun]:
        random_state, model = RandomState.now(), _Model(self.make_model, self.wrap)
        if model.parameters and not self._compared(model):
            cautions.cannot_compare(
                f"{CHECK}: ignore={self.ignore!r} leaves no parameter to compare"
            )
        parallelism = Parallelism.of(model.parameters.values())
        row_counts, rows = self._split_batch(parallelism)
        buffers = [store.add(tensors.whole(buffer)) for buffer in model.module.buffers()]
        is_flattened = bool(
            model.layers_where(lambda m: type(m).__name__ == "FullyShardedDataParallel")
        )
        stored = _StoredRun(random_state, buffers, [], is_flattened)
        apart = RankComparison(self.peers, state_entries(model.module, ["buffer"])).differences
        trial = Trial(
            parallelism,
            self.peers.size,
            row_counts,
            model.shapes,
            {name: parameter.dtype for name, parameter in model.parameters.items()},
            self.rtol,
            batch_norms=model.layers_where(_is_unsynced_batch_norm),
            dropouts=model.layers_where(_is_active_dropout),
            weight_difference=self._equalize_weights(model),
            buffer_difference=apart["buffer"].text if apart else "",
        )
        if perturbed:
            model.perturb_weights()
        while len(trial.steps) < self.steps:
            if not self._take_step(model, rows, trial, stored, store):
                trial.stopped_early = len(trial.steps) < self.steps
                break
        return trial, stored

    def _equalize_weights(self, model: _Model) -> str:
        """Give every replica rank 0's weights, and say how they differed before, if they did."""
        entries = [StateEntry("parameter", *pair) for pair in self._compared(model).items()]
        difference = RankComparison(self.peers, entries).differences.get("parameter")
        if difference and not difference.is_structural:
            for entry in entries:
                values = tensors.local_copy(tensors.whole(entry.value))
                for chunk in tensors.chunks(values):
                    chunk.copy_(self.peers.broadcast(chunk.clone()))
                tensors.assign(entry.value, values)
        return difference.text if difference else ""

    def _take_step(
        self, model: _Model, rows: range, trial: Trial, stored: _StoredRun, store: TensorStore
    ) -> bool:
        """Add a step to `trial` and `stored`, and say whether the model can take another."""
        random_state, compared = RandomState.now(), self._compared(model)
        weights = {name: store.add(tensors.whole(p)) for name, p in model.parameters.items()}
        with model.measuring_unreduced_gradients() as own_sizes:
            model.backward(self.loss, batches.copy_rows(self.batch, rows.start, rows.stop))
        drew = RandomState.now() != random_state
        gradients = {
            name: None if p.grad is None else store.add(tensors.whole(p.grad))
            for name, p in compared.items()
        }
        own_peak = max(map(peak, filter(None, gradients.values())), default=0.0)
        has_unused = any(p.requires_grad and p.grad is None for p in compared.values())
        gathered = self.peers.gather((own_sizes, drew, own_peak, has_unused))
        sizes, drawn, peaks, unused = zip(*gathered.values(), strict=True)
        unreduced = {name: max(of_rank.get(name, 0.0) for of_rank in sizes) for name in compared}
        stored.steps.append(_StoredStep(random_state, weights, gradients, unreduced))
        disagreement = self._explain_disagreement(compared, trial.parallelism)
        trial.steps.append(TrialStep(drew_random_numbers=any(drawn), disagreement=disagreement))
        # After a reduction that unused parameters left unfinished, DDP's next forward pass raises.
        is_stuck = disagreement and any(unused) and trial.parallelism.wrapper == "DDP"
        if is_stuck or not math.isfinite(max(peaks)):
            return False
        model.sgd_step(_MAX_UPDATE / max(_MAX_UPDATE, *peaks))
        return True

    def _explain_disagreement(
        self, parameters: dict[str, Tensor], parallelism: Parallelism
    ) -> LikelyCause | None:
        """Say why the ranks have different gradients, if they differ beyond float32's rounding."""
        entries = [StateEntry("gradient", name, p.grad) for name, p in parameters.items()]
        rtol = Tolerance.for_dtype(torch.float32).relative
        difference = RankComparison(self.peers, entries, rtol).differences.get("gradient")
        if difference is None:
            return None
        cause = explain_gradients(difference, self.peers, parameters, parallelism)
        if 0 < len(parallelism.data_ranks) * len(parallelism.model_ranks) < self.peers.size:
            cause = LikelyCause(
                f"{parallelism.wrapper} averages over {name_ranks(parallelism.data_ranks)} only, "
                "and nothing reduces the gradients with those of the other ranks",
                "give it a group or a mesh with all data-parallel ranks; if the others are meant "
                "to get the same rows, pass its group as data_group=",
            )
        return LikelyCause(f"{cause.text}. Between the ranks, {difference.text}", cause.remedy)

    def _run_reference(self, trial: Trial, stored: _StoredRun) -> list[dict[str, GradientPair]]:
        """Return the gradients of each step that it gets through. Note any fault in `trial`."""
        steps, random_state = [], RandomState.now()
        try:
            with single_rank_world():
                stored.random_state.restore()
                model = _Model(self.make_model, self.wrap)
                unmatched = model.shapes.items() ^ trial.shapes.items()
                trial.unmatched = {f"{name} {list(shape)}" for name, shape in unmatched}
                if not unmatched:
                    for own, given in zip(model.module.buffers(), stored.buffers, strict=False):
                        if (
                            own.shape == given.shape
                            and Gap.between(tensors.dense_view(own), given).size
                        ):
                            tensors.assign(own, given.load())
                    for step in stored.steps:
                        steps.append(self._repeat(model, step, sum(trial.row_counts)))
        except Exception as error:
            trial.error = error
        finally:
            random_state.restore()
        return steps

    def _repeat(self, model: _Model, step: _StoredStep, row_count: int) -> dict[str, GradientPair]:
        model.drop_gradients()
        for name, parameter in model.parameters.items():
            tensors.assign(parameter, step.weights[name].load())
        step.random_state.restore()
        model.backward(self.reference_loss, batches.copy_rows(self.batch, 0, row_count))
        pairs = {}
        for name, got in step.gradients.items():
            right = model.parameters[name].grad
            if got is not None or right is not None:
                gap = Gap.between(got, None if right is None else tensors.dense_view(right))
                pairs[name] = GradientPair(gap, got is None, step.unreduced_sizes[name])
        return pairs
