"""Private parts of the wrappers around a model: DDP, FSDP, DeepSpeed and the checkpoint wrapper."""

import functools
import gc
import importlib
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import files, passes
from pytest_ddp._compat.torch.groups import live_groups

#: The attributes in which torch.compile, the activation checkpoint wrapper, FSDP and Lightning
#: keep the module that they wrap.
_WRAPPER_ATTRIBUTES = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_forward_module",
)
#: It is given a model whose forward pass begins, whether its gradients will be reduced, and whether
#: the pass communicates even without gradients.
ForwardListener = Callable[[nn.Module, bool, bool], None]


def is_wrapper_attribute(parent: nn.Module, child: str) -> bool:
    """Tell whether `parent` is a wrapper, and `child` the attribute that holds what it wraps."""
    data_parallel = isinstance(parent, DistributedDataParallel | nn.DataParallel)
    data_parallel = data_parallel or is_deepspeed_engine(parent)
    return child in _WRAPPER_ATTRIBUTES or (data_parallel and child == "module")


def ignored_by_ddp(module: nn.Module) -> set[int]:
    """Return the ids of the parameters and buffers that DDP was told not to synchronize."""
    found = set()
    for owner in module.modules():
        if names := vars(owner).get("_ddp_params_and_buffers_to_ignore"):
            tensors: list[tuple[str, Tensor]] = [*owner.named_parameters(), *owner.named_buffers()]
            # For its reducer, DDP names a parameter f"{module_name}.{param_name}", which gives
            # a top-level one a leading dot.
            found |= {id(tensor) for name, tensor in tensors if {name, f".{name}"} & {*names}}
    return found


def live(*bases: type) -> list[Any]:
    """Return the instances of these classes that this rank has made. It scans the heap."""
    objects = gc.get_objects()
    # By their types, since `isinstance` would run the code of lazy proxy objects.
    kinds = {kind for kind in set(map(type, objects)) if any(b in kind.__mro__ for b in bases)}
    return [obj for obj in objects if type(obj) in kinds] if kinds else []


def wrapper_classes() -> list[type]:
    """Return the classes of DDP and, if they have been imported, of FSDP and of DeepSpeed."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (getattr(fsdp, name, None) for name in ("FSDPModule", "FullyShardedDataParallel"))
    return [DistributedDataParallel, *filter(None, (*sharded, deepspeed_engine_class()))]


def deepspeed_engine_class() -> type | None:
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def is_deepspeed_engine(module: nn.Module) -> bool:
    return deepspeed_engine_class() in type(module).__mro__


def averaged_ranks(wrapper: Any) -> list[int]:
    """Return the ranks over which a model of one of the `wrapper_classes` averages gradients."""
    if is_deepspeed_engine(wrapper):
        group = vars(wrapper).get("data_parallel_group")
        return sorted(dist.get_process_group_ranks(group)) if group in live_groups() else []
    if hasattr(wrapper, "_get_fsdp_state"):
        units = _parameter_groups(wrapper._get_fsdp_state())
        meshes = [unit.mesh_info.mesh.mesh.flatten().tolist() for unit in units]
        return sorted(max(meshes, key=len, default=[]))
    if getattr(wrapper, "_inter_node_pg", None) is not None:  # FSDP1's hybrid sharding.
        mesh = wrapper._device_mesh
        return sorted(mesh.mesh.flatten().tolist() if mesh else range(dist.get_world_size()))
    group = getattr(wrapper, "process_group", None)
    return sorted(dist.get_process_group_ranks(group)) if group in live_groups() else []


def is_flattened(parameter: Tensor) -> bool:
    """Say whether FSDP1 manages this parameter."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def flat_replica_ranks(unit: Any) -> list[int]:
    """Return the ranks that hold the same part of an FSDP1 unit's parameters as this rank."""
    strategy = unit.sharding_strategy.name
    group = unit._inter_node_pg if "HYBRID" in strategy else unit.process_group
    is_replicated = "HYBRID" in strategy or strategy == "NO_SHARD"
    return sorted(dist.get_process_group_ranks(group)) if is_replicated else [dist.get_rank()]


def communication_hook(model: DistributedDataParallel) -> str:
    """Return the name of the model's communication hook, or nothing if it has none."""
    for hook, _ in getattr(model, "_comm_hooks", ()):
        return str(getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__))
    return ""


def differentiable_collectives() -> str:
    """Name the module whose collectives pass gradients back, and that this torch recommends."""
    older = importlib.import_module("torch.distributed.nn.functional")
    return (
        "torch.distributed._functional_collectives"
        if hasattr(older, "_deprecated")
        else older.__name__
    )


