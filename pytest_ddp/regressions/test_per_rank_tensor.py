"""A distributed checkpoint saves only one rank's value of a key that all ranks use.

`dcp.save` takes tensors under equal keys to be replicas, so every rank loads that one value.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from pytest_ddp import RankContext, RegressionCase
from pytest_ddp.checks import assert_resumes

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/pytorch/pytorch/issues/120356", package="torch", affected=">=2.6"
)


def check(ddp: RankContext, key: str, folder: Path) -> None:
    """Check that a counter which differs between ranks survives being saved under `key`."""
    assert_resumes(
        make=lambda: {"tokens_seen": torch.zeros(1, device=ddp.device)},
        step=lambda state, number: state["tokens_seen"].add_(ddp.rank + 1),
        save=lambda state, path: dcp.save({key: state["tokens_seen"]}, checkpoint_id=path),
        load=lambda state, path: dcp.load({key: state["tokens_seen"]}, checkpoint_id=path),
        folder=folder,
    )


def test_ranks_load_anothers_value(
    ddp: RankContext, ddp_case: RegressionCase, ddp_tmp_path: Path
) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)tokens_seen differs.*a key or a file of"):
        check(ddp, "tokens_seen", ddp_tmp_path)


def test_remedy_is_a_key_for_each_rank(ddp: RankContext, ddp_tmp_path: Path) -> None:
    check(ddp, f"tokens_seen_{ddp.rank}", ddp_tmp_path)
