"""The rank with one more batch hangs: its last backward waits for an all-reduce."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.checks import assert_in_sync
from pytest_ddp.regressions.training import small_model, train_step

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/pytorch/pytorch/issues/33148", package="torch", affected=">=2.6"
)


def train(*, extra: int = 1, join: bool = False) -> DistributedDataParallel:
    """Train for three steps, and for `extra` more on rank 1. `join` uses DDP's `join()`."""
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join() if join else nullcontext():
        for number in range(3 + extra * (dist.get_rank() == 1)):
            train_step(model, optimizer, number)
    return model


def test_the_longest_rank_waits(ddp_case: RegressionCase, ddp_group: GroupHandle) -> None:
    with ddp_case.reproduces(RankError, match="while rank 1 waited in DDP backward's all_reduce"):
        ddp_group.run(lambda: train() and None)


@pytest.mark.ddp(check_sync=True)
def test_remedy_is_join_or_equal_counts() -> None:
    assert_in_sync(train(join=True), gradients=False)
    assert_in_sync(train(extra=0))