def after_each_construction(notify: Callable[[DistributedDataParallel], None]) -> None:
    """From now on, call `notify` with each DDP model that is built, copied or unpickled.

    torch has no hook for that, but both `__init__` and `__setstate__` call `_ddp_init_helper`.
    """
    original = DistributedDataParallel._ddp_init_helper

    @functools.wraps(original)
    def helper(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        notify(self)

    DistributedDataParallel._ddp_init_helper = helper  # type: ignore[method-assign]


def in_local_sgd_phase(model: DistributedDataParallel) -> bool:
    """Tell whether `post_localSGD_hook` has stopped reducing over the whole group.

    From then on the replicas are meant to differ.
    """
    states = [state for _, state in getattr(model, "_comm_hooks", ())]
    return any(
        state.iter >= state.start_localSGD_iter
        for state in states
        if hasattr(state, "start_localSGD_iter")
    )


def fixed_buckets() -> AbstractContextManager[object]:
    """Keep DDP's `Reducer._rebuild_buckets` from rearranging the buckets after the first step.

    The arrangement decides the order in which three or more ranks add, and so the rounding. A newly
    built model would otherwise round its first step differently from one that has been training.
    """

    def check_only(reducer: Any) -> bool:
        # The real method also raises if the last backward pass left a reduction unfinished.
        reducer._check_reducer_finalized()
        return False

    return mock.patch.object(dist.Reducer, "_rebuild_buckets", check_only)


def own_pieces(parameter: Any) -> list[tuple[list[int], Any]]:
    """Return this rank's pieces of a parameter, each after its offsets in the whole tensor.

    It makes no collective, and so works after the groups are destroyed.
    """
    if not hasattr(parameter, "__create_chunk_list__"):
        return [([0] * parameter.ndim, parameter.detach().cpu())]
    local = parameter._local_tensor.detach().cpu()
    return [(list(chunk.offsets), local) for chunk in parameter.__create_chunk_list__()]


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


def before_each_ddp_forward(notify: ForwardListener) -> AbstractContextManager[object]:
    """Within the block, tell of each forward pass of a DDP model."""

    @notices.optional(notices.PASS_COUNTS)
    def tell(model: Any, *_: object) -> None:
        if hasattr(model, "reducer"):  # It has none if all its parameters are delayed.
            notify(model, model.require_backward_grad_sync, model.will_sync_module_buffers())

    return passes.before_each(DistributedDataParallel, "_pre_forward", tell)


@contextmanager
def before_each_fsdp_forward(notify: ForwardListener) -> Iterator[None]:
    """Likewise for the roots of FSDP2 and FSDP1. It imports FSDP, which is slow."""
    from torch.distributed.fsdp import fully_sharded_data_parallel as fsdp1
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    @notices.optional(notices.PASS_COUNTS)
    def tell_of_fsdp2(state: Any, module: nn.Module, *_: object) -> None:
        if state._state_ctx.iter_forward_root is None:
            states = state._state_ctx.all_states or [state]
            reduces = all(unit.reduce_grads for each in states for unit in _parameter_groups(each))
            notify(module, reduces, True)

    @notices.optional(notices.PASS_COUNTS)
    def tell_of_fsdp1(state: Any, module: nn.Module, *_: object) -> None:
        if state._is_root is not False:  # It is None until the root's first pass.
            notify(module, state._sync_gradients, True)

    with (
        passes.before_each(FSDPState, "_root_pre_forward", tell_of_fsdp2),
        passes.before_each(fsdp1, "_root_pre_forward", tell_of_fsdp1),
    ):
        yield


def before_each_skipped_step(notify: Callable[[], None]) -> AbstractContextManager[object]:
    """Within the block, tell of each optimizer step that a GradScaler is about to leave out."""

    @notices.optional(notices.PASS_COUNTS)
    def tell(scaler: object, optimizer: object = None, state: Any = None, *_: object) -> None:
        flags = state["found_inf_per_device"].values() if state else ()
        if any(flag.item() for flag in flags if type(flag) is Tensor):  # So does the scaler.
            notify()

    return passes.before_each(torch.amp.GradScaler, "_maybe_opt_step", tell)


def awaited_gradients(model: DistributedDataParallel) -> list[str] | None:
    """Name the parameters that keep a reduction which has begun from ending; None if none has."""
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return parameters_named_by(error, model)
    return None


def parameters_named_by(error: BaseException, model: DistributedDataParallel) -> list[str]:
    """Name the parameters that DDP's "Expected to have finished reduction" lists by index."""
    listed = re.search(r"receive grad for rank \d+: ([\d ]+)$", str(error), re.MULTILINE)
    ignored, named = ignored_by_ddp(model.module), model.module.named_parameters()
    names = [name for name, weight in named if weight.requires_grad and id(weight) not in ignored]
    is_unchanged = len(names) == len(model.reducer.get_backward_stats())  # None was frozen since.
    return [names[int(index)] for index in listed[1].split()] if listed and is_unchanged else []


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


def fsdp_gradients_at(frames: list[FrameType]) -> tuple[str, str]:
    """If these frames of FSDP2's reduce only some gradients, name those and the missing ones."""
    names = {frame.f_code.co_name: frame for frame in reversed(frames)}
    if "foreach_reduce" not in names or "post_backward" not in names:
        return "", ""
    reduced = names["foreach_reduce"].f_locals["fsdp_params"]
    everything = names["post_backward"].f_locals["self"].fsdp_params
    if len(reduced) == len(everything):
        return "", ""
    ids = set(map(id, reduced))
    unused = [p for p in everything if id(p) not in ids and p.sharded_param.requires_grad]
    return _fsdp_names(reduced), _fsdp_names(unused)


def _fsdp_names(parameters: list[Any]) -> str:
    return ", ".join(without_wrapper_names(parameter._param_fqn or "") for parameter in parameters)


def _parameter_groups(state: Any) -> list[Any]:
    """Older releases have at most one for each unit."""
    return list(
        filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])
    )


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
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


def _fsdp2_unit(parameter_group: Any) -> FsdpUnit:
    module = parameter_group.modules[0]
    state: Any = _composable_state._get_module_state(module)
    # The list is empty until the root's first forward pass.
    root_state = next(iter(state._state_ctx.all_states), state)
    path = without_wrapper_names(parameter_group._module_fqn or "")
    return FsdpUnit(module, root_state._modules[0], path)


def wrap_in_checkpoint(module: nn.Module) -> nn.Module:
    """Wrap `module` so that its forward runs inside an activation checkpoint."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(module)


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own buffers that its `state_dict()` would have."""
    own = module.named_buffers(recurse=False)
    return {name: buffer for name, buffer in own if name not in module._non_persistent_buffers_set}
