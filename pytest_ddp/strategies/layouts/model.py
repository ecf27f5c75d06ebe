"""The model and the data that a `CheckpointLayout` trains.

Both are in float64, so that any gap to one process is a fault rather than rounding, and come
from generators of their own, so that they are the same everywhere and disturb nobody's seed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

Sharing = Literal["no", "in one checkpoint", "in two checkpoints", "outside"]

_WIDTH = 4
_ROWS_PER_RANK = 2


def random_values(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def linear(seed: int, inputs: int, outputs: int) -> nn.Linear:
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(random_values(2 * seed, outputs, inputs) / 2)
    layer.bias = nn.Parameter(random_values(2 * seed + 1, outputs) / 2)
    return layer


def make_crops(count: int, batch: int, ranks: range) -> Tensor:
    """The rows of `ranks` in that batch, as crops x rows x features."""
    seeds = [1000 * (batch + 1) + rank for rank in ranks]
    return torch.cat([random_values(s, count, _ROWS_PER_RANK, _WIDTH) for s in seeds], dim=1)


class MultiCropModel(nn.Module):
    """Runs stem and block on each crop, and the head on all. Returns the loss."""

    def __init__(self, checkpoint: Callable[..., Any], depth: int, shared: Sharing) -> None:
        super().__init__()
        self.stem = linear(0, _WIDTH, _WIDTH)
        self.block = linear(1, _WIDTH, _WIDTH)
        self.head = linear(2, _WIDTH, 1)
        self.checkpoint, self.depth, self.shared = checkpoint, depth, shared

    def forward(self, crops: Tensor) -> Tensor:
        features = torch.cat([self._backbone(crop) for crop in crops])
        loss: Tensor = self.head(features).square().mean()
        return loss

    def _backbone(self, crop: Tensor) -> Tensor:
        segment: Callable[[Tensor], Tensor]
        segment = self._twice if self.shared == "in one checkpoint" else self._once
        for _ in range(self.depth):
            segment = partial(self.checkpoint, segment)
        hidden = segment(self.stem(crop))
        if self.shared == "in two checkpoints":
            return segment(hidden)
        return self._once(hidden) if self.shared == "outside" else hidden

    def _once(self, hidden: Tensor) -> Tensor:
        return torch.tanh(self.block(hidden))

    def _twice(self, hidden: Tensor) -> Tensor:
        return self._once(self._once(hidden))
