"""What several cases train with."""

import torch
import torch.distributed as dist
from torch import nn


def own_device() -> torch.device:
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


def small_model() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(own_device())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, number: int) -> None:
    """On a batch that depends on the step and the rank alone."""
    generator = torch.Generator().manual_seed(number * dist.get_world_size() + dist.get_rank())
    optimizer.zero_grad()
    model(torch.randn(4, 4, generator=generator).to(own_device())).square().mean().backward()
    optimizer.step()
