"""Finding the modules, optimizers, tensors and plain values inside any object.

Users keep training state in dicts, lists, dataclasses and trainer objects of their own. Containers
are searched in full. An object with a `state_dict()` is usually read through that. Of any other
object, only the attributes that look like training state are taken, and not its paths or handles;
or else, `by_value`, all of it, read the way that `pickle` reads it. So no object is compared by
its repr, and one that `pickle` cannot read is marked as `Unreadable`.
"""

import datetime
import decimal
import enum
import fractions
import pathlib
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pytest_ddp._common.containers import Children, KeyPath, children_of, walk_leaves
from pytest_ddp._common.errors import summarize
from pytest_ddp._common.text import without_addresses
from pytest_ddp._compat.torch import loaders
from pytest_ddp._state import tensors
from pytest_ddp._state.loader_state import preserved

#: Types whose repr shows all of a value, and nothing else.
_PLAIN = (
    type(None), type(...), bool, int, float, complex, str, bytes, range, slice, type, enum.Enum,
    pathlib.PurePath, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal,
    fractions.Fraction, uuid.UUID, torch.dtype, torch.layout, torch.memory_format, numpy.dtype,
)  # fmt: skip


@dataclass(frozen=True)
class Unreadable:
    """Stands for an object whose value cannot be found out."""

    reason: str


@dataclass(frozen=True)
class PossibleState:
    """Marks an attribute that may be training state, such as a step count, or may be a timer."""

    #: A number, or a dict of the tensors that a helper object holds.
    value: object


@dataclass(frozen=True)
class LoaderPosition:
    """Stands for a stateful loader, whose `state_dict()` would change it."""

    batches: int


