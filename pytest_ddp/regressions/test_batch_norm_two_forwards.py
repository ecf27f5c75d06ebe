"""Under DDP, one backward after two forwards through BatchNorm fails on an inplace operation.

The error says "modified by an inplace operation". The second forward's broadcast of the buffers
rewrote the statistics that the first had saved for its backward. torch 2.13 leaves their version
counters alone, and this case guards that fix.
"""

import pytest
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.checks import assert_in_sync

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/pytorch/pytorch/issues/175024",
    package="torch",
    affected=">=2.6,<2.13",
    fixed="2.13",
)


def discriminator(ddp: RankContext) -> tuple[DistributedDataParallel, Tensor, Tensor]:
    """Return a GAN's discriminator under DDP, with a real and a fake batch for it."""
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).to(ddp.device)
    real, fake = torch.randn(2, 4, 2, device=ddp.device)
    return DistributedDataParallel(model), real, fake


def test_one_backward_follows_two_forwards(ddp: RankContext, ddp_case: RegressionCase) -> None:
    model, real, fake = discriminator(ddp)
    with ddp_case.reproduces(RuntimeError, match="modified by an inplace operation"):
        (model(real).square().mean() - model(fake).square().mean()).backward()
        assert_in_sync(model)


def test_remedy_is_a_backward_for_each(ddp: RankContext) -> None:
    model, real, fake = discriminator(ddp)
    model(real).square().mean().backward()
    (-model(fake).square().mean()).backward()
    assert_in_sync(model)
