"""The model and the optimizer that a `SavedCheckpoint` saves and loads."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from pytest_ddp._compat.torch.wrappers import wrap_in_checkpoint
from pytest_ddp.strategies.support.seeded import seeded_linear

WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "ddp": DistributedDataParallel,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "activation": wrap_in_checkpoint,
}
#: The width of both layers. Every world size up to 4 divides it, so shards are equal in size.
_WIDTH = 12
_ADAMW_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class TrainingState:
    """A model of two linear layers, `block` and `head`, in its wrappers, and its optimizer."""

    model: nn.Module
    optimizer: Optimizer

    @classmethod
    def build(
        cls,
        seed: int,
        device: torch.device | str = "cpu",
        wrappers: tuple[str, ...] = (),
        block_wrappers: tuple[str, ...] = (),
        sharded: bool = False,
    ) -> "TrainingState":
        """Build new state. Its weights, its buffer and its learning rate all depend on `seed`."""
        block = seeded_linear(seed, _WIDTH, _WIDTH).to(device)
        head = seeded_linear(seed + 1, _WIDTH, _WIDTH).to(device)
        head.register_buffer("scale", torch.tensor([seed + 1.0], device=device))
        model = nn.Sequential(OrderedDict(block=_wrap(block, block_wrappers), head=head))
        if sharded:
            mesh = init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
            fully_shard(model, mesh=mesh)
        wrapped = _wrap(model, wrappers)
        return cls(wrapped, AdamW(wrapped.parameters(), lr=0.1 / (seed + 1)))

    def step(self) -> None:
        """Take one step on made-up gradients, which give the same state at every world size."""
        for scale, parameter in enumerate(self.model.parameters(), start=1):
            parameter.grad = parameter.detach() * scale
        self.optimizer.step()
        self.optimizer.zero_grad()

    def full_tensors(self, *, with_optimizer: bool) -> dict[str, Tensor | None]:
        """Return each value as a whole tensor, or None, under a name that no wrapper changes.

        Reading a sharded tensor is a collective, so every rank must call it.
        """
        names = [f"{layer}.{part}" for layer in ("block", "head") for part in ("weight", "bias")]
        parameters = dict(zip(names, self.model.parameters(), strict=True))
        values = {name: _full_tensor(parameter) for name, parameter in parameters.items()}
        values["head.scale"] = _full_tensor(next(self.model.buffers()))
        if with_optimizer:
            for (name, parameter), key in product(parameters.items(), _ADAMW_STATE_KEYS):
                value = self.optimizer.state.get(parameter, {}).get(key)
                values[f"the optimizer's {key} of {name}"] = _full_tensor(value)
            # A load that is not strict can drop the learning rate.
            rate = self.optimizer.param_groups[0].get("lr")
            values["the optimizer's lr"] = None if rate is None else torch.tensor(float(rate))
        return values


def _wrap(module: nn.Module, wrappers: tuple[str, ...]) -> nn.Module:
    for name in wrappers:
        module = WRAPPERS[name](module)
    return module


def _full_tensor(value: Tensor | None) -> Tensor | None:
    if isinstance(value, DTensor):
        # The mesh of a DTensor that was saved at another world size names ranks that may not exist.
        has_current_mesh = value.device_mesh.size() == dist.get_world_size()
        value = value.full_tensor() if has_current_mesh else value.to_local()
    return None if value is None else value.detach().cpu()
