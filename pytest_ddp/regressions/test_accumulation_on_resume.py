"""A resume skips one batch for each step taken, though with accumulation a step takes several."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import STEPS, steps_left
from pytest_ddp.regressions.training import own_rows, samples, small_model

pytestmark = [
    pytest.mark.ddp(world_size=1),  # The bug needs no second rank.
    pytest.mark.ddp_case(
        report="https://github.com/EleutherAI/gpt-neox/pull/308", package="torch", affected=">=2.6"
    ),
]

ACCUMULATION = 2


def train(folder: Path, *, count_batches: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches, position = samples(12 * ACCUMULATION * STEPS).split(12), None
    for step in steps_left(folder, STEPS, model=model):
        if position is None:
            position = (step - 1) * (ACCUMULATION if count_batches else 1)
        optimizer.zero_grad()
        for batch in batches[position : position + ACCUMULATION]:
            (model(own_rows(batch)).square().mean() / ACCUMULATION).backward()
        optimizer.step()
        position += ACCUMULATION


def test_batches_are_repeated(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(
        AssertionError, match="(?s)lost its place in the data.*already trained on"
    ):
        assert_survives_preemption(ddp_group, partial(train, count_batches=False))


def test_remedy_is_to_skip_every_micro_batch(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, count_batches=True))
