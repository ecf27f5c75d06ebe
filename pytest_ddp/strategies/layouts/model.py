"""The model and the data that a `CheckpointLayout` trains.

The model runs its layers on several *crops*, which are separate inputs that share a backward pass,
like the views of an image in self-supervised learning.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ddp.strategies.layouts.fields import Sharing
from pytest_ddp.strategies.support.seeded import seeded_linear, seeded_tensor

_WIDTH = 4
_ROWS_PER_RANK = 2


def make_crops(count: int, batch: int, ranks: range) -> Tensor:
    """Return the rows that `ranks` have of batch number `batch`, as crops x rows x features."""
    seeds = [1000 * (batch + 1) + rank for rank in ranks]
    return torch.cat([seeded_tensor(s, count, _ROWS_PER_RANK, _WIDTH) for s in seeds], dim=1)


class MultiCropModel(nn.Module):
    """Runs the stem and the block on each crop, and the head on all crops. It returns the loss."""

    def __init__(self, checkpoint: Callable[..., Any], depth: int, shared: Sharing) -> None:
        """The block runs inside `depth` nested calls of `checkpoint`."""
        super().__init__()
        self.stem = seeded_linear(0, _WIDTH, _WIDTH)
        self.block = seeded_linear(1, _WIDTH, _WIDTH)
        self.head = seeded_linear(2, _WIDTH, 1)
        self.checkpoint, self.depth, self.shared = checkpoint, depth, shared

    def forward(self, crops: Tensor) -> Tensor:
        features = torch.cat([self._backbone(crop) for crop in crops])
        loss: Tensor = self.head(features).square().mean()
        return loss

    def _backbone(self, crop: Tensor) -> Tensor:
        segment: Callable[[Tensor], Tensor]
        segment = self._run_block_twice if self.shared == "in one checkpoint" else self._run_block
        for _ in range(self.depth):
            segment = partial(self.checkpoint, segment)
        hidden = segment(self.stem(crop))
        if self.shared == "in two checkpoints":
            return segment(hidden)
        return self._run_block(hidden) if self.shared == "outside" else hidden

    def _run_block(self, hidden: Tensor) -> Tensor:
        return torch.tanh(self.block(hidden))

    def _run_block_twice(self, hidden: Tensor) -> Tensor:
        return self._run_block(self._run_block(hidden))
