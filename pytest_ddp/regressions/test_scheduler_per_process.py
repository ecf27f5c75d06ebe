"""A scheduler that accelerate has prepared advances once for each process, in every step."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_rows, samples, small_model

with suppress(ImportError):  # Here, so that each run's new ranks need not import it.
    import accelerate

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/huggingface/accelerate/issues/2142",
        package="accelerate",
        affected=">=1",
    ),
]


def train(folder: Path, *, scale_the_length: bool) -> None:
    torch.manual_seed(0)
    accelerator, model = accelerate.Accelerator(), small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    length = 4 * dist.get_world_size() if scale_the_length else 4
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, length)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for batch in samples().split(4):
        optimizer.zero_grad()
        accelerator.backward(model(own_rows(batch)).square().mean())
        optimizer.step()
        scheduler.step()


def test_the_schedule_runs_too_fast(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(
        AssertionError, match=r"(?s)step 2: the learning rate.*advances 2 times"
    ):
        assert_same_training(ddp_group, partial(train, scale_the_length=False))


def test_remedy_is_to_scale_its_length(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, scale_the_length=True))
