"""DDP marks a variable ready twice, on a checkpointed backbone with several crops.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/14533

Each reentrant checkpoint runs a backward pass of its own, so a block that saw several crops
tells DDP several times that its gradients are ready.
"""

import copy
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from pytest_ddp import RankContext

CROPS = 2 + 6


class MultiCrop(nn.Module):
    def __init__(self, *, reentrant: bool | None) -> None:
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.reentrant = reentrant

    def forward(self, crops: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.head(torch.cat([self.backbone(crop) for crop in crops])).mean()
        return loss

    def backbone(self, crop: torch.Tensor) -> Any:
        if self.reentrant is None:
            return self.block(self.stem(crop))
        return checkpoint(self.block, self.stem(crop), use_reentrant=self.reentrant)


def test_reentrant_checkpoint_marks_a_variable_ready_twice(ddp: RankContext) -> None:
    model = DistributedDataParallel(MultiCrop(reentrant=True).to(ddp.device))
    loss = model(torch.randn(CROPS, 2, 4, device=ddp.device))
    with pytest.raises(RuntimeError, match="Expected to mark a variable ready only once"):
        loss.backward()


@pytest.mark.parametrize(
    ("reentrant", "static_graph"),
    [(None, False), (False, False), (True, True)],
    ids=["no-checkpoint", "use_reentrant=False", "static_graph=True"],
)
def test_remedy_gives_the_gradients_of_one_process(
    ddp: RankContext, reentrant: bool | None, static_graph: bool
) -> None:
    module = MultiCrop(reentrant=reentrant).to(ddp.device)
    model = DistributedDataParallel(module, static_graph=static_graph)
    reference = MultiCrop(reentrant=None).to(ddp.device)
    reference.load_state_dict(copy.deepcopy(module.state_dict()))
    for _ in range(3):
        crops = torch.randn(CROPS, 2, 4)
        model(crops.to(ddp.device)).backward()
        reference(torch.cat(ddp.gather(crops), dim=1).to(ddp.device)).backward()
        for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
