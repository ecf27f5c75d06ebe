"""`ReplicaOutputs` describes a forward's outputs, and passes them through DataParallel."""

import copy
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ddp._common.arguments import require_count
from pytest_ddp._virtual.devices import virtual_devices
from pytest_ddp.strategies.outcome import Outcome
from pytest_ddp.strategies.outputs import templates
from pytest_ddp.strategies.outputs.gather_rules import find_faults, overall_outcome
from pytest_ddp.strategies.support.description import Description


@dataclass(frozen=True, repr=False)
class ReplicaOutputs(Description):
    """What a forward returns on each replica, when DataParallel splits a batch over devices."""

    template: Any
    _: KW_ONLY
    devices: int = 2
    batch_size: int = 4

    def __post_init__(self) -> None:
        require_count("devices", self.devices, least=2)
        require_count("batch_size", self.batch_size)
        templates.require_valid(self.template)
        # A copy, so that the caller cannot change this frozen value through its own dicts.
        vars(self).update(template=copy.deepcopy(self.template))

    def __hash__(self) -> int:
        # The template is left out, since it may hold dicts and lists.
        return hash((self.devices, self.batch_size))

    @property
    def expected(self) -> Outcome:
        """What torch's gather does with these outputs."""
        per_sample_lists: list[Any] = []
        outputs = self._build(per_sample_lists)
        faults = find_faults(outputs, lambda items: any(items is one for one in per_sample_lists))
        return overall_outcome(faults)

    def build(self) -> list[Any]:
        """Build each replica's real output. A small batch leaves some devices without one."""
        return self._build([])

    def batch(self) -> Tensor:
        """Return the input for `module()`. Each row holds the number of its sample."""
        return torch.arange(float(self.batch_size)).unsqueeze(1).repeat(1, 2)

    def module(self, finish: Callable[[Any], Any] = lambda output: output) -> nn.Module:
        """Build a module whose forward returns `finish(output)` for its part of `batch()`."""
        rows_per_replica = len(self.batch().chunk(self.devices)[0])
        return _Forward(self.template, rows_per_replica, finish)

    def run(
        self, finish: Callable[[Any], Any] = lambda output: output, *, gpus: bool = False
    ) -> Any:
        """Call `module(finish)` through the real DataParallel, on virtual devices or on GPUs."""
        count = torch.cuda.device_count() if gpus else self.devices
        if not count:
            raise RuntimeError("gpus=True needs a CUDA device; leave it out to use virtual ones")
        device_ids = [index % count for index in range(self.devices)]
        with nullcontext() if gpus else virtual_devices(count), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Was asked to gather along dimension 0")
            warnings.filterwarnings("ignore", "Using a non-tuple sequence")
            model = nn.DataParallel(self.module(finish), device_ids)
            return model(self.batch().to("cuda" if gpus else "cpu"))

    def _build(self, per_sample_lists: list[Any]) -> list[Any]:
        return [
            templates.build_output(self.template, part, replica, per_sample_lists)
            for replica, part in enumerate(self.batch().chunk(self.devices))
        ]


class _Forward(nn.Module):
    """Builds a template's output. It tells which replica it is from the first sample's number."""

    def __init__(self, template: Any, part_size: int, finish: Callable[[Any], Any]) -> None:
        super().__init__()
        self.template, self.part_size, self.finish = template, part_size, finish

    def forward(self, part: Tensor) -> Any:
        replica = int(part[0, 0]) // self.part_size
        return self.finish(templates.build_output(self.template, part, replica, []))
