"""All ranks have one seed, so a flow-matching model trains on the same noise and times on each."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import own_rows, samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(check_rng=True),
    pytest.mark.ddp_case(
        report="https://github.com/Robbyant/lingbot-vla-v2/issues/41",
        package="torch",
        affected=">=2.6",
    ),
]


def with_noise(actions: torch.Tensor) -> torch.Tensor:
    times = torch.rand(len(actions), 1, device=actions.device)
    return torch.lerp(actions, torch.randn_like(actions), times)


def train(*, add_the_rank: bool) -> None:
    torch.manual_seed(42 + dist.get_rank() if add_the_rank else 42)
    model = DistributedDataParallel(small_model())
    train_on(model, (with_noise(own_rows(batch)) for batch in samples(24).split(12)))


def test_the_noise_is_the_same(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="train on the same random numbers"):
        ddp_group.run(train, add_the_rank=False)


def test_remedy_is_a_seed_for_each_rank(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, add_the_rank=True)
