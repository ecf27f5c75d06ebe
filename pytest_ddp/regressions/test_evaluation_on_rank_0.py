"""Rank 0 alone evaluates through the DDP wrapper, and all ranks hang at the next barrier.

The wrapper's forward runs a collective. In the report, that came from rebuilding the gradient
buckets. Today the hang needs a model with buffers, which the forward broadcasts.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import own_device

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/pytorch/pytorch/issues/54059", package="torch", affected=">=2.6"
)


def train_and_evaluate(*, everyone: bool = False, unwrap: bool = False) -> None:
    """Train, and then evaluate on rank 0 or on `everyone`. `unwrap` evaluates through `.module`."""
    batch = torch.randn(4, 2, device=own_device())
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2, device=batch.device))
    model(batch).sum().backward()
    if everyone or dist.get_rank() == 0:
        with torch.no_grad():
            (model.module if unwrap else model).eval()(batch)
    dist.barrier()


def test_the_forward_is_a_collective(ddp_case: RegressionCase, ddp_group: GroupHandle) -> None:
    with ddp_case.reproduces(RankError, match="forward's broadcast on rank 0, barrier on rank"):
        ddp_group.run(train_and_evaluate)


@pytest.mark.ddp
def test_remedy_is_the_inner_module_or_all_ranks() -> None:
    train_and_evaluate(unwrap=True)
    train_and_evaluate(everyone=True)
