"""Two metrics share one tensor, so a loop that reduces each in place sums it twice."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import own_rows, samples, small_model, train_on

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/vllm-project/speculators/pull/759",
        package="torch",
        affected=">=2.6",
    ),
]


def train(folder: Path, *, clone_it: bool) -> dict[str, float]:
    torch.manual_seed(0)
    model, rows = small_model(), own_rows(samples(8))
    train_on(DistributedDataParallel(model), [rows])
    correct = (model(rows).argmax(1) == model(rows.round()).argmax(1)).sum().float()
    counts = {"full": correct, "conditional": correct.clone() if clone_it else correct}
    for count in counts.values():
        dist.all_reduce(count)
    return {name: count.item() / 8 for name, count in counts.items()}


def test_the_accuracy_doubles(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)value full .*reduced twice"):
        assert_same_training(ddp_group, partial(train, clone_it=False))


def test_remedy_is_a_tensor_for_each_metric(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, clone_it=True))
