"""Each rank stops at the step in which its own SIGTERM comes, and one goes on without the other."""

import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import train
from pytest_ddp.regressions.training import own_device

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/Lightning-AI/pytorch-lightning/issues/20806",
    package="torch",
    affected=">=2.6",
)


def train_until_sigterm(folder: Path, *, agree: bool) -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))

    def should_stop() -> bool:
        count = torch.tensor(len(signals), device=own_device())
        if agree:
            dist.all_reduce(count)
        return bool(count)

    train(folder, should_stop=should_stop)


def test_the_ranks_part_ways(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="SIGTERM to rank 0 .* its ranks then disagree"):
        assert_survives_preemption(ddp_group, partial(train_until_sigterm, agree=False))


def test_remedy_is_to_agree_in_each_step(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train_until_sigterm, agree=True))
