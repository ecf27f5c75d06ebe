"""A torchmetrics metric must give, over the ranks, what it gives on all the data."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

torchmetrics = pytest.importorskip("torchmetrics")


class MeanError(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, errors):
        self.total += errors.abs().sum()
        self.count += len(errors)

    def compute(self):
        return self.total / self.count


@settings(max_examples=20)
@given(errors=st.lists(st.integers(-100, 100), min_size=1))
def test_any_split_gives_the_mean_of_all(ddp, errors):
    metric = MeanError().to(ddp.device)
    metric.update(torch.tensor(errors[ddp.rank :: ddp.world_size], device=ddp.device))
    assert metric.compute().item() == pytest.approx(sum(map(abs, errors)) / len(errors))
