"""Following a rank's DDP and FSDP models.

`Models` finds out on behalf of which of them a call is made. `PassRecorder` tells of their forward
and backward passes, by which a diagnosis names the work that one rank has left out.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import currentframe
from itertools import takewhile
from threading import get_ident
from types import FrameType

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._common.modules import after_import
from pytest_ddp._common.stacks import short_place, users_place
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import files, passes, wrappers
from pytest_ddp._probe import callers, hooks
from pytest_ddp._probe.hooks import Hook
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import DDP_BACKWARD, DDP_CONSTRUCTOR, DDP_FORWARD, BuildOrder, Model
from pytest_ddp.trace.journal import JournalWriter, now

_USER, _WRAPPER = callers.Owner.USER, callers.Owner.WRAPPER


@dataclass
class _Cohort:
    """The FSDP models, or the DDP models of one process group, that were wrapped in one request."""

    request: int
    total: int = 0


@dataclass(frozen=True)
class _Built:
    """When and where one model was wrapped."""

    cohort: _Cohort
    number: int
    place: str

    @property
    def order(self) -> BuildOrder:
        return BuildOrder(self.cohort.request, self.number, self.cohort.total)


class DdpModel:
    """A module that DDP has wrapped. Its ranks should stay equal even if the wrapper is dropped."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.module, self.wrapper = weakref.ref(wrapper.module), weakref.ref(wrapper)
        self.ranks = wrappers.averaged_ranks(wrapper)
        #: A watched test has wrapped it. For later tests it is garbage, unless they train it.
        self.is_of_a_test = False

    def parameter_ids(self) -> set[int]:
        module = self.module()  # A compiled one has no truth value.
        return set() if module is None else set(map(id, module.parameters()))


class Models:
    """The models that this process has wrapped. It keeps none of them alive."""

    def __init__(self) -> None:
        self._request = 0
        self._cohorts: dict[str, _Cohort] = {}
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

    def begin_request(self, request: int) -> None:
        self._request = request
        self._cohorts.clear()

    def expect_reduction(self, model: DistributedDataParallel) -> None:
        """Note that this model takes part in the next backward pass."""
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
                return "", self._fsdp_model(unit, frames, wrappers.fsdp_gradients_at(inner))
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
        cohort = self._cohorts.setdefault(kind, _Cohort(self._request))
        cohort.total += 1
        self._built[id(module)] = _Built(
            cohort, cohort.total, short_place(callers.site_of(currentframe()))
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

    def _fsdp_model(
        self, unit: wrappers.FsdpUnit, frames: list[FrameType], gradients: tuple[str, str]
    ) -> Model:
        key = id(unit.module)
        if key not in self._names:  # The forward pass comes first, and has the parents' frames.
            self._names[key] = unit.path or _name_in_parent(unit.module, frames)
            weakref.finalize(unit.module, self._names.pop, key, None).atexit = False
        root = self._built.get(id(unit.root))
        name = unit.path or self._names[key] or _describe(unit.module, self._built.get(key))
        path = self._names[key] if unit.path is None else unit.path
        order = root.order if root else None
        return Model("FSDP", order, path, name, _describe(unit.root, root), *gradients)


class PassRecorder:
    """Writes a few events for each batch. It hooks the wrappers, and no other module."""

    def __init__(self, journal: JournalWriter, models: Models) -> None:
        self._journal, self._models = journal, models
        self._patches = ExitStack()
        self._backwards = 0
        #: By a model's id and a line: its forward passes, and `_backwards` at the last of them.
        self._forwards: dict[int, dict[str, tuple[int, int]]] = {}
        #: The thread in which each DDP model was last made ready for a reduction.
        self._threads: weakref.WeakKeyDictionary[DistributedDataParallel, int]
        self._threads = weakref.WeakKeyDictionary()

    def start(self) -> None:
        """Patch torch for good. Patches that came and went could undo those of a test."""
        with notices.optional(notices.PASS_COUNTS):
            self._patches.enter_context(hooks.before_backward.subscribed(self._begin_backward))
            self._patches.enter_context(hooks.after_backward.subscribed(self._end_backward))
            self._patches.enter_context(wrappers.before_each_ddp_forward(self._begin_forward))
            self._patches.enter_context(wrappers.before_each_skipped_step(self._skip_step))
            after_import("torch.distributed.fsdp", self._follow_fsdp)

    def begin_request(self) -> None:
        for counts in list(self._forwards.values()):
            counts.clear()

    def _follow_fsdp(self) -> None:
        with notices.optional(notices.PASS_COUNTS):
            self._patches.enter_context(wrappers.before_each_fsdp_forward(self._begin_forward))

    def _begin_forward(self, model: nn.Module, reduces: bool, communicates: bool) -> None:
        mode: events.ForwardMode = "no_grad"
        if torch.is_grad_enabled():
            mode = "no_sync" if not reduces else "train" if model.training else "eval"
            if reduces and isinstance(model, DistributedDataParallel):
                self._models.expect_reduction(model)
                self._threads[model] = get_ident()
        if passes.is_in_backward():  # An activation checkpoint runs it again.
            return
        if id(model) not in self._forwards:
            weakref.finalize(model, self._forwards.pop, id(model), None).atexit = False
        counts, place = self._forwards.setdefault(id(model), {}), users_place()
        number, backwards = counts.get(place, (0, -1))
        counts[place] = number + 1, self._backwards
        repeats = backwards == self._backwards
        self._journal.add(
            events.ForwardBegan(now(), mode, place, number + 1, communicates, repeats)
        )

    def _begin_backward(self, losses: object) -> None:
        self._backwards += 1
        self._journal.add(events.BackwardBegan(now()))

    @notices.optional(notices.PASS_COUNTS)
    def _end_backward(self) -> None:
        # The reducer of another thread's model may be locked, while it waits for other ranks.
        for model in [
            model for model, ident in list(self._threads.items()) if ident == get_ident()
        ]:
            if (names := wrappers.awaited_gradients(model)) is not None:
                looks = model.find_unused_parameters
                self._journal.add(events.GradientsMissing(now(), tuple(names), looks))

    def _skip_step(self) -> None:
        self._journal.add(events.ScalerSkipped(now()))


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
    for parent in running_modules(frames):
        for name, child in parent.named_modules():
            if child is module:
                return wrappers.without_wrapper_names(name)
    return ""


def running_modules(frames: list[FrameType]) -> Iterator[nn.Module]:
    """Yield the modules whose calls these frames are in, the outermost first."""
    for frame in reversed(frames):
        in_call = frame.f_code.co_filename == files.MODULE
        if in_call and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module
