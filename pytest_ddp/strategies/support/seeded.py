"""Random tensors and layers that depend only on a given seed.

They are the same in every process, and making them leaves the global generators alone. They are in
float64, so that any gap between two runs is a fault rather than rounding.
"""

import torch
from torch import Tensor, nn


def seeded_tensor(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def seeded_linear(seed: int, inputs: int, outputs: int) -> nn.Linear:
    # The constructor draws its initial weights from the global generator.
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(seeded_tensor(2 * seed, outputs, inputs) / 2)
    layer.bias = nn.Parameter(seeded_tensor(2 * seed + 1, outputs) / 2)
    return layer
