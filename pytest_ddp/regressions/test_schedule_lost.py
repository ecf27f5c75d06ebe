"""The checkpoint has the optimizer but not its scheduler, so a resume begins the schedule again."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import steps_left
from pytest_ddp.regressions.training import small_model, train_step

pytestmark = [
    pytest.mark.ddp(world_size=1),  # The bug needs no second rank.
    pytest.mark.ddp_case(
        report="https://github.com/PolymathicAI/the_well/issues/77",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, save_it: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    extra = {"schedule": schedule} if save_it else {}
    for step in steps_left(folder, 4, model=model, optimizer=optimizer, **extra):
        train_step(model, optimizer, step)
        schedule.step()


def test_the_rate_differs(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="lost the schedule"):
        assert_survives_preemption(ddp_group, partial(train, save_it=False))


def test_remedy_is_to_save_the_scheduler(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, save_it=True))
