"""Helpers for the drawn values that build a model and run on every rank.

Seeded tensors and layers are the same in every process, and making them leaves the global
generators alone. They are in float64, so that any gap between two runs is a fault, not rounding.
"""

import torch
from torch import Tensor, nn

from pytest_ddp._common.own_device import own_device
from pytest_ddp._compat.torch.signed_objects import all_gather_object


def device_or_default(device: torch.device | str | None) -> torch.device:
    """Return `device` or, if it is None, this rank's."""
    return own_device() if device is None else torch.device(device)


def fail_together(problem: str | None) -> None:
    """Raise AssertionError on every rank if any has a problem, so that none goes on alone."""
    __tracebackhide__ = True
    for rank, found in enumerate(all_gather_object(problem)):
        if found:
            raise AssertionError(f"on rank {rank}, {found}")


def seeded_tensor(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def seeded_linear(seed: int, inputs: int, outputs: int) -> nn.Linear:
    # The constructor draws its initial weights from the global generator.
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(seeded_tensor(2 * seed, outputs, inputs) / 2)
    layer.bias = nn.Parameter(seeded_tensor(2 * seed + 1, outputs) / 2)
    return layer
