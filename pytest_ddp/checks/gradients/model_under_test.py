"""The user's model, as `assert_matches_single_process` builds, trains and inspects it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ddp._common import linux
from pytest_ddp._common.own_device import own_device
from pytest_ddp._state import batches, tensors
from pytest_ddp._state.compare import Gap, rms
from pytest_ddp._state.state_entries import (
    StateEntry,
    named_modules,
    state_entries,
)
from pytest_ddp._state.store import StoredTensor

#: A model with more elements than this is worth the time that it takes to free memory.
LARGE_MODEL = 1 << 18
#: The user's `loss(model, batch)`.
Loss = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class ModelUnderTest:
    """One instance of the user's model: a rank's replica, or the single-process reference."""

    #: What `wrap` returned, which is what the loss receives.
    model: Any
    #: `model` if that is a module, and otherwise the module that was wrapped.
    module: nn.Module
    parameters: dict[str, Tensor]
    #: The GPU that the check moved the model to, if it did. The batch must then follow.
    moved_to: torch.device | None

    @classmethod
    def build(
        cls, make_model: Callable[[], nn.Module], wrap: Callable[[Any], Any]
    ) -> "ModelUnderTest":
        """Build `wrap(make_model())`. A model on the CPU moves to this rank's GPU, if any."""
        __tracebackhide__ = True
        inner = make_model()
        if not isinstance(inner, nn.Module):
            raise TypeError(f"make_model must return a module, got a {type(inner).__name__}")
        device = None
        if own_device().type != "cpu" and all(p.is_cpu for p in inner.parameters()):
            device = own_device()
            inner.to(device)
        wrapped = wrap(inner)
        model = inner if wrapped is None else wrapped
        module = model if isinstance(model, nn.Module) else inner
        # Names come from the inner model, since `wrap` may differ with the world size.
        names = {id(entry.value): entry.name for entry in state_entries(inner, ["parameter"])}
        parameters = {
            names.get(id(entry.value), entry.name): entry.value
            for entry in state_entries(module, ["parameter"])
        }
        return cls(model, module, parameters, device)

    @property
    def is_large(self) -> bool:
        return sum(one.numel() for one in self.parameters.values()) > LARGE_MODEL

    def parameter_entries(self) -> list[StateEntry]:
        return [StateEntry("parameter", name, one) for name, one in self.parameters.items()]

    def gradient_entries(self) -> list[StateEntry]:
        return [StateEntry("gradient", name, one.grad) for name, one in self.parameters.items()]

    def backward(self, loss: Loss, batch: Any) -> None:
        """Replace the gradients by those of `loss` on `batch`.

        A loss that has run its own backward passes may return None, or a detached value.
        """
        __tracebackhide__ = True
        self.drop_gradients()
        if self.is_large:
            linux.release_free_memory()
        if self.moved_to is not None:
            batch = batches.map_columns(batch, self._move_to_gpu)
        with torch.enable_grad():
            value = loss(self.model, batch)
        if isinstance(value, Tensor) and value.numel() == 1:
            if value.requires_grad:
                value.backward()
        elif not isinstance(value, float | None):
            is_tensor = isinstance(value, Tensor)
            got = tensors.dtype_and_shape(value) if is_tensor else type(value).__name__
            raise TypeError(f"loss(model, batch) must return a scalar tensor, got {got}")

    @contextmanager
    def measuring_unreduced_gradients(self) -> Iterator[dict[str, float]]:
        """Yield a dict that backward passes fill with the size of this rank's own gradients.

        A size is the largest root mean square that was seen before the reduction over the ranks.
        """
        sizes: dict[str, float] = {}

        def measure(name: str, gradient: Tensor | None) -> None:
            if gradient is not None and math.isfinite(size := rms(gradient)):
                sizes[name] = max(sizes.get(name, 0.0), size)

        with ExitStack() as hooks:
            for name, parameter in self.parameters.items():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(partial(measure, name)))
            yield sizes

    def sgd_step(self, learning_rate: float) -> None:
        with torch.no_grad():
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-learning_rate)

    def perturb_weights(self, fraction: float) -> None:
        """Change each trainable weight by about this fraction, in the same way on every rank."""
        for number, parameter in enumerate(self.parameters.values()):
            if parameter.requires_grad:
                shard, generator = (
                    tensors.dense_view(parameter),
                    torch.Generator().manual_seed(number),
                )
                rows = (
                    max(1, tensors.CHUNK * len(shard) // shard.numel())
                    if shard.ndim and shard.numel()
                    else 1
                )
                for part in torch.atleast_1d(shard).split(rows):
                    noise = torch.randn(part.shape, generator=generator, device="cpu")
                    part.mul_((1 + fraction * noise).to(part.device))

    def load_weights(self, weights: Mapping[str, StoredTensor]) -> None:
        self.drop_gradients()
        for name, parameter in self.parameters.items():
            tensors.assign(parameter, weights[name].load())

    def load_buffers(self, buffers: Sequence[StoredTensor]) -> None:
        for own, given in zip(self.module.buffers(), buffers, strict=False):
            if own.shape == given.shape and Gap.between(tensors.dense_view(own), given).size:
                tensors.assign(own, given.load())

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def unsynced_batch_norms(self) -> list[str]:
        """Name the layers that normalise by the statistics of one rank's rows."""
        return [
            name or type(layer).__name__
            for name, layer in named_modules(self.module)
            if any("BatchNorm" in base.__name__ for base in type(layer).__mro__)
            if not any(word in type(layer).__name__ for word in ("Sync", "Frozen"))
            if layer.training or getattr(layer, "running_mean", None) is None
        ]

    def active_dropouts(self) -> list[str]:
        """Name the dropout layers that are in training mode with a probability above zero."""
        return [
            name or type(layer).__name__
            for name, layer in named_modules(self.module)
            if "Drop" in type(layer).__name__ and layer.training and vars(layer).get("p", 1)
        ]

    def _move_to_gpu(self, column: Any) -> Any:
        return column.to(self.moved_to) if isinstance(column, Tensor) else column
