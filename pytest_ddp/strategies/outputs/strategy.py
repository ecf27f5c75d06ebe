"""The `model_outputs` strategy."""

import copy
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from pytest_ddp._common.arguments import require_choice, require_count
from pytest_ddp._virtual_devices.devices import virtual_devices
from pytest_ddp.strategies.outcome import Outcome
from pytest_ddp.strategies.outputs import templates as output_templates
from pytest_ddp.strategies.outputs.gather_rules import decide, find_faults
from pytest_ddp.strategies.outputs.templates import CONTAINERS, LEAVES, ByReplica, Container
from pytest_ddp.strategies.support.description import Description

_KEYS = ("loss", "log", "logits", "hidden")
_PLAIN = ("dict", "list", "tuple")
_KINDS = (*LEAVES, "None", *_PLAIN, *CONTAINERS, "ByReplica")
_MAX_DEPTH = 3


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
        output_templates.check(self.template)
        vars(self).update(template=copy.deepcopy(self.template))

    def __hash__(self) -> int:
        return hash((self.devices, self.batch_size))

    @property
    def expected(self) -> Outcome:
        """What torch's gather does with these outputs."""
        lists: list[Any] = []
        outputs = self._build(lists)
        return decide(find_faults(outputs, lambda items: any(items is one for one in lists)))

    def build(self) -> list[Any]:
        """The real output of each replica. A small batch leaves some devices without one."""
        return self._build([])

    def batch(self) -> Tensor:
        """The input of `module()`. Each row holds the number of its sample."""
        return torch.arange(float(self.batch_size)).unsqueeze(1).repeat(1, 2)

    def module(self, finish: Callable[[Any], Any] = lambda output: output) -> nn.Module:
        """A module whose forward returns `finish` of the output for its part of `batch()`."""
        return _Forward(self.template, len(self.batch().chunk(self.devices)[0]), finish)

    def run(
        self, finish: Callable[[Any], Any] = lambda output: output, *, gpus: bool = False
    ) -> Any:
        """Call `module(finish)` through the real DataParallel, on virtual devices or on GPUs."""
        count = torch.cuda.device_count() if gpus else self.devices
        if not count:
            raise RuntimeError("gpus=True needs a CUDA device; leave it out to use virtual ones")
        ids = [index % count for index in range(self.devices)]
        with nullcontext() if gpus else virtual_devices(count), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Was asked to gather along dimension 0")
            warnings.filterwarnings("ignore", "Using a non-tuple sequence")
            model = nn.DataParallel(self.module(finish), ids)
            return model(self.batch().to("cuda" if gpus else "cpu"))

    def _build(self, per_sample: list[Any]) -> list[Any]:
        return [
            output_templates.build(self.template, part, replica, per_sample)
            for replica, part in enumerate(self.batch().chunk(self.devices))
        ]


class _Forward(nn.Module):
    def __init__(self, template: Any, part_size: int, finish: Callable[[Any], Any]) -> None:
        super().__init__()
        self.template, self.part_size, self.finish = template, part_size, finish

    def forward(self, part: Tensor) -> Any:
        replica = int(part[0, 0]) // self.part_size
        return self.finish(output_templates.build(self.template, part, replica, []))


def model_outputs(
    kinds: Iterable[str] | None = None, *, max_devices: int = 4
) -> st.SearchStrategy[ReplicaOutputs]:
    """Nested outputs made of the named `kinds`, or of all. They shrink to a tensor.

    "ModelOutput" is among all kinds where transformers is installed.
    """
    require_count("max_devices", max_devices, least=2)
    selected = _select(kinds)
    if "ModelOutput" in selected:
        # The import takes seconds, which would count against the deadline of some example.
        CONTAINERS["ModelOutput"]({"logits": None})
    return _outputs(selected, max_devices)


def _select(kinds: Iterable[str] | None) -> list[str]:
    has_transformers = find_spec("transformers") is not None
    if kinds is None:
        return [kind for kind in _KINDS if kind != "ModelOutput" or has_transformers]
    named = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in named:
        require_choice("a kind", kind, _KINDS)
    if not any(kind in (*LEAVES, "None") for kind in named):
        raise ValueError(f"kinds={named} has no leaf to put in containers; add one, like 'tensor'")
    if "ModelOutput" in named and not has_transformers:
        raise ValueError("the kind 'ModelOutput' needs transformers; install it")
    return [kind for kind in _KINDS if kind in named]


@st.composite
def _outputs(draw: st.DrawFn, kinds: list[str], max_devices: int) -> ReplicaOutputs:
    template = draw(_templates(kinds, _MAX_DEPTH))
    devices = draw(st.integers(2, max_devices))
    batch_size = draw(st.sampled_from([4, 1, 2, 3, *range(5, 2 * max_devices + 2)]))
    return ReplicaOutputs(template, devices=devices, batch_size=batch_size)


@st.composite
def _templates(draw: st.DrawFn, kinds: list[str], depth: int) -> Any:
    leaves = [kind for kind in kinds if kind in (*LEAVES, "None")]
    # Extra tensors, or nearly every nested output would hold something that raises.
    weighted = leaves[:1] * (len(leaves) // 2) + (kinds if depth else leaves)
    kind = draw(st.sampled_from(weighted + [k for k in kinds if depth and k not in leaves]))
    children = _templates(kinds, depth - 1)
    if kind in leaves:
        return None if kind == "None" else kind
    if kind == "ByReplica":
        return _vary(draw, draw(children), children)
    if kind == "ModelOutput":
        # It unpacks a lone first field that is not a tensor.
        return Container(kind, {"logits": "tensor", "hidden": draw(children)})
    items = draw(st.lists(children, max_size=len(_KEYS)))
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    named = dict(zip(_KEYS, items, strict=False))
    return named if kind == "dict" else Container(kind, named)


def _vary(draw: st.DrawFn, first: Any, anything: st.SearchStrategy[Any]) -> ByReplica:
    """Other replicas return a near miss of `first`, or something else altogether."""
    if first and isinstance(first, dict | list | tuple) and draw(st.booleans()):
        if not isinstance(first, dict):
            return ByReplica(first, first[:-1])
        *kept, (_, last) = first.items()
        return ByReplica(first, dict(kept) | draw(st.sampled_from([{}, {"extra": last}])))
    return ByReplica(first, draw(anything))
