"""Without `set_epoch`, a DistributedSampler shuffles in the same order in every epoch."""

import pytest
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_data=True),
    pytest.mark.ddp_case(
        report="https://github.com/pytorch/pytorch/issues/31771", package="torch", affected=">=2.6"
    ),
]


def train(*, set_epoch: bool) -> None:
    model, data = DistributedDataParallel(small_model()), TensorDataset(samples())
    sampler: DistributedSampler[int] = DistributedSampler(data)
    for epoch in range(2):
        if set_epoch:
            sampler.set_epoch(epoch)
        train_on(model, (rows for (rows,) in DataLoader(data, 2, sampler=sampler)))


def test_the_order_repeats(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="the same order in epochs 1 and 2"):
        ddp_group.run(train, set_epoch=False)


def test_remedy_is_set_epoch(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, set_epoch=True)
