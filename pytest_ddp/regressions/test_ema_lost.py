"""The checkpoint lacks the EMA, so a resume starts it again from the trained weights."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import STEPS, steps_left
from pytest_ddp.regressions.training import small_model, train_step

pytestmark = [
    pytest.mark.ddp(world_size=1),  # The bug needs no second rank.
    pytest.mark.ddp_case(
        report="https://github.com/ai2cm/ace/issues/349", package="torch", affected=">=2.6"
    ),
]


def train(folder: Path, *, save_it: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for step in steps_left(folder, STEPS, model=model, **({"ema": ema} if save_it else {})):
        train_step(model, optimizer, step)
        ema.update_parameters(model.module)


def test_the_average_starts_again(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="lost an EMA"):
        assert_survives_preemption(ddp_group, partial(train, save_it=False))


def test_remedy_is_to_save_the_average(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, save_it=True))
