"""The sampler is given the local rank, so each node trains on the same shards.

The case runs on two virtual nodes of one rank each.
"""

import os

import pytest
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(world_size=2, nodes=2, check_data=True),
    pytest.mark.ddp_case(
        report="https://github.com/vllm-project/speculators/pull/427",
        package="torch",
        affected=">=2.6",
    ),
]


def train(*, global_rank: bool) -> None:
    rank = int(os.environ["RANK" if global_rank else "LOCAL_RANK"])
    data = TensorDataset(samples(24))
    loader = DataLoader(data, 3, sampler=DistributedSampler(data, rank=rank))
    train_on(DistributedDataParallel(small_model()), (rows for (rows,) in loader))


def test_two_nodes_have_one_shard(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="(?s)the same samples.*Samplers have rank=0"):
        ddp_group.run(train, global_rank=False)


def test_remedy_is_the_global_rank(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, global_rank=True)
