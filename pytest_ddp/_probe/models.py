"""Finding out on behalf of which DDP model or FSDP unit a call is made."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import currentframe
from itertools import takewhile
from types import FrameType

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._common.stacks import short_place
from pytest_ddp._compat.torch import files, wrappers
from pytest_ddp._probe import callers
from pytest_ddp._probe.hooks import Hook
from pytest_ddp.trace.calls import DDP_BACKWARD, DDP_CONSTRUCTOR, DDP_FORWARD, BuildOrder, Model

_USER, _WRAPPER = callers.Owner.USER, callers.Owner.WRAPPER


@dataclass
class _Batch:
    """The FSDP models, or the DDP models of one process group, that were wrapped in one step."""

    step: int
    total: int = 0


@dataclass(frozen=True)
class _Built:
    """When and where one model was wrapped."""

    batch: _Batch
    number: int
    place: str

    @property
    def order(self) -> BuildOrder:
        return BuildOrder(self.batch.step, self.number, self.batch.total)


class DdpModel:
    """A module that DDP has wrapped. Its ranks should stay equal even if the wrapper is dropped."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.module, self.wrapper = weakref.ref(wrapper.module), weakref.ref(wrapper)
        self.ranks = wrappers.averaged_ranks(wrapper)


class Models:
    """The models that this process has wrapped. It keeps none of them alive."""

    def __init__(self) -> None:
        self._step = 0
        self._batches: dict[str, _Batch] = {}
        # By id, since a user's module may define `__eq__` and be unhashable.
        self._built: dict[int, _Built] = {}
        self._names: dict[int, str] = {}
        self._ddp_models: dict[int, DdpModel] = {}
        self._is_following = False
        self.ddp_wrapped: Hook[[DdpModel]] = Hook()
        #: The ids of each DDP model's parameters.
        self._parameters: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]]
        self._parameters = weakref.WeakKeyDictionary()
        #: For each DDP model that has run, the backward pass that followed; None until one does.
        self._passes: weakref.WeakKeyDictionary[DistributedDataParallel, int | None]
        self._passes = weakref.WeakKeyDictionary()

    def follow_construction(self) -> None:
        """From now on, note each model that DDP or `fully_shard` wraps."""
        if not self._is_following:
            self._is_following = True
            wrappers.after_each_construction(self._note_ddp)
            wrappers.after_each_sharding(lambda module: self._note("FSDP", module))

    def ddp_models(self) -> list[DdpModel]:
        """Return the wrapped modules that are still alive."""
        return list(self._ddp_models.values())

    def begin_request(self, step: int) -> None:
        self._step = step
        self._batches.clear()

    def expect_reduction(self, reducer: object) -> None:
        """Note that the DDP model with this reducer takes part in the next backward pass."""
        for model in list(self._parameters):
            if getattr(model, "reducer", None) is reducer:
                self._passes[model] = None

    def identify(self, frames: list[FrameType]) -> tuple[str, Model | None]:
        """Return the `Call.via` and the model of a call with these frames, innermost first."""
        inner: list[FrameType] = []
        for frame in frames:
            path = frame.f_code.co_filename
            # A call by the user's code, or by a module that a wrapper runs, is not the wrapper's.
            if (owner := callers.owner_of(path)) is _USER or path == files.MODULE:
                if not inner and self._passes and _in_communication_hook(frames):
                    return self._in_backward()
                break
            if owner is _WRAPPER:
                inner.append(frame)
        return self._identify_in_wrapper(inner, frames) if inner else ("", None)

    def _identify_in_wrapper(
        self, inner: list[FrameType], frames: list[FrameType]
    ) -> tuple[str, Model | None]:
        for frame in inner:
            if unit := wrappers.fsdp_unit_at(frame):
                return "", self._fsdp_model(unit, frames)._replace(
                    gradients=wrappers.fsdp_gradients_at(inner)
                )
        if in_ddp := [frame for frame in inner if frame.f_code.co_filename == files.DDP]:
            if in_ddp[-1].f_code.co_name == "__init__":
                return DDP_CONSTRUCTOR, None
            return DDP_FORWARD, self._ddp_model(wrappers.ddp_model_at(in_ddp[0]))
        if any(frame.f_code.co_filename == files.AUTOGRAD for frame in inner):
            return self._in_backward()
        return "", None

    def _in_backward(self) -> tuple[str, Model | None]:
        """DDP's reducer runs as a hook on a parameter, or as a callback after the last one."""
        running, parameter = wrappers.running_autograd_node()
        owners = [model for model, own in list(self._parameters.items()) if id(parameter) in own]
        if not (owners or (self._parameters and not running)):
            return "", None
        current = wrappers.running_backward_pass()
        passes = {model: self._passes.get(model, -1) for model in owners or list(self._passes)}
        due = [model for model, number in passes.items() if number in (None, current)]
        self._passes.update(dict.fromkeys(due if owners else (), current))
        # Several models may share the parameter. If only one has run, it is the one that reduces.
        owners = owners if len(owners) == 1 else due
        return DDP_BACKWARD, self._ddp_model(owners[0] if len(owners) == 1 else None)

    def _note(self, kind: str, module: nn.Module) -> None:
        batch = self._batches.setdefault(kind, _Batch(self._step))
        batch.total += 1
        self._built[id(module)] = _Built(
            batch, batch.total, short_place(callers.site_of(currentframe()))
        )
        weakref.finalize(module, self._built.pop, id(module), None).atexit = False

    def _note_ddp(self, model: DistributedDataParallel) -> None:
        if id(model) not in self._built:
            self._note(f"DDP on {model.process_group.group_name}", model)
        self._parameters[model] = {id(parameter) for parameter in model.module.parameters()}
        key = id(model.module)
        self._ddp_models[key] = DdpModel(model)
        weakref.finalize(model.module, self._ddp_models.pop, key, None).atexit = False
        self.ddp_wrapped(self._ddp_models[key])

    def _ddp_model(self, model: DistributedDataParallel | None) -> Model | None:
        if model is None or (built := self._built.get(id(model))) is None:
            return None
        name = _describe(model.module, built)
        return Model("DDP", built.order, "", name, name)

    def _fsdp_model(self, unit: wrappers.FsdpUnit, frames: list[FrameType]) -> Model:
        key = id(unit.module)
        if key not in self._names:  # The forward pass comes first, and has the parents' frames.
            self._names[key] = unit.path or _name_in_parent(unit.module, frames)
            weakref.finalize(unit.module, self._names.pop, key, None).atexit = False
        root = self._built.get(id(unit.root))
        name = unit.path or self._names[key] or _describe(unit.module, self._built.get(key))
        path = self._names[key] if unit.path is None else unit.path
        order = root.order if root else None
        return Model("FSDP", order, path, name, _describe(unit.root, root))


def _in_communication_hook(frames: list[FrameType]) -> bool:
    """Say whether these frames lead from DDP's reducer, in a backward pass, through its hook."""
    inside = list(takewhile(lambda frame: frame.f_code.co_filename != files.AUTOGRAD, frames))
    in_backward = wrappers.running_backward_pass() >= 0
    return in_backward and any(map(wrappers.is_communication_hook, inside[-2:]))


def _describe(module: nn.Module, built: _Built | None) -> str:
    name = type(module).__name__.removeprefix("FSDP")
    return f"{name} no. {built.number}, wrapped at {built.place}" if built else name


def _name_in_parent(module: nn.Module, frames: list[FrameType]) -> str:
    """Return its name within the outermost module whose forward pass is running, if any."""
    for parent in _running_modules(frames):
        for name, child in parent.named_modules():
            if child is module:
                return wrappers.without_wrapper_names(name)
    return ""


def _running_modules(frames: list[FrameType]) -> Iterator[nn.Module]:
    for frame in reversed(frames):
        in_call = frame.f_code.co_filename == files.MODULE
        if in_call and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module
