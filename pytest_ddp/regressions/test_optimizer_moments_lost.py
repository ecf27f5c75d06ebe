"""A distributed load into a new AdamW restores no moments.

`dcp.load` fills only the keys that it is given, and AdamW has no state before its first step.
"""

from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import RegressionCase
from pytest_ddp.checks import assert_resumes
from pytest_ddp.regressions.training import small_model, train_step

pytestmark = [
    pytest.mark.ddp,
    pytest.mark.ddp_case(
        report="https://github.com/KempnerInstitute/KempnerForge/pull/115",
        package="torch",
        affected=">=2.6",
    ),
]


class Training:
    """Checkpoints a model and its AdamW through their own `state_dict`s, which has the bug."""

    def __init__(self) -> None:
        self.model = DistributedDataParallel(small_model())
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, number: int) -> None:
        train_step(self.model, self.optimizer, number)

    def gather(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def restore(self, model: Any, optimizer: Any) -> None:
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def save(self, path: Path) -> None:
        dcp.save(self.gather(), checkpoint_id=path)

    def load(self, path: Path) -> None:
        dcp.load(state := self.gather(), checkpoint_id=path)
        self.restore(**state)


class WithHelpers(Training):
    """Uses `get_state_dict` instead, which creates the optimizer's state before the load."""

    def gather(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def restore(self, model: Any, optimizer: Any) -> None:
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )


def test_the_moments_start_over(ddp_case: RegressionCase, ddp_tmp_path: Path) -> None:
    with ddp_case.reproduces(AssertionError, match="the optimizer's step for 0.weight is missing"):
        assert_resumes(Training, Training.step, Training.save, Training.load, folder=ddp_tmp_path)


def test_remedy_is_torchs_helpers(ddp_tmp_path: Path) -> None:
    assert_resumes(WithHelpers, Training.step, Training.save, Training.load, folder=ddp_tmp_path)
