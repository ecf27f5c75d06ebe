"""Each rank divides its loss by its own count of tokens, so short texts weigh too much."""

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
        report="https://github.com/huggingface/transformers/issues/34242",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, count_globally: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    is_token = own_rows(torch.tensor([[1.0, 1.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]]))
    losses, count = model(own_rows(samples(4))).square() * is_token, is_token.sum()
    if count_globally:
        dist.all_reduce(count := count / dist.get_world_size())
    (losses.sum() / count).backward()
    torch.optim.AdamW(model.parameters()).step()


def test_the_gradient_depends_on_the_split(
    ddp_group: GroupHandle, ddp_case: RegressionCase
) -> None:
    with ddp_case.reproduces(AssertionError, match="a count that differs by rank"):
        assert_same_training(ddp_group, partial(train, count_globally=False))


def test_remedy_is_a_global_count(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, count_globally=True))