def contents_of(
    obj: object, name: str = "", *, by_value: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield each module, optimizer, tensor, plain value and `PossibleState` in `obj`, by name.

    A name is the path from `obj`, as in `losses[0].total`, appended to `name`.
    """
    for path, value in walk_leaves(
        _normalize(obj, by_value), partial(_normalized_children, by_value=by_value)
    ):
        yield _append_path(name, path), value


def is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN)


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _append_path(name: str, path: KeyPath) -> str:
    for key in path:
        if key != "":
            name = join_names(name, key) if isinstance(key, str) else f"{name}[{key!r}]"
    return name


def _normalize(obj: object, by_value: bool) -> object:
    """Convert `obj` to a form that can be compared between processes, if it needs one."""
    if isinstance(obj, numpy.ndarray) and hasattr(obj, "mask"):
        return {"data": obj.filled(0), "mask": numpy.ma.getmaskarray(obj)}  # type: ignore[attr-defined]
    if isinstance(obj, numpy.ndarray) and obj.dtype.kind in "biufc":  # Booleans and numbers.
        return torch.from_numpy(obj.copy())
    if isinstance(obj, numpy.ndarray | numpy.generic):
        return obj.tolist()
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, Set):
        return sorted(obj, key=lambda item: without_addresses(repr(item)))
    if isinstance(obj, torch.device):
        return obj.type  # The index differs from rank to rank.
    if not by_value and loaders.is_loaders_iterator(obj):
        return None
    if not by_value and loaders.is_loader(obj):
        position = loaders.position(obj)
        return "a loader" if position is None else LoaderPosition(position)
    return obj


def _normalized_children(obj: Any, by_value: bool) -> Children:
    def normalize(child: Any) -> object:
        # An empty container has no leaves, so it would go unnoticed.
        is_empty = by_value and type(child) in (dict, list, tuple) and not child
        return f"an empty {type(child).__name__}" if is_empty else _normalize(child, by_value)

    children = _children(obj, by_value)
    return None if children is None else ((key, normalize(child)) for key, child in children)


def _children(obj: Any, by_value: bool) -> Children:
    if isinstance(obj, nn.Module | Optimizer | Tensor | str | bytes | type | range):
        return None
    if type(obj) in (PossibleState, LoaderPosition, Unreadable) or (by_value and is_plain(obj)):
        return None
    if isinstance(obj, Iterator) and not hasattr(obj, "state_dict"):
        return None
    if by_value and (hasattr(obj, "state_dict") or is_dataclass(obj)):
        return _value_of_object(obj).items()  # A dataclass may have more than its fields.
    if isinstance(obj, Sequence | ValuesView):
        return enumerate(obj)
    if (children := children_of(obj)) is not None:
        return children
    state = _value_of_object(obj) if by_value else _state_of_object(obj)
    return None if state is None else state.items()


def _state_of_object(obj: Any) -> Mapping[Any, Any] | None:
    """Return the state of an object that is not a container, or None if it shows none."""
    attributes: dict[str, Any] = getattr(obj, "__dict__", {})
    if isinstance(obj, SimpleNamespace) or type(obj).__name__ == "Namespace":
        return attributes
    # A trainer's own `state_dict` is not trusted, since it may be the code that forgets something.
    if hasattr(obj, "state_dict") and not _is_trainer(obj):
        return _state_dict_of(obj)
    return _state_in_attributes(attributes)


def _value_of_object(obj: Any) -> Mapping[Any, Any]:
    """Return all that makes up an object: its `state_dict()`, or else all of its attributes."""
    if not hasattr(obj, "state_dict"):
        return _pickled_parts(obj)
    try:
        state = _state_dict_of(obj)
    except Exception as error:
        reason = f"a {type(obj).__name__} whose state_dict() raised {summarize(error)}"
        state = {"state_dict": Unreadable(reason)}
    if not _is_trainer(obj):
        return state
    # A trainer's models are read directly, for their gradients and under the rule for buffers.
    held = {name: value for name, value in vars(obj).items() if _is_state(value)}
    modules = [part for _, part in contents_of(held) if isinstance(part, nn.Module)]
    memory = {
        _memory_of(t) for module in modules for t in (*module.parameters(), *module.buffers())
    }
    rest = {
        name: value
        for name, value in contents_of(state, by_value=True)
        if not (isinstance(value, Tensor) and _memory_of(value) in memory)
    }
    return {**held, "": rest} if rest else held


def _is_trainer(obj: object) -> bool:
    """Tell whether an object holds a module or an optimizer, and is not a scheduler."""
    attributes = {} if isinstance(obj, LRScheduler) else getattr(obj, "__dict__", {})
    return any(isinstance(value, nn.Module | Optimizer) for value in attributes.values())


def _memory_of(tensor: Tensor) -> int:
    return tensors.dense_view(tensor).data_ptr()


def _state_dict_of(obj: Any) -> Mapping[Any, Any]:
    """Call `state_dict()`, and undo what that does to a loader or to the random generators."""
    with preserved(obj if isinstance(obj, Iterable) else None):
        state = obj.state_dict()
    return state if isinstance(state, Mapping) else {"state": state}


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
    if loaders.is_loaders_iterator(value):  # Its loader tells its position.
        return False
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
    held = {name: part for name, part in attributes.items() if _holds_only_tensors(part)}
    return PossibleState(held) if held else None


def _holds_only_tensors(value: object) -> bool:
    """Tell whether `value` is a tensor, or non-empty dicts and lists with nothing else in them."""

    def children(node: object) -> Children:
        return children_of(node) if isinstance(node, dict | list) and node else None

    return all(isinstance(leaf, Tensor) for _, leaf in walk_leaves(value, children))


def _pickled_parts(obj: Any) -> Mapping[str, Any]:
    """Return the named parts that make up the value of an object which is not a container."""
    if isinstance(obj, ModuleType | BuiltinFunctionType):
        return {"__name__": obj.__name__}
    if isinstance(obj, MethodType):
        return {"__name__": obj.__qualname__, "__self__": obj.__self__}
    if isinstance(obj, FunctionType):
        return {"__name__": obj.__qualname__, "__defaults__": obj.__defaults__, **_captured(obj)}
    if isinstance(obj, re.Pattern):
        return {"pattern": obj.pattern, "flags": obj.flags}
    if isinstance(obj, partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    try:
        reduced = obj.__reduce_ex__(4)
    except Exception as error:
        reason = f"a {type(obj).__name__}, which cannot be read ({summarize(error)})"
        return {"": Unreadable(reason)}
    if isinstance(reduced, str):  # The name of a global.
        return {"__name__": reduced}
    padded: Any = (*reduced, None, None, None)
    _, arguments, state, items, pairs = padded[:5]
    rest = {
        "__args__": [argument for argument in arguments if not isinstance(argument, type)],
        "__items__": [*(items or ()), *(pairs or ())],
    }
    present = {name: parts for name, parts in rest.items() if parts}
    return {**_named_state(state), **present, "__class__": type(obj).__qualname__}


def _named_state(state: Any) -> Mapping[str, Any]:
    """Name what `__getstate__` returned: attributes, those and slots as a pair, or anything."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if all(part is None or isinstance(part, dict) for part in parts):
        return {name: value for part in parts for name, value in (part or {}).items()}
    return {"__state__": state}


def _captured(function: FunctionType) -> dict[str, Any]:
    """Return the variables of a closure, which is where a lambda keeps its settings."""
    variables = dict.fromkeys(function.__code__.co_freevars)
    for name, cell in zip(variables, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables
