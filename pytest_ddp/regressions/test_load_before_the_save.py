"""Rank 0 saves the best model at the last step, and the others load it with no barrier between.

As a rule they have enough else to do first, and so an ordinary run passes.
"""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_ddp import GroupHandle, RankError, RegressionCase

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/huggingface/transformers/issues/12369",
    package="torch",
    affected=">=2.6",
)


def end_training(folder: Path, *, with_barrier: bool) -> None:
    model = torch.nn.Linear(2, 1)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), folder / "best.pt")
    else:
        time.sleep(0.2)
    if with_barrier:
        dist.barrier()
    model.load_state_dict(torch.load(folder / "best.pt"))


def test_the_load_may_come_first(
    ddp_group: GroupHandle, ddp_case: RegressionCase, tmp_path: Path
) -> None:
    # On a busy machine the first run may lose the race by itself, and then names it as a suspect.
    with ddp_case.reproduces(RankError, match=r"(?s)race.*rank \d reads best\.pt"):
        ddp_group.using(explore=True).run(end_training, tmp_path, with_barrier=False)


def test_remedy_is_a_barrier(ddp_group: GroupHandle, tmp_path: Path) -> None:
    ddp_group.using(explore=True).run(end_training, tmp_path, with_barrier=True)
