"""An EMA is updated after each micro-batch, so its decay depends on the gradient accumulation.

With the global batch kept the same, that depends on the number of ranks.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_rows, samples, small_model

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/SWivid/F5-TTS/issues/631", package="torch", affected=">=2.6"
    ),
]


def train(folder: Path, *, once_a_step: bool) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    model = DistributedDataParallel(small_model())
    ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    ema.update_parameters(model.module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in samples().split(4):
        micro_batches = own_rows(batch).split(2)
        for number, rows in enumerate(micro_batches, 1):
            (model(rows).square().mean() / len(micro_batches)).backward()
            if is_last := number == len(micro_batches):
                optimizer.step()
                optimizer.zero_grad()
            if is_last or not once_a_step:
                ema.update_parameters(model.module)
    return {name: value.cpu() for name, value in ema.module.state_dict().items()}


def test_the_average_differs(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="ema.n_averaged differs"):
        assert_same_training(ddp_group, partial(train, once_a_step=False))


def test_remedy_is_one_update_for_each_step(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, once_a_step=True))
