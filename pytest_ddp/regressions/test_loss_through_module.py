"""A loss computed through `.module` bypasses DDP, so the ranks' models silently diverge."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import small_model, train_step

pytestmark = [
    pytest.mark.ddp(check_sync=True),
    pytest.mark.ddp_case(
        report="https://github.com/k2-fsa/icefall/issues/226", package="torch", affected=">=2.6"
    ),
]


def train(*, unwrap: bool) -> None:
    """Train for three steps, through `.module` if `unwrap` and otherwise through the wrapper."""
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(3):
        train_step(model.module if unwrap else model, optimizer, number)


def test_replicas_diverge(ddp_case: RegressionCase, ddp_group: GroupHandle) -> None:
    with ddp_case.reproduces(RankError, match="(?s)differ after optimizer step 1.*never reduced"):
        ddp_group.run(train, unwrap=True)


def test_remedy_is_to_call_the_wrapper() -> None:
    train(unwrap=False)
