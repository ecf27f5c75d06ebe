"""Reading and patching private parts of DistributedDataParallel and of other model wrappers."""

import functools
import gc
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._compat.torch.groups import live_groups

#: The attributes in which torch.compile, the activation checkpoint wrapper, FSDP and Lightning
#: keep the module that they wrap.
_WRAPPER_ATTRIBUTES = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_forward_module",
)


def is_wrapper_attribute(parent: nn.Module, child: str) -> bool:
    """Tell whether `parent` is a wrapper, and `child` the attribute that holds what it wraps."""
    data_parallel = isinstance(parent, DistributedDataParallel | nn.DataParallel)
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
    return [one for one in objects if type(one) in kinds] if kinds else []


def wrapper_classes() -> list[type]:
    """Return the classes of DDP, and of the modules under FSDP if that has been imported."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (getattr(fsdp, name, None) for name in ("FSDPModule", "FullyShardedDataParallel"))
    return [DistributedDataParallel, *filter(None, sharded)]


def averaged_ranks(wrapper: Any) -> list[int]:
    """Return the ranks over which a model of one of the `wrapper_classes` averages gradients."""
    if hasattr(wrapper, "_get_fsdp_state"):
        state = wrapper._get_fsdp_state()
        units = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        meshes = [unit.mesh_info.mesh.mesh.flatten().tolist() for unit in units if unit is not None]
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
