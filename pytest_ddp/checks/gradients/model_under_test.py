"""One of the two runs that `assert_matches_single_process` compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytest_ddp.checks.support import batches, tensors
from pytest_ddp.checks.support.state_entries import (
    StateEntry,
    named_modules,
    state_entries,
)

Loss = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Trainee:
    #: What `wrap` returned.
    model: Any
    #: The outermost module in it.
    module: nn.Module
    parameters: dict[str, Tensor]
    #: Where the check has moved the model, and so must move the batch.
    moved_to: torch.device | None

    @classmethod
    def build(cls, make_model: Callable[[], nn.Module], wrap: Callable[[Any], Any]) -> "Trainee":
        __tracebackhide__ = True
        inner = make_model()
        if not isinstance(inner, nn.Module):
            raise TypeError(f"make_model must return a module, got a {type(inner).__name__}")
        device = None
        if dist.get_backend() == "nccl" and all(p.is_cpu for p in inner.parameters()):
            inner.to(device := torch.device("cuda", torch.cuda.current_device()))
        wrapped = wrap(inner)
        model = inner if wrapped is None else wrapped
        module = model if isinstance(model, nn.Module) else inner
        # The names within the model hold also if the wrapper depends on the world size.
        names = {id(leaf.value): leaf.name for leaf in state_entries(inner, ["parameter"])}
        found = {
            names.get(id(f.value), f.name): f.value for f in state_entries(module, ["parameter"])
        }
        return cls(model, module, found, device)

    def leaves(self) -> list[StateEntry]:
        return [StateEntry("parameter", name, one) for name, one in self.parameters.items()]

    def gradient_leaves(self) -> list[StateEntry]:
        return [StateEntry("gradient", name, one.grad) for name, one in self.parameters.items()]

    def backward(self, loss: Loss, batch: Any) -> None:
        """A loss that has run its own backward passes may return None, or a detached value."""
        __tracebackhide__ = True
        for parameter in self.parameters.values():
            parameter.grad = None
        if self.moved_to is not None:
            batch = batches.map_columns(batch, self._move)
        with torch.enable_grad():
            value = loss(self.model, batch)
        if isinstance(value, Tensor) and value.numel() == 1:
            if value.requires_grad:
                value.backward()
        elif not isinstance(value, float | None):
            got = (
                tensors.dtype_and_shape(value)
                if isinstance(value, Tensor)
                else type(value).__name__
            )
            raise TypeError(f"loss(model, batch) must return a scalar tensor, got {got}")

    def gradients(self) -> dict[str, Tensor | None]:
        """Whole ones. All ranks must call it, if the model is sharded."""
        return {
            name: None if one.grad is None else tensors.full_copy(one.grad)
            for name, one in self.parameters.items()
        }

    def descend(self, rate: float) -> None:
        with torch.no_grad():
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-rate)

    def copy_weights(self, source: "Trainee") -> None:
        for name, parameter in self.parameters.items():
            tensors.assign(parameter, tensors.full_copy(source.parameters[name]))

    def copy_buffers(self, source: "Trainee") -> None:
        for own, given in zip(self.module.buffers(), source.module.buffers(), strict=False):
            if own.shape == given.shape and not torch.equal(own, given):
                tensors.assign(own, tensors.full_copy(given))

    def batch_norms(self) -> list[str]:
        """The layers that normalise by the statistics of one rank's rows."""
        return [
            name or type(layer).__name__
            for name, layer in named_modules(self.module)
            if any("BatchNorm" in kind.__name__ for kind in type(layer).__mro__)
            if not any(word in type(layer).__name__ for word in ("Sync", "Frozen"))
            if layer.training or getattr(layer, "running_mean", None) is None
        ]

    def dropouts(self) -> list[str]:
        return [
            name or type(layer).__name__
            for name, layer in named_modules(self.module)
            if "Drop" in type(layer).__name__ and layer.training and vars(layer).get("p", 1)
        ]

    def _move(self, column: Any) -> Any:
        return column.to(self.moved_to) if isinstance(column, Tensor) else column
