"""A distributed checkpoint is saved over the one before, and a kill leaves shards of both.

The old `.metadata` still fits them, so the mixture loads without an error.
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
from pytest_ddp.regressions.training import small_model, train_step

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/Lightning-AI/pytorch-lightning/issues/20012",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, folder_for_each_save: bool) -> None:
    """Take three steps, and save after the first two."""
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state: dict[str, Any] = {"model": model.state_dict(), "step": 0}
    if finished := sorted(folder.glob("*/.metadata")):
        dcp.load(state, checkpoint_id=finished[-1].parent)
    dist.barrier()
    for step in range(state["step"] + 1, 4):
        train_step(model, optimizer, step)
        if step < 3:
            name = f"step{step}" if folder_for_each_save else "last"
            dcp.save({**state, "step": step}, checkpoint_id=folder / name)


def test_old_and_new_shards_are_mixed(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match=r"a kill .* last/__\d_0\.distcp"):
        assert_survives_preemption(ddp_group, partial(train, folder_for_each_save=False))


def test_remedy_is_a_folder_for_each_save(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, folder_for_each_save=True))
