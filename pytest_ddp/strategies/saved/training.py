"""The model and optimizer of a `SavedCheckpoint`, and the usual ways to write and read them."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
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

from pytest_ddp._compat.torch.activation_checkpoint import wrap_in_checkpoint
from pytest_ddp.strategies.layouts.model import linear

WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "ddp": DistributedDataParallel,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "activation": wrap_in_checkpoint,
}
#: Every world size up to 4 divides it.
_WIDTH = 12
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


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
        parameters = dict(zip(names, self.model.parameters(), strict=True))
        yield from ((name, _whole(parameter)) for name, parameter in parameters.items())
        yield "head.scale", _whole(next(self.model.buffers()))
        if with_optimizer:
            for (name, parameter), moment in product(parameters.items(), _MOMENTS):
                value = self.optimizer.state.get(parameter, {}).get(moment)
                yield f"the optimizer's {moment} of {name}", _whole(value)
            rate = self.optimizer.param_groups[0].get("lr")  # A lenient load can drop it.
            yield "the optimizer's lr", None if rate is None else torch.tensor(float(rate))


def build(
    seed: int,
    device: torch.device | str = "cpu",
    wrappers: tuple[str, ...] = (),
    block_wrappers: tuple[str, ...] = (),
    sharded: bool = False,
) -> Training:
    """Two seeds give models and optimizers that have no value in common."""
    block, head = (linear(seed + offset, _WIDTH, _WIDTH).to(device) for offset in (0, 1))
    head.register_buffer("scale", torch.tensor([seed + 1.0], device=device))
    model = nn.Sequential(OrderedDict(block=_wrap(block, block_wrappers), head=head))
    if sharded:
        mesh = init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
        fully_shard(model, mesh=mesh)
    wrapped = _wrap(model, wrappers)
    return Training(wrapped, AdamW(wrapped.parameters(), lr=0.1 / (seed + 1)))


def state_of(training: Training, *, helpers: bool, whole: bool) -> dict[str, Any]:
    if not helpers:
        return {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()}
    options = StateDictOptions(full_state_dict=whole)
    model, optimizer = get_state_dict(training.model, training.optimizer, options=options)
    return {"model": model, "optimizer": optimizer}


def write(state: dict[str, Any], path: Path, *, whole: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not whole:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")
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
