"""Running totals are reduced after each batch, so earlier batches count ever more often."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import (
    own_device,
    own_rows,
    samples,
    small_model,
    train_on,
)

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/facebookresearch/fairchem/pull/75",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, at_the_end: bool) -> None:
    torch.manual_seed(0)
    model = small_model()
    train_on(DistributedDataParallel(model), [own_rows(samples(4))])
    totals, batches = torch.zeros(2, device=own_device()), samples(12).split(4)
    for batch in batches:
        with torch.no_grad():
            errors = model(own_rows(batch)).abs()
        totals[0] += errors.sum()
        totals[1] += errors.numel()
        if batch is batches[-1] or not at_the_end:
            dist.all_reduce(totals)
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps({"mae": float(totals[0] / totals[1])}))


def test_the_error_differs(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)mae.*totals are reduced twice"):
        assert_same_training(ddp_group, partial(train, at_the_end=False))


def test_remedy_is_to_reduce_once(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, at_the_end=True))
