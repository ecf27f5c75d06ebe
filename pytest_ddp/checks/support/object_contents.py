"""Finding the modules, optimizers, tensors and plain values inside any object.

Users keep training state in dicts, lists, dataclasses and trainer objects of their own. Containers
are searched in full. An object with a `state_dict()` is usually read through that. Of any other
object, only the attributes that look like training state are taken, and not its paths or handles.
"""

from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pytest_ddp._common.containers import Children, KeyPath, children_of, walk_leaves

_DICT_VALUES: type[ValuesView[Any]] = type({}.values())


@dataclass(frozen=True)
class PossibleState:
    """Marks an attribute that may be training state, such as a step count, or may be a timer."""

    #: A number, or a dict of the tensors that a helper object holds.
    value: object


def contents_of(obj: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each module, optimizer, tensor, plain value and `PossibleState` in `obj`, by name.

    A name is the path from `obj`, as in `losses[0].total`, appended to `name`.
    """
    for path, value in walk_leaves(_normalize(obj), _normalized_children):
        yield _append_path(name, path), value


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _append_path(name: str, path: KeyPath) -> str:
    for key in path:
        name = join_names(name, key) if isinstance(key, str) else f"{name}[{key!r}]"
    return name


def _normalize(obj: object) -> object:
    """Convert `obj` to a form that can be compared between processes, if it needs one."""
    if isinstance(obj, numpy.ndarray) and obj.dtype.kind in "biufc":  # Booleans and numbers.
        return torch.from_numpy(obj.copy())
    if isinstance(obj, numpy.ndarray | numpy.generic):
        return obj.tolist()
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, Set):
        return sorted(obj, key=repr)
    if isinstance(obj, torch.device):
        return obj.type  # The index differs from rank to rank.
    return obj


def _normalized_children(obj: Any) -> Children:
    children = _children(obj)
    return None if children is None else ((key, _normalize(child)) for key, child in children)


def _children(obj: Any) -> Children:
    if isinstance(obj, nn.Module | Optimizer | Tensor | str | bytes | type | range | PossibleState):
        return None
    if isinstance(obj, Iterator) and not hasattr(obj, "state_dict"):
        return None
    if isinstance(obj, Sequence) or type(obj) is _DICT_VALUES:
        return enumerate(obj)
    if (children := children_of(obj)) is not None:
        return children
    state = _state_of_object(obj)
    return None if state is None else state.items()


def _state_of_object(obj: Any) -> Mapping[Any, Any] | None:
    """Return the state of an object that is not a container, or None if it shows none."""
    attributes: dict[str, Any] = getattr(obj, "__dict__", {})
    if isinstance(obj, SimpleNamespace) or type(obj).__name__ == "Namespace":
        return attributes
    # A trainer's own `state_dict` is not trusted, since it may be the code that forgets something.
    # A scheduler holds its optimizer too, but it is not a trainer.
    holds_trained = any(isinstance(value, nn.Module | Optimizer) for value in attributes.values())
    if hasattr(obj, "state_dict") and (isinstance(obj, LRScheduler) or not holds_trained):
        state = obj.state_dict()
        return state if isinstance(state, Mapping) else {"state": state}
    return _state_in_attributes(attributes)


def _state_in_attributes(attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """Pick the attributes that are training state and, if there are any, those that may be."""
    state = {name: value for name, value in attributes.items() if _is_state(value)}
    if not state:
        return None
    for name, value in attributes.items():
        if name not in state and (possible := _as_possible_state(value)):
            state[name] = possible
    return state


def _is_state(value: object) -> bool:
    """Tell whether an attribute is certainly training state, unlike a path, timer or handle."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(
            isinstance(item, Tensor) or hasattr(item, "state_dict") for item in items
        )
    return isinstance(value, Tensor | torch.Generator) or hasattr(value, "state_dict")


def _as_possible_state(value: object) -> PossibleState | None:
    """Mark a number, or the tensors of a helper such as a moving average. Return None otherwise."""
    if isinstance(value, int | float):
        return PossibleState(value)
    attributes = getattr(value, "__dict__", {})
    held = {name: one for name, one in attributes.items() if _holds_only_tensors(one)}
    return PossibleState(held) if held else None


def _holds_only_tensors(value: object) -> bool:
    """Tell whether `value` is a tensor, or non-empty dicts and lists with nothing else in them."""

    def children(node: object) -> Children:
        return children_of(node) if isinstance(node, dict | list) and node else None

    return all(isinstance(leaf, Tensor) for _, leaf in walk_leaves(value, children))
