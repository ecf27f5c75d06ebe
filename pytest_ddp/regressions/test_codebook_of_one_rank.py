"""A quantizer updates its codebook from the rank's own batch, so only rank 0's samples count."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_device, own_rows, samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/espnet/espnet/pull/6284", package="torch", affected=">=2.6"
    ),
]


class Quantizer(nn.Module):
    """Has a single code, which is a moving average of the inputs."""

    code: torch.Tensor

    def __init__(self, reduce_it: bool) -> None:
        super().__init__()
        self.reduce_it = reduce_it
        self.register_buffer("code", torch.zeros(4))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        residuals, assigned = rows - self.code, rows.mean(0)
        if self.reduce_it:
            dist.all_reduce(assigned := assigned / dist.get_world_size())
        self.code.mul_(0.9).add_(assigned, alpha=0.1)
        return residuals


def train(folder: Path, *, reduce_it: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(Quantizer(reduce_it), small_model()).to(own_device())
    train_on(DistributedDataParallel(model), map(own_rows, samples(8).split(4)))


def test_the_code_differs(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)buffer .*code.*from its own batch"):
        assert_same_training(ddp_group, partial(train, reduce_it=False))


def test_remedy_is_to_reduce_the_statistics(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, reduce_it=True))
