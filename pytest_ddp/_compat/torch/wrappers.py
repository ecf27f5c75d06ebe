"""Private parts of DDP, FSDP and autograd that tell which model is at work."""

import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _composable_state
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._compat.torch import files
from pytest_ddp._compat.torch.dispatcher import hide_from_compiler

#: Parts of a module's name that only stand for a wrapper around it.
_WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")


class FsdpUnit(NamedTuple):
    """A module whose parameters FSDP gathers and reduces together."""

    module: nn.Module
    #: The outermost sharded module around it, which may be itself.
    root: nn.Module
    #: Its name below the root. None for FSDP1, which does not keep it.
    path: str | None


def after_each_sharding(notify: Callable[[nn.Module], None]) -> None:
    """From now on, tell of each module that `fully_shard` is applied to.

    It watches the table in which FSDP2 files a module's state, since importing FSDP is slow.
    """

    class NotifyingTable(weakref.WeakKeyDictionary):  # type: ignore[type-arg]
        """The same table, but it tells of each entry that is added."""

        def __setitem__(self, module: nn.Module, state: Any) -> None:
            super().__setitem__(module, state)
            notify(module)

    _composable_state._module_state_mapping.__class__ = NotifyingTable


def before_each_reduction(notify: Callable[[object], None]) -> None:
    """From now on, tell of each DDP model's reducer that begins to expect a backward pass."""
    original = dist.Reducer.prepare_for_backward

    @functools.wraps(original)
    def prepare_for_backward(self: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(self, *args, **kwargs)
        notify(self)

    dist.Reducer.prepare_for_backward = hide_from_compiler(prepare_for_backward)  # type: ignore[method-assign]


def fsdp_unit_at(frame: FrameType) -> FsdpUnit | None:
    """Return the unit that this frame of FSDP's works on, if it is such a frame."""
    if not frame.f_code.co_filename.startswith(files.FSDP):
        return None
    names = frame.f_code.co_varnames
    for owner in (frame.f_locals.get(name) for name in ("self", "handle") if name in names):
        if type(owner).__name__ == "FSDPParamGroup":
            return _fsdp2_unit(owner)
        if (module := getattr(owner, "__dict__", {}).get("_fully_sharded_module")) is not None:
            return FsdpUnit(module, module, None)
    return None


def fsdp_gradients_at(frames: list[FrameType]) -> str:
    """Name the parameters whose gradients these frames of FSDP2's reduce, unless that is all."""
    names = {frame.f_code.co_name: frame for frame in reversed(frames)}
    if "foreach_reduce" not in names or "post_backward" not in names:
        return ""
    reduced = names["foreach_reduce"].f_locals["fsdp_params"]
    if len(reduced) == len(names["post_backward"].f_locals["self"].fsdp_params):
        return ""
    return ", ".join(without_wrapper_names(one._param_fqn or "") for one in reduced)


def is_communication_hook(frame: FrameType) -> bool:
    """Say whether this frame, which native code has called, was given one of DDP's buckets."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount]
    return any(type(frame.f_locals.get(name)) is dist.GradBucket for name in names)


def running_backward_pass() -> int:
    """Return the id of the backward pass that this thread works on."""
    return torch._C._current_graph_task_id()


def ddp_model_at(frame: FrameType) -> DistributedDataParallel | None:
    """Return the model that this frame of DDP's, or of its hook for `join()`, works on."""
    owner = frame.f_locals.get("self")
    model = owner if isinstance(owner, DistributedDataParallel) else getattr(owner, "ddp", None)
    return model if isinstance(model, DistributedDataParallel) else None


def running_autograd_node() -> tuple[bool, torch.Tensor | None]:
    """Return whether this thread runs a node, and the parameter if the node accumulates one."""
    node = torch._C._current_autograd_node()
    return node is not None, getattr(node, "variable", None)


def without_wrapper_names(name: str) -> str:
    """Return a module's dotted name as it would be with no wrappers in the model."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def _fsdp2_unit(parameter_group: Any) -> FsdpUnit:
    module = parameter_group.modules[0]
    state: Any = _composable_state._get_module_state(module)
    # The list is empty until the root's first forward pass.
    root_state = next(iter(state._state_ctx.all_states), state)
    path = without_wrapper_names(parameter_group._module_fqn or "")
    return FsdpUnit(module, root_state._modules[0], path)
