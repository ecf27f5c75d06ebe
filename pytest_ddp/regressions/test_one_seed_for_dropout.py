"""All ranks have one seed, so they drop the same elements in each step."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import own_rows, samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_rng=True),
    pytest.mark.ddp_case(
        report="https://github.com/huggingface/transformers/issues/31412",
        package="torch",
        affected=">=2.6",
    ),
]


def train(*, add_the_rank: bool) -> None:
    torch.manual_seed(7 + dist.get_rank() if add_the_rank else 7)
    model = DistributedDataParallel(nn.Sequential(nn.Dropout(), small_model()))
    train_on(model, map(own_rows, samples(96).split(48)))


def test_the_masks_are_the_same(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="same-dropout"):
        ddp_group.run(train, add_the_rank=False)


def test_remedy_is_a_seed_for_each_rank(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, add_the_rank=True)
