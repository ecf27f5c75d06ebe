"""A resume begins with the epoch that its checkpoint has finished, so that is trained twice."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import save_atomically
from pytest_ddp.regressions.training import own_device, own_rows, samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(world_size=1),  # The bug needs no second rank.
    pytest.mark.ddp_case(
        report="https://github.com/facebookresearch/FFCV-SSL/pull/3",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, add_one: bool) -> None:
    torch.manual_seed(0)
    model, path, first = DistributedDataParallel(small_model()), folder / "last.pt", 0
    if path.exists():
        state = torch.load(path, map_location=own_device())
        model.load_state_dict(state["model"])
        first = state["epoch"] + 1 if add_one else state["epoch"]
    for epoch in range(first, 3):
        train_on(model, [own_rows(samples(12))])
        if epoch == 1 and dist.get_rank() == 0:
            save_atomically({"model": model.state_dict(), "epoch": epoch}, path)


def test_the_job_trains_an_epoch_more(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="lost the count of steps"):
        assert_survives_preemption(ddp_group, partial(train, add_one=False))


def test_remedy_is_to_begin_with_the_next(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, add_one=True))
