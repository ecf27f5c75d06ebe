"""Training logs at all ranks' count of samples and evaluation at one rank's, which W&B drops."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import wandb
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_device, own_rows, samples, small_model, train_on

pytestmark = [
    pytest.mark.usefixtures("wandb_server"),
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/Emerge-Lab/PufferDrive/pull/468",
        package="wandb",
        affected=">=0.22",
    ),
]


def train(folder: Path, *, one_count: bool) -> None:
    torch.manual_seed(0)
    model, batch = small_model(), samples(4)
    train_on(DistributedDataParallel(model), [rows := own_rows(batch)])
    if dist.get_rank() == 0:
        with wandb.init() as run:
            run.log({"epoch": 1}, step=len(batch))
            reward = model(batch.to(own_device())).mean().item()
            run.log({"eval/reward": reward}, step=len(batch if one_count else rows))


def test_the_evaluation_is_missing(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)eval/reward.*step was behind"):
        assert_same_training(ddp_group, partial(train, one_count=False))


def test_remedy_is_one_count_for_all_rows(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, one_count=True))
