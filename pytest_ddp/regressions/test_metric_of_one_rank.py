"""Rank 0 logs a metric of its own shard, so the curve depends on the number of ranks."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import wandb
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_rows, samples, small_model

pytestmark = [
    pytest.mark.usefixtures("wandb_server"),
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/huggingface/trl/issues/2468", package="torch", affected=">=2.6"
    ),
]


def train(folder: Path, *, reduce_it: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    reward = model(own_rows(samples(4))).mean()
    (-reward).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    reward = reward.detach()
    if reduce_it:
        dist.all_reduce(reward := reward / dist.get_world_size())
    if dist.get_rank() == 0:
        with wandb.init() as run:
            run.log({"rewards/chosen": reward.item()})


def test_the_logged_value_differs(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="rewards/chosen at step 0"):
        assert_same_training(ddp_group, partial(train, reduce_it=False))


def test_remedy_is_to_reduce_it_first(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, reduce_it=True))
