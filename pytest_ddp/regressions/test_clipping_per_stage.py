"""Each stage of a pipeline clips by the norm of its own gradients, and not of the whole model's."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_device, samples, small_model

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/pytorch/torchtitan/issues/596", package="torch", affected=">=2.6"
    ),
]


def train(folder: Path, *, reduce_the_norm: bool) -> None:
    from torch.distributed import pipelining

    torch.manual_seed(0)
    model, rows, rank = small_model(), samples(4).to(own_device()), dist.get_rank()
    target = 5 * rows[:, :2]
    if dist.get_world_size() == 1:
        mse_loss(model(rows), target).backward()
    else:
        layers = list(model.children())
        model = nn.Sequential(*(layers[2:] if rank else layers[:2]))
        stage = pipelining.PipelineStage(model, rank, 2, own_device())
        # Older releases do not divide the gradients by the number of micro-batches.
        schedule = pipelining.ScheduleGPipe(stage, 2, lambda *pair: mse_loss(*pair) / 2)
        vars(schedule)["scale_grads"] = False
        schedule.step(target=target) if rank else schedule.step(rows)
    squared = (
        nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]) ** 2
    )
    if reduce_the_norm:
        dist.all_reduce(squared)
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, squared.sqrt())
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_each_stage_has_its_own_factor(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(
        AssertionError, match=r"(?s)step 1: parameter.*the norm of its own stage"
    ):
        assert_same_training(ddp_group, partial(train, reduce_the_norm=False))


def test_remedy_is_to_reduce_the_norm(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, reduce_the_norm=True))
