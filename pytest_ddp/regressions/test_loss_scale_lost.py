"""The checkpoint lacks the GradScaler, so a resumed run begins again with the first loss scale."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import STEPS, steps_left
from pytest_ddp.regressions.training import own_device, own_rows, samples, small_model

pytestmark = [
    pytest.mark.ddp(world_size=1),  # The bug needs no second rank.
    pytest.mark.ddp_case(
        report="https://github.com/facebookresearch/co-tracker/pull/101",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, save_it: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(own_device().type, init_scale=2.0**20, backoff_factor=2.0**-10)
    for step in steps_left(folder, STEPS, model=model, **({"scaler": scaler} if save_it else {})):
        optimizer.zero_grad()
        # The first scale overflows in half precision, so a step that has it is skipped.
        output = model(own_rows(samples(12)) / step).half()
        scaler.scale((output.float() - 2).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def test_the_resumed_run_skips_a_step(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="lost the loss scale"):
        assert_survives_preemption(ddp_group, partial(train, save_it=False))


def test_remedy_is_to_save_the_scaler(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, save_it=True))
