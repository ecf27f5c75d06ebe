"""The checkpoint has only rank 0's random state, and a resume gives that to every rank."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption
from pytest_ddp.regressions.resumable import STEPS, steps_left
from pytest_ddp.regressions.training import samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/radixark/miles/pull/3187", package="torch", affected=">=2.6"
    ),
]


class RandomState:
    """The state of the CPU's generator, as a part of a checkpoint."""

    def __init__(self, each_rank: bool) -> None:
        self.source = dist.get_rank() if each_rank else 0

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        states = [torch.get_rng_state()] * dist.get_world_size()
        dist.all_gather_object(states, states[0])
        return {"ranks": states}

    def load_state_dict(self, state: dict[str, list[torch.Tensor]]) -> None:
        torch.set_rng_state(state["ranks"][self.source].cpu())


def train(folder: Path, *, each_rank: bool) -> None:
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(small_model())
    for _ in steps_left(folder, STEPS, model=model, random=RandomState(each_rank)):
        train_on(model, [nn.functional.dropout(samples(8))])


def test_the_other_ranks_draw_anew(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="lost the random state.*rank 1"):
        assert_survives_preemption(ddp_group, partial(train, each_rank=False))


def test_remedy_is_a_state_for_each_rank(ddp_group: GroupHandle) -> None:
    assert_survives_preemption(ddp_group, partial(train, each_rank=True))
