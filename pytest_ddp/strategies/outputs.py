"""`ReplicaOutputs`, what a forward returns on each replica of DataParallel, and its strategy.

A *template* outlines the output. It is None, the name of a leaf, a dict, list or tuple of
templates, a `Container`, or a `ByReplica`.
"""

import copy
import dataclasses
import warnings
from collections import Counter, OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from pytest_ddp._common.arguments import require_choice, require_count
from pytest_ddp._common.containers import Children, children_of, map_leaves, walk_leaves
from pytest_ddp._virtual.data_parallel import virtual_devices
from pytest_ddp.strategies.gather_rules import find_faults, overall_outcome
from pytest_ddp.strategies.values import Outcome, PrintsAsCall

#: How to build each leaf from a replica's part of the batch. Drawn leaves shrink towards the top.
_LEAVES: dict[str, Callable[[Tensor], Any]] = {
    "tensor": lambda part: part + 1,
    "0-dim tensor": lambda part: part.sum(),
    "int": len,
    "float": lambda part: part.mean().item(),
    "bool": lambda part: len(part) > 1,
    "str": lambda part: "train",
    "numpy scalar": lambda part: np.float32(part.mean().item()),
    "numpy array": lambda part: part.cpu().numpy(),
    "torch.Size": lambda part: part.shape,
    "per-sample list": lambda part: list(part.long()),
    # Its width differs by replica, as when each pads to its own longest sequence.
    "ragged tensor": lambda part: part.new_ones(len(part), 1 + int(part[-1, 0])),
}


# These three are cached, so that all replicas return instances of one class.
@cache
def _namedtuple_class(names: tuple[str, ...]) -> Any:
    return namedtuple("Output", names)


@cache
def _dataclass_class(names: tuple[str, ...]) -> Any:
    return dataclasses.make_dataclass("Output", names)


@cache
def _model_output_class(names: tuple[str, ...]) -> Any:
    base = import_module("transformers.utils").ModelOutput
    fields = [(name, Any, None) for name in names]
    return dataclasses.make_dataclass("Output", fields, bases=(base,))


#: How to build each kind of `Container` from its items.
_CONTAINERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "OrderedDict": OrderedDict,
    "namedtuple": lambda items: _namedtuple_class(tuple(items))(**items),
    "dataclass": lambda items: _dataclass_class(tuple(items))(**items),
    "defaultdict": lambda items: defaultdict(list, items),
    "Counter": Counter,
    "ModelOutput": lambda items: _model_output_class(tuple(items))(**items),
}

#: The keys that drawn dicts have, and so also the most items in any drawn container.
_KEYS = ("loss", "log", "logits", "hidden")
_LEAF_KINDS = (*_LEAVES, "None")
_KINDS = (*_LEAF_KINDS, "dict", "list", "tuple", *_CONTAINERS, "ByReplica")
_MAX_DEPTH = 3


@dataclass(frozen=True, repr=False)
class Container(PrintsAsCall):
    """In a template, a container that has no literal: `Container("namedtuple", {"a": "int"})`."""

    kind: str
    items: dict[str, Any]

    def __post_init__(self) -> None:
        require_choice("a container's kind", self.kind, _CONTAINERS)
        if not isinstance(self.items, dict):
            raise ValueError(f"a container's items must be a dict, got {self.items!r}")


@dataclass(frozen=True, repr=False)
class ByReplica(PrintsAsCall):
    """In a template, a part that is `first` on replica 0 and `others` on the other replicas."""

    first: Any
    others: Any


def _build_output(template: Any, part: Tensor, replica: int, per_sample_lists: list[Any]) -> Any:
    """Build the real output of one replica, from its `part` of the batch.

    Each list in it that has an item per sample is also appended to `per_sample_lists`.
    """

    def build(node: Any) -> Any:
        return map_leaves(node, build_non_literal, _literal_children)

    def build_non_literal(node: Any) -> Any:
        if isinstance(node, ByReplica):
            return build(node.first if replica == 0 else node.others)
        if isinstance(node, Container):
            return _CONTAINERS[node.kind](build(node.items))
        leaf = None if node is None else _LEAVES[node](part)
        if node == "per-sample list":
            per_sample_lists.append(leaf)
        return leaf

    return build(template)


