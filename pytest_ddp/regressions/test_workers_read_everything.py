"""Each of a loader's workers reads all of a stream, so every sample comes once for each."""

from collections.abc import Iterator

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_data=True),
    pytest.mark.ddp_case(
        report="https://github.com/huggingface/datasets/issues/3423",
        package="torch",
        affected=">=2.6",
    ),
]


class Stream(IterableDataset[torch.Tensor]):
    """This rank's share of the samples."""

    def __init__(self, *, by_worker: bool) -> None:
        self.rows, self.by_worker = samples(24)[dist.get_rank() :: dist.get_world_size()], by_worker

    def __iter__(self) -> Iterator[torch.Tensor]:
        if self.by_worker and (worker := get_worker_info()):
            return iter(self.rows[worker.id :: worker.num_workers].unbind())
        return iter(self.rows.unbind())


def train(*, by_worker: bool) -> None:
    loader = DataLoader(Stream(by_worker=by_worker), 3, num_workers=2)
    train_on(DistributedDataParallel(small_model()), loader)


def test_samples_come_twice(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="workers 0 and 1 of rank 0 yield the same samples"):
        ddp_group.run(train, by_worker=False)


def test_remedy_is_a_share_for_each_worker(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, by_worker=True)
