"""A data set's own NumPy generator is copied into each worker, so all augment alike.

torch seeds NumPy's global generator in each worker, but cannot know of this one.
"""

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_rng=True),
    pytest.mark.ddp_case(
        report="https://github.com/wolny/pytorch-3dunet/issues/32",
        package="torch",
        affected=">=2.6",
    ),
]


class Flipped(Dataset[torch.Tensor]):
    """Samples whose signs are flipped at random."""

    def __init__(self) -> None:
        self.rows, self.random = samples(24), numpy.random.RandomState(dist.get_rank())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index] * float(self.random.choice([-1, 1]))


def seed_worker(number: int) -> None:
    worker = get_worker_info()
    assert worker is not None
    assert isinstance(worker.dataset, Flipped)
    worker.dataset.random.seed(worker.seed % 2**32)


def train(*, seed_workers: bool) -> None:
    data, seed = Flipped(), seed_worker if seed_workers else None
    loader = DataLoader(
        data, 3, sampler=DistributedSampler(data), num_workers=2, worker_init_fn=seed
    )
    train_on(DistributedDataParallel(small_model()), loader)


def test_the_workers_flip_alike(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="the same random numbers, from dataset.random"):
        ddp_group.run(train, seed_workers=False)


def test_remedy_is_to_seed_each_worker(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, seed_workers=True)
