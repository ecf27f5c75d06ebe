"""Each rank gives its DistributedSampler its own seed, so their shards overlap and leave gaps."""

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_data=True),
    pytest.mark.ddp_case(
        report="https://github.com/mlcommons/training/pull/625", package="torch", affected=">=2.6"
    ),
]


def train(*, one_seed: bool) -> None:
    model, data = DistributedDataParallel(small_model()), TensorDataset(samples(96))
    seed = 0 if one_seed else dist.get_rank()
    loader = DataLoader(data, 8, sampler=DistributedSampler(data, seed=seed))
    train_on(model, (rows for (rows,) in loader))


def test_the_shards_overlap(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="seed is 0 on rank 0 and 1 on rank 1"):
        ddp_group.run(train, one_seed=False)


def test_remedy_is_one_seed(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, one_seed=True)
