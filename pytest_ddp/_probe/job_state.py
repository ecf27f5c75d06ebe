"""Finding the training state that a job holds in a rank, under the names of its variables.

At each step the variables of the user's running functions are searched, with the objects and
containers that they lead to. That finds what never runs, such as an EMA. What was found is held
until the next step or the next new optimizer, so it can still be read when the job has returned.
"""

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from inspect import CO_OPTIMIZED, currentframe
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pytest_ddp._common.stacks import is_harness, is_users, positions_from
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._probe import hooks, steps
from pytest_ddp._probe.recorders import Recorder, Subscription
from pytest_ddp._protocol.jobs import HeldValue
from pytest_ddp._state import shards
from pytest_ddp._state.object_contents import contents_of, join_names
from pytest_ddp._state.state_entries import NO_DATA, StateEntry, comparable, state_entries

#: A search follows so many references from a variable, and so many items of one container.
_DEPTH, _WIDTH = 5, 128
_MOST_OBJECTS = 5000
_KINDS = "parameter", "buffer", "optimizer state", "optimizer setting"
_OPAQUE = Tensor, str, bytes, int, float, type, type(None), ModuleType, FunctionType, Recorder


class JobState:
    """A recorder yields its `subscriptions`, and calls `store` at a step or at the job's end."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}
        #: The whole numbers that the job held as it began to train, by their own names.
        self.settings: dict[str, list[int]] = {}
        self._has_optimizer = self._has_begun = False
        #: The first tensor of each list or dict of tensors, at the last look.
        self._firsts: dict[str, weakref.ref[Tensor]] = {}

    def subscriptions(self) -> Iterator[Subscription]:
        yield steps.after_update, lambda update: self.look(update.optimizer)
        yield steps.optimizer_made, self._note_optimizer
        yield hooks.before_module, self._note_module

    def _note_optimizer(self, _: Optimizer) -> None:
        self._has_optimizer = True
        self.look()

    def _note_module(self, *_: object) -> None:
        if self._has_optimizer and not self._has_begun and torch.is_grad_enabled():
            self._has_begun = True
            self.look()
            for name, value in _search(_variables(), with_numbers=True):
                if type(value) in (int, float) and value % 1 == 0:
                    known = self.settings.setdefault(name.rpartition(".")[2], [])
                    known += {int(value)} - set(known)

    def look(self, stepped: Optimizer | None = None) -> None:
        """Hold what the running functions lead to now, and let go of all else."""
        found: dict[int, tuple[str, Any]] = {}
        for name, value in [*_search(_variables()), ("optimizer", stepped)]:
            if value is not None:
                found.setdefault(id(value), (name, value))
        modules = [value for _, value in found.values() if isinstance(value, nn.Module)]
        inner = {id(part) for module in modules for part in islice(module.modules(), 1, None)}
        # A wrapper of an optimizer, as accelerate's is, has the same state as what it wraps.
        states = {id(o.state): key for key, (_, o) in reversed(found.items()) if _has_state(o)}
        shapes = {tuple(_shapes(own)) for module in modules for own in _tensor_lists(module)}
        before, firsts, self._held, self._firsts = set(self._held), self._firsts, {}, {}
        for key, (name, value) in found.items():
            if isinstance(value, Optimizer):
                is_kept = _has_state(value) and states[id(value.state)] == key
            elif isinstance(value, dict | list | tuple):
                # A list that each step makes anew, as of this rank's gradients, is no state.
                first = next(iter(_items(value)))
                lasts = name in before or (name in firsts and firsts[name]() is first)
                is_kept = (lasts or not stepped) and tuple(_shapes(_items(value))) in shapes
                self._firsts[name] = weakref.ref(first)
            else:
                is_kept = key not in inner
            while is_kept and name in self._held:
                name += "'"
            if is_kept:
                self._held[name] = value

    def release(self) -> None:
        self._held = {}

    def entries(self) -> Iterator[tuple[str, StateEntry]]:
        """Yield each live value after its `HeldValue.kind`. A tensor comes once."""
        main = {k: v for k, v in self._held.items() if isinstance(v, nn.Module | Optimizer)}
        found = [(str(e.kind), e) for e in state_entries(main, _KINDS, with_prefixes=True)]
        for name, holder in self._held.items():
            kind = "copy"
            if isinstance(holder, torch.amp.GradScaler):
                kind, holder = "loss scale", holder.state_dict()
            elif isinstance(holder, LRScheduler):
                plain = vars(holder).items()
                kind, holder = "schedule", {k: v for k, v in plain if _is_numbers(v)}
            if name not in main:
                found += [(kind, StateEntry("value", *own)) for own in contents_of(holder, name)]
        seen: set[int] = set()
        for kind, entry in found:
            if id(entry.value) not in seen:
                yield kind, entry
            if isinstance(entry.value, Tensor):
                seen.add(id(entry.value))

    def store(self, path: str, *, with_trained: bool = True) -> list[HeldValue]:
        """Write this rank's tensors to a new file, a chunk at a time. It makes no collective."""
        optimizers = (held for held in self._held.values() if isinstance(held, Optimizer))
        updated = (p for held in optimizers for p in steps.parameters_of(held))
        trained = {id(parameter) for parameter in updated if parameter.requires_grad}
        values, position = [], 0
        for kind, entry in self.entries():
            value = entry.value
            held = HeldValue(kind, entry.name, entry.label, is_trained=id(value) in trained)
            if isinstance(value, int | float):
                values.append(replace(held, number=value))
            elif is_readable(value) and (with_trained or not held.is_trained):
                shard = shards.store_shard(value, path, position)
                position += shards.stored_at(shard).nbytes
                values.append(replace(held, shard=shard))
        return values


