"""Saving is gated on local rank 0, so every node writes the same file.

The case needs two nodes, so it runs on two nodes of two ranks, whatever `--ddp-world-size` says.
"""

from pathlib import Path

import pytest
import torch

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.checks import assert_single_writer
from pytest_ddp.strategies import RankEnvironment

pytestmark = [
    pytest.mark.ddp(env=RankEnvironment("torchrun", [2, 2])),
    pytest.mark.ddp_case(
        report="https://github.com/NVIDIA/apex/issues/886", package="torch", affected=">=2.6"
    ),
]


def save(rank: int, folder: Path) -> None:
    """Save a checkpoint where `rank` is 0, and check that only one process wrote it."""
    with assert_single_writer(folder):
        if rank == 0:
            torch.save(torch.nn.Linear(2, 1).state_dict(), folder / "checkpoint.pt")


def test_local_rank_and_its_remedy(
    ddp: RankContext, ddp_case: RegressionCase, ddp_tmp_path: Path
) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)ranks 0, 2 wrote.*local rank 0 of its"):
        save(ddp.local_rank, ddp_tmp_path)
    save(ddp.rank, ddp_tmp_path)  # In the same test, since these ranks take seconds to start.
