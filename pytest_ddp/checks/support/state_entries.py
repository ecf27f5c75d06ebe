"""Taking training state apart into named tensors and values."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any, Literal

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pytest_ddp._compat.torch import replicas
from pytest_ddp.checks.support import tensors

#: An "attribute" is a number or a helper's tensor on an arbitrary object. It may be a timer.
Kind = Literal[
    "parameter", "gradient", "buffer", "optimizer state", "optimizer setting", "value", "attribute"
]
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True, eq=False)
class Leaf:
    kind: Kind
    name: str
    #: The live object, not a copy.
    value: Any
    #: Which of a parameter's optimizer states it is.
    slot: str = ""

    @property
    def label(self) -> str:
        if self.kind == "gradient":
            return f"the gradient of {self.name}"
        if self.slot:
            return f"the optimizer's {self.slot} for {self.name}"
        return f"{self.kind} {self.name}" if self.name else "the value"

    def read(self) -> Tensor | str:
        """A copy that any process can compare: a tensor on the CPU, or a text."""
        value = self.value
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value) or value.is_meta:
                return "a tensor without data"
            return tensors.plain(value)
        if isinstance(value, float) or (type(value) is int and abs(value) < 2**53):
            return torch.tensor(value, dtype=torch.float64, device="cpu")
        return _ADDRESS.sub("", repr(value))


@dataclass(frozen=True)
class _Incidental:
    value: object


def leaves_of(obj: object, kinds: Collection[Kind], *, replicated: bool = False) -> list[Leaf]:
    """With `replicated`, what each rank is meant to keep for itself is left out."""
    parts = list(_parts(list(obj) if isinstance(obj, Iterator) else obj, "", ()))
    modules = {id(part): (path, part) for path, part in parts[::-1] if isinstance(part, nn.Module)}
    found: list[Leaf] = []
    private: set[int] = set()
    for path, module in reversed(modules.values()):
        found += _of_module(module, path if len(modules) > 1 else "")
        private |= replicas.ignored_by_ddp(module) if replicated else set()
    names = {id(leaf.value): leaf.name for leaf in found}
    optimizers = [(path, part) for path, part in parts if isinstance(part, Optimizer)]
    for path, optimizer in optimizers:
        prefix = path if len(optimizers) > 1 else ""
        found += _of_optimizer(optimizer, prefix, names, replicated=replicated)
    for path, part in parts:
        if isinstance(part, _Incidental):
            found += [Leaf("attribute", *inner) for inner in _parts(part.value, path, ())]
        elif replicated and isinstance(part, Iterator):
            raise TypeError(f"{path} is an iterator, which reading would use up; pass a list")
        elif not isinstance(part, nn.Module | Optimizer):
            kind: Kind = "parameter" if isinstance(part, nn.Parameter) else "value"
            found.append(Leaf(kind, path, part))
    found += [Leaf("gradient", f.name, f.value.grad) for f in found if f.kind == "parameter"]
    hidden = {leaf.name for leaf in found if id(leaf.value) in private}
    return _labelled_apart(f for f in found if f.kind in kinds and f.name not in hidden)


def without(leaves: Iterable[Leaf], patterns: str | Iterable[str]) -> list[Leaf]:
    listed = as_patterns(patterns)
    return [leaf for leaf in leaves if not matches(leaf.name, listed)]


def as_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matches(name: str, patterns: Iterable[str]) -> bool:
    # Names have brackets, which fnmatch would take for a set of characters.
    return any(fnmatchcase(name, pattern.replace("[", "[[]")) for pattern in patterns)


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Under the names that they would have without wrappers."""
    paths = {"": (prefix, module)}
    yield prefix, module
    for full, child in list(module.named_modules())[1:]:
        above, _, name = full.rpartition(".")
        path, parent = paths[above]
        paths[full] = (path if replicas.is_wrapping(parent, name) else _join(path, name), child)
        yield paths[full]


def _of_module(module: nn.Module, prefix: str) -> Iterable[Leaf]:
    """A tied weight appears once, under its first name."""
    found: dict[int, Leaf] = {}
    for path, owner in named_modules(module, prefix):
        for name, parameter in owner.named_parameters(recurse=False):
            found.setdefault(id(parameter), Leaf("parameter", _join(path, name), parameter))
        for name, buffer in owner.named_buffers(recurse=False):
            found.setdefault(id(buffer), Leaf("buffer", _join(path, name), buffer))
    return found.values()


