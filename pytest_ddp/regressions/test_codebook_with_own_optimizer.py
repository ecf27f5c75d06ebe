"""A codebook is stepped by an optimizer of its own, on gradients that nothing has reduced."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import own_device, own_rows, samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_sync=True),
    pytest.mark.ddp_case(
        report="https://github.com/lucidrains/vector-quantize-pytorch/issues/222",
        package="torch",
        affected=">=2.6",
    ),
]


def train(*, reduce_it: bool) -> None:
    encoder = DistributedDataParallel(small_model())
    codes = nn.Parameter(torch.eye(2, device=own_device()))
    optimizer = torch.optim.SGD([codes], lr=0.1)
    for rows in map(own_rows, samples(24).split(12)):
        optimizer.zero_grad()
        torch.cdist(encoder.module(rows).detach(), codes).amin(1).mean().backward()
        if reduce_it:
            assert codes.grad is not None
            dist.all_reduce(codes.grad.div_(dist.get_world_size()))
        optimizer.step()
        train_on(encoder, [rows])


def test_the_codebooks_diverge(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="unwrapped-parameter"):
        ddp_group.run(train, reduce_it=False)


def test_remedy_is_to_reduce_its_gradient(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, reduce_it=True)
