"""A batch sampler of the project's own knows nothing of ranks, so each gets all the batches."""

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_data=True),
    pytest.mark.ddp_case(
        report="https://github.com/openspeech-team/openspeech/issues/149",
        package="torch",
        affected=">=2.6",
    ),
]


def train(*, split_it: bool) -> None:
    data = TensorDataset(samples(24))
    batches = [[first, first + 1] for first in range(0, len(data), 2)]
    if split_it:
        batches = batches[dist.get_rank() :: dist.get_world_size()]
    loader = DataLoader(data, batch_sampler=batches)
    train_on(DistributedDataParallel(small_model()), (rows for (rows,) in loader))


def test_the_batches_are_the_same(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="(?s)the same samples.*batch_sampler yield"):
        ddp_group.run(train, split_it=False)


def test_remedy_is_a_share_for_each_rank(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, split_it=True)
