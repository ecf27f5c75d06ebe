"""The model and optimizer of a `SavedCheckpoint`, and the usual ways to write and read them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from pytest_ddp.compat.activation_checkpoint import wrap_in_checkpoint
from pytest_ddp.strategies.layout_model import linear

WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "ddp": DistributedDataParallel,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "activation": wrap_in_checkpoint,
}
#: Every world size up to 4 divides it.
_WIDTH = 12


@dataclass(frozen=True)
class Training:
    model: nn.Module
    optimizer: Optimizer

    def step(self) -> "Training":
        """One step on set gradients, so that the state is the same at every world size."""
        for seed, parameter in enumerate(self.model.parameters()):
            parameter.grad = parameter.detach() * (seed + 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def tensors(self, with_optimizer: bool) -> Iterator[tuple[str, Tensor | None]]:
        """Whole values, in an order and under names that no wrapper changes."""
        names = [f"{layer}.{part}" for layer in ("block", "head") for part in ("weight", "bias")]
        for name, parameter in zip(names, self.model.parameters(), strict=True):
            yield name, _whole(parameter)
            for moment in ("step", "exp_avg", "exp_avg_sq") if with_optimizer else ():
                value = self.optimizer.state.get(parameter, {}).get(moment)
                yield f"the optimizer's {moment} of {name}", _whole(value)


def build(
    seed: int,
    device: torch.device | str = "cpu",
    wrappers: tuple[str, ...] = (),
    block_wrappers: tuple[str, ...] = (),
    sharded: bool = False,
) -> Training:
    block = _wrap(linear(seed, _WIDTH, _WIDTH), block_wrappers)
    model = nn.Sequential(OrderedDict(block=block, head=linear(seed + 1, _WIDTH, _WIDTH)))
    model.to(device)
    if sharded:
        mesh = init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
        fully_shard(model, mesh=mesh)
    wrapped = _wrap(model, wrappers)
    return Training(wrapped, AdamW(wrapped.parameters(), lr=0.1))


def state_of(training: Training, *, helpers: bool, whole: bool) -> dict[str, Any]:
    if not helpers:
        return {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()}
    options = StateDictOptions(full_state_dict=whole)
    model, optimizer = get_state_dict(training.model, training.optimizer, options=options)
    return {"model": model, "optimizer": optimizer}


def write(state: dict[str, Any], path: Path, *, whole: bool) -> None:
    if not whole:
        dcp.save(state, checkpoint_id=path)
    elif dist.get_rank() == 0:
        torch.save(state, path)
    dist.barrier()


def fill(state: dict[str, Any], path: Path, *, strict: bool) -> None:
    planner = dcp.DefaultLoadPlanner(allow_partial_load=not strict)
    dcp.load(state, checkpoint_id=path, planner=planner)


def restore(
    training: Training, state: dict[str, Any], *, helpers: bool, whole: bool, strict: bool
) -> None:
    options = StateDictOptions(full_state_dict=whole, strict=strict)
    if helpers:
        set_model_state_dict(training.model, state["model"], options=options)
    else:
        training.model.load_state_dict(state["model"], strict=strict)
    if "optimizer" in state and helpers:
        model, optimizer = training.model, training.optimizer
        set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
    elif "optimizer" in state:
        training.optimizer.load_state_dict(state["optimizer"])


def _wrap(module: nn.Module, wrappers: tuple[str, ...]) -> nn.Module:
    for name in wrappers:
        module = WRAPPERS[name](module)
    return module


def _whole(value: Tensor | None) -> Tensor | None:
    if isinstance(value, DTensor):
        # One from a checkpoint of another world size names ranks that may not exist.
        is_ours = value.device_mesh.size() == dist.get_world_size()
        value = value.full_tensor() if is_ours else value.to_local()
    return None if value is None else value.detach().cpu()
