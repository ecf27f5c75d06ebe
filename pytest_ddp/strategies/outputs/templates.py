"""The outline of a forward's output, and the real objects that it stands for.

A template is None, the name of a leaf, a dict, list or tuple of templates, a `Container`,
or a `ByReplica`.
"""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from torch import Tensor

from pytest_ddp._common.arguments import require_choice
from pytest_ddp.strategies.support.description import Description

#: What each leaf is, given a replica's part of the batch. Simplest first.
LEAVES: dict[str, Callable[[Tensor], Any]] = {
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
    # As wide as the replica's longest sequence.
    "ragged tensor": lambda part: part.new_ones(len(part), 1 + int(part[-1, 0])),
}


@cache
def _namedtuple(names: tuple[str, ...]) -> Any:
    return namedtuple("Output", names)


@cache
def _dataclass(names: tuple[str, ...]) -> Any:
    return dataclasses.make_dataclass("Output", names)


@cache
def _model_output(names: tuple[str, ...]) -> Any:
    base = import_module("transformers.utils").ModelOutput
    fields = [(name, Any, None) for name in names]
    return dataclasses.make_dataclass("Output", fields, bases=(base,))


CONTAINERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "OrderedDict": OrderedDict,
    "namedtuple": lambda items: _namedtuple(tuple(items))(**items),
    "dataclass": lambda items: _dataclass(tuple(items))(**items),
    "defaultdict": lambda items: defaultdict(list, items),
    "Counter": Counter,
    "ModelOutput": lambda items: _model_output(tuple(items))(**items),
}


@dataclass(frozen=True, repr=False)
class Container(Description):
    """In a template, a container that has no literal: `Container("namedtuple", {"a": "int"})`."""

    kind: str
    items: dict[str, Any]

    def __post_init__(self) -> None:
        require_choice("a container's kind", self.kind, CONTAINERS)
        if not isinstance(self.items, dict):
            raise ValueError(f"a container's items must be a dict, got {self.items!r}")


@dataclass(frozen=True, repr=False)
class ByReplica(Description):
    """In a template, a part that is `first` on replica 0 and `others` on the other replicas."""

    first: Any
    others: Any


def check(template: Any) -> None:
    if isinstance(template, ByReplica):
        check([template.first, template.others])
    elif isinstance(template, Container):
        check(template.items)
    elif type(template) in (dict, list, tuple):
        for child in template.values() if isinstance(template, dict) else template:
            check(child)
    elif template is not None:
        require_choice("a leaf of a template", template, LEAVES)


def build(template: Any, part: Tensor, replica: int, per_sample: list[Any]) -> Any:
    """The real output of one replica. Its lists with an item per sample go into `per_sample`."""

    def make(node: Any) -> Any:
        if isinstance(node, ByReplica):
            return make(node.others if replica else node.first)
        if isinstance(node, Container):
            return CONTAINERS[node.kind](make(node.items))
        if isinstance(node, dict):
            return {key: make(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(make, node))
        leaf = None if node is None else LEAVES[node](part)
        if node == "per-sample list":
            per_sample.append(leaf)
        return leaf

    return make(template)
