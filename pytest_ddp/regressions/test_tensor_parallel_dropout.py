"""Only one tensor-parallel rank runs the loader, whose draw puts its dropout out of step."""

from collections.abc import Iterator

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader, TensorDataset

from pytest_ddp import GroupHandle, RankError, RegressionCase
from pytest_ddp.regressions.training import own_device, samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(world_size=2, device="cpu", check_rng=True),
    pytest.mark.ddp_case(
        report="https://github.com/bigscience-workshop/Megatron-DeepSpeed/pull/276",
        package="torch",
        affected=">=2.6",
    ),
]


def from_rank_0(generator: torch.Generator | None) -> Iterator[torch.Tensor]:
    loader = DataLoader(TensorDataset(samples(8)), 4, generator=generator)
    batches = iter(loader) if dist.get_rank() == 0 else iter([[torch.empty(4, 4)]] * 2)
    for (rows,) in batches:
        dist.broadcast(rows, 0)
        yield rows


def train(*, own_generator: bool) -> None:
    torch.manual_seed(0)
    mesh, model = init_device_mesh(own_device().type, (2,)), small_model()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = nn.Sequential(parallel.parallelize_module(model, mesh, plan), nn.Dropout())
    train_on(model, from_rank_0(torch.Generator() if own_generator else None))


def test_the_masks_differ(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(RankError, match="different random numbers where they must agree"):
        ddp_group.run(train, own_generator=False)


def test_remedy_is_a_generator_for_the_loader(ddp_group: GroupHandle) -> None:
    ddp_group.run(train, own_generator=True)
