"""Making torch.distributed believe that this rank is the only one.

The default group is replaced. Code that runs in this world of one may also hold on to groups and
device meshes that exist already. The user can have stored those anywhere, so they are changed in
place, and put back afterwards.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._compat.torch.groups import live_groups

#: The `group_desc` by which the group of one rank is found again.
_DESCRIPTION = "pytest-ddp world of one"


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """Return the key-value store through which the members of `group` found each other."""
    return c10d._get_process_group_store(group)


@contextmanager
def single_rank_default_group() -> Iterator[dist.ProcessGroup]:
    """Make torch.distributed believe that this rank is the only one.

    A real group with one member replaces the default group. To torch that member is rank 0. The
    plugin's record of collectives, which is told of each group as it is made, has the true rank.
    All ranks must enter it together the first time, because that creates a group.
    """
    true_default, true_rank = c10d._get_default_group(), dist.get_rank()
    single = _single_rank_group()
    make_group = c10d._new_process_group_helper

    def make_subgroup(size: int, group_rank: int, _: list[int], *args: Any, **kwargs: Any) -> Any:
        """Create a group that the block asks for, such as a device mesh's, for the true rank.

        Every rank asks for the members [0], and each must get a group of its own.
        """
        with _as_default(true_default):
            return make_group(size, group_rank, [true_rank], *args, **kwargs)

    # For each group, this table maps its members' global ranks to their ranks in the group.
    members = c10d._world.pg_group_ranks
    true_members = members[single]
    members[single] = {0: 0}
    try:
        with (
            _as_default(single),
            mock.patch.object(c10d, "_new_process_group_helper", make_subgroup),
        ):
            yield single
    finally:
        members[single] = true_members


def _single_rank_group() -> dist.ProcessGroup:
    """Return the group whose only member is this rank, creating it on first use.

    It lasts as long as the default group, because DTensor's caches keep its name.
    """
    for group in live_groups():
        if group.group_desc == _DESCRIPTION:
            return group
    made: dist.ProcessGroup = dist.new_subgroups(1, group_desc=_DESCRIPTION)[0]
    return made


@contextmanager
def _as_default(group: dist.ProcessGroup) -> Iterator[None]:
    """Make `group` the default process group within the block."""
    before = c10d._get_default_group()
    c10d._update_default_pg(group)
    try:
        yield
    finally:
        c10d._update_default_pg(before)


#: The methods that say how large a group is, or communicate on it, by the starts of their names.
_REDIRECTED = (
    "rank", "size", "all", "_all", "barrier", "monitored_barrier", "broadcast", "gather", "reduce",
    "_reduce", "scatter", "send", "recv", "_start_coalescing", "_end_coalescing",
)  # fmt: skip


@contextmanager
def groups_replaced(
    groups: Sequence[dist.ProcessGroup], single: dist.ProcessGroup
) -> Iterator[None]:
    """Send whatever is asked of these groups to `single`, by each of the ways that lead to one."""
    ids = set(map(id, groups))

    def replace(group: Any) -> Any:
        return single if id(group) in ids else group

    with ExitStack() as stack:
        # Python's collectives call the group's methods.
        for name in [name for name in vars(dist.ProcessGroup) if name.startswith(_REDIRECTED)]:
            stack.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
            setattr(dist.ProcessGroup, name, _redirected(getattr(dist.ProcessGroup, name), replace))
        # Functional collectives and meshes look the group up by its name.
        for group in groups:
            stack.callback(_register, group.group_name, group)
            _register(group.group_name, single)
            members = c10d._world.pg_group_ranks
            stack.callback(members.__setitem__, group, members[group])
            members[group] = {0: 0}
        # DDP hands its group to C++.
        initialize = _with_group_replaced(DistributedDataParallel.__init__, replace)
        stack.enter_context(mock.patch.object(DistributedDataParallel, "__init__", initialize))
        yield


@contextmanager
def meshes_shrunk(meshes: Sequence[DeviceMesh], single: dist.ProcessGroup) -> Iterator[None]:
    """Give each dimension of these meshes a size of one. `single` must be the default group."""
    with ExitStack() as stack:
        if meshes:
            _clear_dtensor_caches()
            stack.callback(_clear_dtensor_caches)
        for mesh in meshes:
            ranks = torch.zeros((1,) * mesh.ndim, dtype=torch.int, device="cpu")
            small = DeviceMesh(
                mesh.device_type, ranks, mesh_dim_names=mesh.mesh_dim_names, _init_backend=False
            )
            # A mesh keeps its relatives, which shrink too, and the names of its groups.
            kept = ("_root_mesh", "_flatten_mapping", "_dim_group_names")
            changes = {name: value for name, value in vars(small).items() if name not in kept}
            changes["_pg_registry"] = dict.fromkeys(vars(mesh).get("_pg_registry", ()), single)
            if infos := vars(mesh).get(
                "_dim_group_infos"
            ):  # torch 2.6 finds groups by their ranks.
                changes["_dim_group_infos"] = [(tag, [0], name) for tag, _, name in infos]
            stack.enter_context(mock.patch.dict(vars(mesh), changes))
        yield


@contextmanager
def accelerate_alone() -> Iterator[None]:
    """Make accelerate, which stores its rank and world size when it starts, report 0 of 1."""
    module = sys.modules.get("accelerate.state")
    states = (
        [module.PartialState._shared_state, module.AcceleratorState._shared_state] if module else []
    )
    with ExitStack() as stack:
        for state in states:
            for name, value in {"num_processes": 1, "process_index": 0}.items():
                if name in state:
                    stack.callback(state.__setitem__, name, state[name])
                    state[name] = value
        yield


def calls_made(group: dist.ProcessGroup) -> int:
    """Count the collectives that the group has begun, or return 0 if its backend does not say."""
    with suppress(RuntimeError, AttributeError):
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return 0


def _clear_dtensor_caches() -> None:
    """Drop what DTensor has worked out for each mesh. A mesh equals itself, whatever its size."""
    if (tensor := sys.modules.get("torch.distributed.tensor")) is None:
        return
    propagator = tensor.DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache.cache_clear()
    # Not every release has the others.
    planning = sys.modules.get("torch.distributed.tensor._redistribute")
    for clear in (
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", None),
        getattr(planning, "clear_redistribute_planner_cache", None),
        getattr(getattr(planning, "_gen_transform_infos", None), "cache_clear", None),
    ):
        if clear is not None:
            clear()


def _register(name: Any, group: dist.ProcessGroup) -> None:
    c10d._unregister_process_group(name)
    c10d._register_process_group(name, group)


def _redirected(method: Callable[..., Any], replace: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda group, *args, **kwargs: method(replace(group), *args, **kwargs)


def _with_group_replaced(initialize: Any, replace: Callable[[Any], Any]) -> Callable[..., None]:
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def replacing(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        if "process_group" in bound.arguments:
            bound.arguments["process_group"] = replace(bound.arguments["process_group"])
        initialize(*bound.args, **bound.kwargs)

    return replacing
