"""Only a rank's own part of a gather has a gradient, and DDP then averages these parts.

So the gradient of a contrastive loss is too small, by a factor of the world size.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_rows, samples, small_model

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/JohnGiorgi/DeCLUTR/pull/212", package="torch", affected=">=2.6"
    ),
]


def train(folder: Path, *, rescale: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    own = model(own_rows(samples(4)))
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own.detach())
    parts[dist.get_rank()] = own
    embeddings = torch.cat(parts)
    loss = -(embeddings @ embeddings.T).log_softmax(1).diagonal().mean()
    (loss * len(parts) if rescale else loss).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_the_gradient_is_halved(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="2 times too small: the all_gather"):
        assert_same_training(ddp_group, partial(train, rescale=False))


def test_remedy_is_to_multiply_by_the_world_size(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, rescale=True))