def _of_optimizer(
    optimizer: Optimizer, prefix: str, names: dict[int, str], *, replicated: bool
) -> Iterator[Leaf]:
    """Reads its attributes, since `state_dict()` may communicate, or refuse."""
    # ZeroRedundancyOptimizer keeps this rank's share of the state in an inner optimizer.
    state = (optimizer if replicated else getattr(optimizer, "optim", optimizer)).state
    for number, group in enumerate(optimizer.param_groups):
        where = _join(prefix, f"param_groups[{number}]")
        settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        yield from (Leaf("optimizer setting", *part) for part in _parts(settings, where, ()))
        given = group.get("param_names", ())
        for index, parameter in enumerate(group["params"]):
            name = names.get(id(parameter))
            if name is None:
                name = given[index] if given else f"{where}.params[{index}]"
                yield Leaf("parameter", name, parameter)
            for slot, value in _parts(state.get(parameter, {}), "", ()):
                yield Leaf("optimizer state", name, value, slot)


def _parts(obj: object, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """The modules, optimizers, tensors and plain values in `obj`."""
    if id(obj) in above:
        return
    obj = _simplified(obj)
    children = _children(obj, path)
    if children is None:
        yield path, obj
        return
    for child_path, child in children:
        yield from _parts(child, child_path, (*above, id(obj)))


def _simplified(obj: object) -> object:
    if isinstance(obj, numpy.ndarray) and obj.dtype.kind in "biufc":
        return torch.from_numpy(obj.copy())
    if isinstance(obj, numpy.ndarray | numpy.generic):
        return obj.tolist()
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, Set):
        return sorted(obj, key=repr)
    return obj.type if isinstance(obj, torch.device) else obj


def _children(obj: Any, path: str) -> Iterable[tuple[str, Any]] | None:
    if isinstance(obj, nn.Module | Optimizer | Tensor | str | bytes | type | range | _Incidental):
        return None
    if isinstance(obj, Iterator) and not hasattr(obj, "state_dict"):
        return None
    if isinstance(obj, Sequence) or type(obj) is type({}.values()):
        return ((f"{path}[{index}]", item) for index, item in enumerate(obj))
    fields = _fields(obj)
    if fields is None:
        return None
    return (
        (_join(path, key) if isinstance(key, str) else f"{path}[{key!r}]", value)
        for key, value in fields.items()
    )


def _fields(obj: Any) -> Mapping[Any, Any] | None:
    if isinstance(obj, Mapping):
        return obj
    if dataclasses.is_dataclass(obj):
        return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}
    attributes: dict[str, Any] = getattr(obj, "__dict__", {})
    if isinstance(obj, SimpleNamespace) or type(obj).__name__ == "Namespace":
        return attributes
    # A trainer's own `state_dict` may be the very code that forgets something.
    owns = any(isinstance(value, nn.Module | Optimizer) for value in attributes.values())
    if hasattr(obj, "state_dict") and (isinstance(obj, LRScheduler) or not owns):
        state = obj.state_dict()
        return state if isinstance(state, Mapping) else {"state": state}
    state = {name: value for name, value in attributes.items() if _is_state(value)}
    others = {name: _incidental(value) for name, value in attributes.items() if name not in state}
    return state | {name: one for name, one in others.items() if one} if state else None


def _incidental(value: object) -> _Incidental | None:
    if isinstance(value, int | float):
        return _Incidental(value)
    held = {name: one for name, one in getattr(value, "__dict__", {}).items() if _is_tensors(one)}
    return _Incidental(held) if held else None


def _is_tensors(value: object) -> bool:
    if isinstance(value, dict | list) and value:
        return all(map(_is_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


def _is_state(value: object) -> bool:
    """Of an arbitrary object only these count, and not its paths, timers and handles."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(isinstance(i, Tensor) or hasattr(i, "state_dict") for i in items)
    return isinstance(value, Tensor | torch.Generator) or hasattr(value, "state_dict")


def _labelled_apart(leaves: Iterable[Leaf]) -> list[Leaf]:
    """Two leaves with one label, as from the keys "a.b" and "a" then "b", would hide one."""
    found: dict[str, Leaf] = {}
    for leaf in leaves:
        while leaf.label in found:
            leaf = dataclasses.replace(leaf, name=f"{leaf.name}'")
        found[leaf.label] = leaf
    return list(found.values())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
