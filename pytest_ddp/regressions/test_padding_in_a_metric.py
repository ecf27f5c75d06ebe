"""The ranks' validation results are merged with the images that the sampler has repeated."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_same_training
from pytest_ddp.regressions.training import (
    own_device,
    own_rows,
    samples,
    small_model,
    train_on,
)

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/roboflow/rf-detr/issues/1507", package="torch", affected=">=2.6"
    ),
]


def train(folder: Path, *, once_each: bool) -> None:
    torch.manual_seed(0)
    model = small_model()
    train_on(DistributedDataParallel(model), [own_rows(samples(4))])
    images = TensorDataset(torch.arange(5), samples(5))
    own: list[tuple[int, float]] = []
    with torch.no_grad():
        for number, image in DataLoader(images, sampler=DistributedSampler(images, shuffle=False)):
            own.append((number.item(), model(image.to(own_device())).norm().item()))
    gathered = [own] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    merged = [pair for part in gathered for pair in part]
    scores = [score for _, score in (dict(merged).items() if once_each else merged)]
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps({"score": sum(scores) / len(scores)}))


def test_an_image_counts_twice(ddp_group: GroupHandle, ddp_case: RegressionCase) -> None:
    with ddp_case.reproduces(AssertionError, match="(?s)score.*pads 5 samples to 6"):
        assert_same_training(ddp_group, partial(train, once_each=False))


def test_remedy_is_one_result_for_each_image(ddp_group: GroupHandle) -> None:
    assert_same_training(ddp_group, partial(train, once_each=True))
