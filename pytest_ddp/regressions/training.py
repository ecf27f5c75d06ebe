"""Several cases share this small model and its training step."""

import torch
import torch.distributed as dist
from torch import nn


def own_device() -> torch.device:
    """Return this rank's device: its current GPU under NCCL, and otherwise the CPU."""
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


def small_model() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(own_device())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, number: int) -> None:
    """Take one optimizer step, on a batch that depends only on the step's number and the rank."""
    generator = torch.Generator().manual_seed(number * dist.get_world_size() + dist.get_rank())
    optimizer.zero_grad()
    model(torch.randn(4, 4, generator=generator).to(own_device())).square().mean().backward()
    optimizer.step()
