"""Templates, which outline a forward's output, and building the real objects from them.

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
from pytest_ddp._common.containers import Children, children_of, map_leaves, walk_leaves
from pytest_ddp.strategies.support.description import Description

#: How to build each leaf from a replica's part of the batch. Drawn leaves shrink towards the top.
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
CONTAINERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "OrderedDict": OrderedDict,
    "namedtuple": lambda items: _namedtuple_class(tuple(items))(**items),
    "dataclass": lambda items: _dataclass_class(tuple(items))(**items),
    "defaultdict": lambda items: defaultdict(list, items),
    "Counter": Counter,
    "ModelOutput": lambda items: _model_output_class(tuple(items))(**items),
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


def require_valid(template: Any) -> None:
    """Raise ValueError if any leaf of `template` is neither None nor the name of a known leaf."""
    for _, leaf in walk_leaves(template, _subtemplates):
        if leaf is not None:
            require_choice("a leaf of a template", leaf, LEAVES)


def build_output(template: Any, part: Tensor, replica: int, per_sample_lists: list[Any]) -> Any:
    """Build the real output of one replica, from its `part` of the batch.

    Each list in it that has an item per sample is also appended to `per_sample_lists`.
    """

    def build(node: Any) -> Any:
        return map_leaves(node, build_non_literal, _literal_children)

    def build_non_literal(node: Any) -> Any:
        if isinstance(node, ByReplica):
            return build(node.first if replica == 0 else node.others)
        if isinstance(node, Container):
            return CONTAINERS[node.kind](build(node.items))
        leaf = None if node is None else LEAVES[node](part)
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
