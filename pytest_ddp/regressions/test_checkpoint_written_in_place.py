"""A checkpoint is written under its final name, so a kill during the save leaves a broken one."""

from functools import partial

import pytest
import torch

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import save_atomically, train

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/Lightning-AI/pytorch-lightning/issues/688",
    package="torch",
    affected=">=2.6",
)


def test_a_kill_ruins_the_checkpoint(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match=r"(?s)rank 0 creates last\.pt.*EOFError"):
        assert_survives_preemption(ddp_group, partial(train, save=torch.save))


def test_remedy_is_to_rename_a_whole_file(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, save=save_atomically))