def _literal_children(node: Any) -> Children:
    """Return the children of a plain dict, list or tuple, and None for any other node."""
    return children_of(node) if type(node) in (dict, list, tuple) else None


def _subtemplates(node: Any) -> Children:
    if isinstance(node, ByReplica):
        return [("first", node.first), ("others", node.others)]
    if isinstance(node, Container):
        return [("items", node.items)]
    return _literal_children(node)


@dataclass(frozen=True, repr=False)
class ReplicaOutputs(PrintsAsCall):
    """What a forward returns on each replica, when DataParallel splits a batch over devices."""

    template: Any
    _: KW_ONLY
    devices: int = 2
    batch_size: int = 4

    def __post_init__(self) -> None:
        require_count("devices", self.devices, least=2)
        require_count("batch_size", self.batch_size)
        for _, leaf in walk_leaves(self.template, _subtemplates):
            if leaf is not None:
                require_choice("a leaf of a template", leaf, _LEAVES)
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
        faults = find_faults(outputs, lambda items: any(items is own for own in per_sample_lists))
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
            _build_output(self.template, part, replica, per_sample_lists)
            for replica, part in enumerate(self.batch().chunk(self.devices))
        ]


class _Forward(nn.Module):
    """Builds a template's output. It tells which replica it is from the first sample's number."""

    def __init__(self, template: Any, part_size: int, finish: Callable[[Any], Any]) -> None:
        super().__init__()
        self.template, self.part_size, self.finish = template, part_size, finish

    def forward(self, part: Tensor) -> Any:
        replica = int(part[0, 0]) // self.part_size
        return self.finish(_build_output(self.template, part, replica, []))


def model_outputs(
    kinds: Iterable[str] | None = None, *, max_devices: int = 4
) -> st.SearchStrategy[ReplicaOutputs]:
    """Draw nested outputs made of the named `kinds`, or of all kinds. They shrink to a tensor.

    By default "ModelOutput" is included only if transformers is installed.
    """
    require_count("max_devices", max_devices, least=2)
    selected = _select_kinds(kinds)
    if "ModelOutput" in selected:
        # Build one now to import transformers, which takes seconds. Later, that would count
        # against Hypothesis's deadline for some example.
        _CONTAINERS["ModelOutput"]({"logits": None})
    return _outputs(selected, max_devices)


def _select_kinds(kinds: Iterable[str] | None) -> list[str]:
    """Validate the `kinds` argument, and return the kinds that it stands for, simplest first."""
    has_transformers = find_spec("transformers") is not None
    if kinds is None:
        return [kind for kind in _KINDS if kind != "ModelOutput" or has_transformers]
    named = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in named:
        require_choice("a kind", kind, _KINDS)
    if not any(kind in _LEAF_KINDS for kind in named):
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
    """Draw a template with at most `depth` levels of containers."""
    leaves = [kind for kind in kinds if kind in _LEAF_KINDS]
    containers = [kind for kind in kinds if kind not in leaves]
    # The simplest leaf, usually a tensor, has extra weight. Without that, nearly every nested
    # output would hold something that raises. Containers have double weight.
    weighted = leaves[:1] * (len(leaves) // 2) + leaves
    if depth:
        weighted += containers + containers
    kind = draw(st.sampled_from(weighted))
    children = _templates(kinds, depth - 1)
    if kind in leaves:
        return None if kind == "None" else kind
    if kind == "ByReplica":
        return _vary_by_replica(draw, draw(children), children)
    if kind == "ModelOutput":
        # The first field is a tensor, because ModelOutput.__post_init__ tries to unpack a first
        # field that is not one when the others are None.
        return Container(kind, {"logits": "tensor", "hidden": draw(children)})
    items = draw(st.lists(children, max_size=len(_KEYS)))
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    named = dict(zip(_KEYS, items, strict=False))
    return named if kind == "dict" else Container(kind, named)


def _vary_by_replica(draw: st.DrawFn, first: Any, anything: st.SearchStrategy[Any]) -> ByReplica:
    """Draw what the other replicas return: `first` with a small change, or anything at all."""
    if first and isinstance(first, dict | list | tuple) and draw(st.booleans()):
        if not isinstance(first, dict):
            return ByReplica(first, first[:-1])
        *kept, (_, last) = first.items()
        return ByReplica(first, dict(kept) | draw(st.sampled_from([{}, {"extra": last}])))
    return ByReplica(first, draw(anything))
