"""DistributedSampler pads the shards with repeats, so accuracy depends on the world size."""

from collections.abc import Iterable

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.checks import assert_partitions

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/pytorch/pytorch/issues/25162", package="torch", affected=">=2.6"
)


def hits(ddp: RankContext) -> TensorDataset:
    """Return a dataset that says whether each prediction is right; only the first one is.

    Its length leaves one sample over when split between the ranks, so the sampler pads by repeating
    that first one.
    """
    return TensorDataset(torch.arange(3 * ddp.world_size + 1) == 0)


def accuracy(ddp: RankContext, loader: Iterable[list[torch.Tensor]]) -> float:
    """Return the share of right predictions among the samples of all ranks."""
    shards = ddp.gather([hit for (batch,) in loader for hit in batch.tolist()])
    return float(sum(map(sum, shards)) / sum(map(len, shards)))


def test_repeats_are_counted(ddp: RankContext, ddp_case: RegressionCase) -> None:
    data = hits(ddp)
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data, shuffle=False))
    with ddp_case.reproduces(AssertionError, match="(?s)too often: index 0.*pads the") as replay:
        assert_partitions(loader, equal_steps=False)
    assert (accuracy(ddp, loader) == 1 / len(data)) == (replay.error is None)


def test_remedy_is_to_drop_the_repeats(ddp: RankContext) -> None:
    data = hits(ddp)
    loader = DataLoader(data, batch_size=2, sampler=range(ddp.rank, len(data), ddp.world_size))
    assert_partitions(loader, equal_steps=False)
    assert accuracy(ddp, loader) == 1 / len(data)
