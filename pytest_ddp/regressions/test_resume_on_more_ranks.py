"""The loader's position is saved under a key for each rank, so more ranks cannot load it.

The case goes from one rank to two, whatever `--ddp-world-size` says.
"""

from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.training import own_device, small_model

pytestmark = [
    pytest.mark.ddp(world_size=1),
    pytest.mark.ddp_case(
        report="https://github.com/pytorch/torchtitan/issues/811", package="torch", affected=">=2.6"
    ),
]


def train(folder: Path, *, key_for_each_rank: bool) -> None:
    """Train on two batches, and save after the first."""
    torch.manual_seed(0)
    model, rank, size = (
        DistributedDataParallel(small_model()),
        dist.get_rank(),
        dist.get_world_size(),
    )
    batches = torch.randn(2, 4, 4).to(own_device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    key = f"loader_of_rank_{rank}" if key_for_each_rank else "batches_done"
    state: dict[str, Any] = {"model": model.state_dict(), key: 0}
    if (folder / ".metadata").exists():
        dcp.load(state, checkpoint_id=folder)
    for number in range(state[key], len(batches)):
        optimizer.zero_grad()
        model(batches[number, rank::size]).square().mean().backward()
        optimizer.step()
        if number == 0:
            dcp.save({**state, key: 1}, checkpoint_id=folder)


def test_a_new_rank_finds_no_position(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    job = partial(train, key_for_each_rank=True)
    with ddp_case.reproduces(AssertionError, match="Missing key.*loader_of_rank_1"):
        assert_survives_preemption(ddp_group, job, resume_world_size=2)


def test_remedy_is_one_global_position(ddp_group: GroupHandle) -> None:
    job = partial(train, key_for_each_rank=False)
    assert_survives_preemption(ddp_group, job, resume_world_size=2)