def _variables() -> list[tuple[str, Any]]:
    """List the variables of the user's functions, outermost first, and then their globals."""
    # Without this frame, which would be in a cycle with its own list.
    stack = [frame for frame, *_ in positions_from(currentframe())[:0:-1]]
    frames = [frame for frame in stack if is_users(frame.f_code.co_filename)]
    others = [frame for frame in stack if not is_harness(frame.f_code.co_filename)]
    frames = frames or others
    modules = {id(frame.f_globals): frame.f_globals for frame in frames}.values()
    scopes = [*map(_locals_of, frames), *modules]
    found = [pair for scope in scopes for pair in list(scope.items()) if str(pair[0])[:2] != "__"]
    # A trainer that the job has called may be in none of its variables.
    called = others[others.index(frames[0]) :] if frames else []
    methods = (f for f in called if f not in frames and f.f_code.co_varnames[:1] == ("self",))
    owners = (_locals_of(frame).get("self") for frame in islice(methods, 1))
    return found + [(type(owner).__name__, owner) for owner in owners]


def _locals_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, which would keep deleted variables alive.
    # It has more references if the function has called `locals()` and kept the result.
    is_snapshot = type(snapshot) is dict and frame.f_code.co_flags & CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(snapshot) <= 3:
        for name in frame.f_code.co_varnames:
            snapshot.pop(name, None)
    return found


def _search(
    variables: Iterable[tuple[str, Any]], *, with_numbers: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield what may be state, by its shortest path. Types are asked, so that no proxy runs."""
    queue, seen = deque((name, value, 0) for name, value in variables), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        name, value, depth = queue.popleft()
        kind = type(value)
        if with_numbers and kind in (int, float) and not name.endswith("]"):
            yield name, value
        if id(value) in seen or issubclass(kind, _OPAQUE) or kind.__module__ == "logging":
            continue
        seen.add(id(value))
        if issubclass(kind, nn.Module) and not hasattr(value, "training"):
            continue  # Its constructor has only begun.
        if issubclass(kind, nn.Module) and (wrapped := _wrapped_by(value)) is not None:
            queue.appendleft((name, wrapped, depth))
            continue
        is_state = issubclass(kind, nn.Module | Optimizer | LRScheduler | torch.amp.GradScaler)
        if is_state or _is_tensors(value):
            yield name, value
        if depth < _DEPTH and not issubclass(kind, LRScheduler):
            queue.extend((path, child, depth + 1) for path, child in _references(name, value))


def _references(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        pairs = list(islice(dict.items(value), _WIDTH))
    elif kind in (list, tuple):
        pairs = list(enumerate(value[:_WIDTH]))
    else:
        try:
            pairs = list(object.__getattribute__(value, "__dict__").items())
        except (AttributeError, TypeError):
            return []
        if issubclass(kind, Optimizer):
            pairs = [pair for pair in pairs if pair[0] not in ("state", "param_groups")]
        elif issubclass(kind, nn.Module):
            pairs = [pair for pair in pairs if pair[0] not in _OF_EVERY_MODULE]
    return [
        (join_names(name, key) if type(key) is str else f"{name}[{key}]", child)
        for key, child in pairs
        if type(key) in (str, int)
    ]


_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    children = module.named_children()
    return next((c for name, c in children if wrappers.is_wrapper_attribute(module, name)), None)


def _has_state(value: object) -> bool:
    """An optimizer whose constructor is running, or has raised, may have none."""
    return isinstance(value, Optimizer) and hasattr(value, "state")


def _items(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def _is_tensors(value: Any) -> bool:
    if not (issubclass(type(value), dict) or type(value) in (list, tuple)):
        return False
    kinds = (type(item) for item in _items(value))
    return bool(_items(value)) and all(issubclass(kind, Tensor) for kind in kinds)


def _is_numbers(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float) and not isinstance(item, bool) for item in items)


def _tensor_lists(module: nn.Module) -> list[list[Tensor]]:
    """List the parts of a module of which a job may keep a copy in a plain list or dict."""
    parameters: list[Tensor] = list(module.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    floats = [buffer for buffer in module.buffers() if buffer.is_floating_point()]
    return [parameters, trained, parameters + floats, [*parameters, *module.buffers()]]


def _shapes(own: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return sorted(tuple(t.shape) for t in own if not (nn.parameter.is_lazy(t) or t.is_nested))


def is_readable(value: object) -> bool:
    """FSDP frees the memory of a gathered parameter, and leaves its shape."""
    if not isinstance(value, Tensor) or (own := comparable(value)) is NO_DATA:
        return False
    assert isinstance(own, Tensor)
    return not own.numel() or own.untyped_storage().size() > 0
