"""DataParallel's gather raises TypeError on plain numbers in a step's output.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/1861

gather treats whatever is not a tensor, a dict or None as a sequence to zip.
"""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import nn

from pytest_ddp import virtual_devices


class Step(nn.Linear):
    def __init__(self, number: Callable[[int], object]) -> None:
        super().__init__(2, 1)
        self.number = number

    def forward(self, batch: torch.Tensor) -> Any:
        logs = {"size": self.number(len(batch))}
        return {"loss": super().forward(batch).sum(0), "log": logs, "progress_bar": logs}


def test_a_number_in_the_output_raises() -> None:
    with virtual_devices(2), pytest.raises(TypeError, match="'int' object is not iterable"):
        nn.DataParallel(Step(int))(torch.ones(3, 2))


def test_remedy_is_to_return_tensors() -> None:
    with virtual_devices(2):
        output = nn.DataParallel(Step(lambda size: torch.tensor([size])))(torch.ones(3, 2))
    assert output["log"]["size"].tolist() == [2, 1]
