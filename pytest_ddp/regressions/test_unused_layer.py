"""An unused layer leaves the used one unsynchronized at step 1; the error comes only at step 2.

DDP reduces a bucket once all its parameters have a gradient, and the unused layer's never do.
"""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.checks import assert_in_sync

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/pytorch/pytorch/issues/112152", package="torch", affected="2.13"
)


class Model(nn.Module):
    """Has two layers, and its forward pass uses only one."""

    def __init__(self) -> None:
        super().__init__()
        self.used, self.unused = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, batch: torch.Tensor) -> object:
        return self.used(batch).sum()


def test_the_first_step_is_silently_local(ddp: RankContext, ddp_case: RegressionCase) -> None:
    model = DistributedDataParallel(Model().to(ddp.device))
    model(torch.randn(4, 2, device=ddp.device)).backward()
    with ddp_case.reproduces(AssertionError, match=r"(?s)of used\.weight.*unused\.weight.* got no"):
        assert_in_sync(model)
    with ddp_case.reproduces(RuntimeError, match="Expected to have finished reduction"):
        model(torch.randn(4, 2, device=ddp.device))


def test_remedy_is_find_unused_parameters(ddp: RankContext) -> None:
    model = DistributedDataParallel(Model().to(ddp.device), find_unused_parameters=True)
    for _ in range(2):
        model(torch.randn(4, 2, device=ddp.device)).backward()
        assert_in_sync(model)
