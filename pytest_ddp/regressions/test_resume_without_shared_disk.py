"""Each rank looks for the checkpoint itself, and only the first node's disk has it."""

from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import STEPS, save_atomically
from pytest_ddp.regressions.training import small_model, train_step

pytestmark = [
    pytest.mark.ddp(world_size=2, nodes=2, shared_disk=False),
    pytest.mark.ddp_case(
        report="https://github.com/facebookresearch/detectron2/issues/1732",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, from_rank_0: bool) -> None:
    torch.manual_seed(0)
    model, path = DistributedDataParallel(small_model()), folder / "last.pt"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fresh: dict[str, Any] = {"model": model.state_dict(), "step": 0}
    states = [torch.load(path, map_location="cpu") if path.exists() else fresh]
    if from_rank_0:
        dist.broadcast_object_list(states)
    model.load_state_dict(states[0]["model"])
    for step in range(states[0]["step"] + 1, STEPS + 1):
        train_step(model, optimizer, step)
        if step == 2 and dist.get_rank() == 0:
            save_atomically({"model": model.state_dict(), "step": step}, path)


def test_only_the_first_node_resumes(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match=r"(?s)did not find .*last\.pt"):
        assert_survives_preemption(ddp_group, partial(train, from_rank_0=False))


def test_remedy_is_to_broadcast_the_checkpoint(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, from_rank_0=True))
