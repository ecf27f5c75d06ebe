"""`ReduceLROnPlateau` follows each rank's own loss, so the ranks lower their rates apart."""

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
        report="https://github.com/lucidrains/DALLE-pytorch/issues/268",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, reduce_it: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    # In step 2 the mean loss falls, and that of the second sample rises.
    targets = torch.tensor([[9.0, 1.0], [3.0, 4.0], [1.0, 1.0]])
    for batch, target in zip(samples(6).split(2), targets, strict=True):
        optimizer.zero_grad()
        loss = (model(own_rows(batch)).mean(1) - own_rows(target)).square().mean()
        loss.backward()
        optimizer.step()
        loss = loss.detach()
        if reduce_it:
            dist.all_reduce(loss := loss / dist.get_world_size())
        schedule.step(loss.item())


def test_one_rank_lowers_its_rate(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)step 3: .*now differ.*not reduced"):
        assert_same_training(ddp_group, partial(train, reduce_it=False))


def test_remedy_is_to_follow_the_mean_loss(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, reduce_it=True))
