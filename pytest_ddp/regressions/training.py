"""Several cases share this small model and its training step."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from pytest_ddp.strategies.support import device_or_default


def own_device() -> torch.device:
    """Return this rank's device."""
    return device_or_default(None)


def small_model() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(own_device())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, number: int) -> None:
    """Take one optimizer step, on a batch that depends only on the step's number and the rank."""
    generator = torch.Generator().manual_seed(number * dist.get_world_size() + dist.get_rank())
    optimizer.zero_grad()
    model(torch.randn(4, 4, generator=generator).to(own_device())).square().mean().backward()
    optimizer.step()


def samples(count: int = 16) -> torch.Tensor:
    """Return rows for `small_model`, on the CPU, which are the same on every rank."""
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(0))


def own_rows(batch: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a global batch, on its device."""
    return batch[dist.get_rank() :: dist.get_world_size()].to(own_device())


def train_on(model: nn.Module, batches: Iterable[torch.Tensor]) -> None:
    """Take an optimizer step on each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(own_device())).square().mean().backward()
        optimizer.step()
