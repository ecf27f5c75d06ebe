"""Private parts of torch.distributed, by which a Gloo group passes for one of NCCL's."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from pytest_ddp._compat.torch import work

__tracebackhide__ = True

Function = Callable[..., Any]
c10d: Any = distributed_c10d
#: Older releases refuse the op AVG on Gloo, or take it for a sum.
GLOO_AVERAGES = torch.__version__ >= "2.8"
_NCCL_VERSION = 2 << 32 | 27 << 16 | 5
#: By the name of a group's method in any release, that of the function in torch.distributed.
_METHODS = {
    **{name: name for name in ("barrier", "broadcast", "reduce", "gather", "scatter")},
    **{name: name for name in ("send", "recv", "recv_anysource", "reduce_scatter")},
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather_coalesced",
    "alltoall": "all_to_all",
    **dict.fromkeys(("gather_into_tensor", "gather_single"), "gather_single"),
    **dict.fromkeys(("alltoall_base", "all_to_all_single"), "all_to_all_single"),
    **dict.fromkeys(("_allgather_base", "all_gather_single"), "all_gather_into_tensor"),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_single"), "reduce_scatter_tensor"),
    **dict.fromkeys(
        ("allgather_into_tensor_coalesced", "all_gather_single_coalesced"), "a coalesced all_gather"
    ),
    **dict.fromkeys(
        ("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
        "a coalesced reduce_scatter",
    ),
}


class GroupRequest(NamedTuple):
    """A process group that the program has asked for."""

    #: The backend for each type of device.
    backends: dict[str, str]
    #: The part of the store that is this group's own.
    store: dist.Store
    rank: int | None
    size: int
    device_id: torch.device | None

    @property
    def is_member(self) -> bool:
        return self.rank is not None


class ProcessGroupNCCL:
    """A CPU build lacks this class, and programs take their `pg_options` from it."""

    class Options(SimpleNamespace):
        """They change nothing."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__(is_high_priority_stream=is_high_priority_stream)
            self.config, self._timeout = SimpleNamespace(), timedelta(minutes=10)


def pretend_to_have_nccl(refuse: Callable[[str], Any]) -> None:
    vars(torch._C).update(_nccl_version=lambda: _NCCL_VERSION, _nccl_version_suffix=lambda: b"")
    if not c10d._NCCL_AVAILABLE:
        c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
        c10d.ProcessGroupNCCL = vars(dist)["ProcessGroupNCCL"] = ProcessGroupNCCL
    c10d.ProcessGroupNCCL.__init__ = lambda *a, **k: refuse(
        "a ProcessGroupNCCL that is made by hand"
    )
    # Under TORCH_DISTRIBUTED_DEBUG=DETAIL the object collectives log this.
    vars(torch._C._distributed_c10d)["_hash_tensors"] = lambda tensors: hash(
        tuple(byte for tensor in tensors for byte in tensor.tolist())
    )


def make_groups_on_gloo(make_group: Callable[[GroupRequest, Callable[[], Any]], Any]) -> None:
    """Make each group of NCCL's or Gloo's through `make_group`, which is given what makes it."""
    original = c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def helper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        asked, device_id, made = given["backend"], given.get("device_id"), []
        config = c10d.BackendConfig(asked)
        names = config.get_device_backend_map().items()
        backends = {kind: "nccl" if name.startswith("nccl") else str(name) for kind, name in names}
        if not set(backends.values()) <= {"gloo", "nccl"}:
            return original(*args, **kwargs)

        def make_on_gloo() -> Any:
            plain = {"backend": dist.Backend("gloo"), "backend_options": None, "device_id": None}
            made.extend(original(**given | plain))
            if isinstance(group := made[0], dist.ProcessGroup):
                c10d._world.pg_map[group] = asked, c10d._world.pg_map[group][1]
                c10d._world.pg_backend_config[group] = str(config)
                group.bound_device_id = device_id
            return group

        store = dist.PrefixStore(f"{given['group_name']}/", given["store"])
        size, rank = given["group_size"], given["group_rank"]
        make_group(GroupRequest(backends, store, rank, size, device_id), make_on_gloo)
        return tuple(made)

    c10d._new_process_group_helper, c10d._get_split_source = helper, lambda group: None
    for module in (c10d, dist, importlib.import_module("torch.distributed.device_mesh")):
        vars(module)["split_group"] = _split_group


def _split_group(
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: timedelta | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """Do by `new_group` what NCCL does by splitting a communicator."""
    parent = parent_pg or c10d._get_default_group()
    if not c10d._get_default_group().bound_device_id:
        raise RuntimeError("No device associated with the default pg, not safe to split any groups")
    own = next((ranks for ranks in split_ranks if parent.rank() in ranks), None)
    if own is None:
        return None
    members, backend = (
        [dist.get_global_rank(parent, n) for n in own],
        backend or dist.get_backend(parent),
    )
    return dist.new_group(
        members, timeout, backend, use_local_synchronization=True, group_desc=group_desc
    )


def replace_methods(
    call_method: Function,
    backends_of: Callable[[Any], dict[str, str] | None],
    is_virtual_world: Callable[[], bool],
    coalesce: Function,
) -> None:
    """Send a group's collectives through `call_method`, and let it name its virtual backends."""
    owner: Any = dist.ProcessGroup
    for name, call in _METHODS.items():
        if hasattr(owner, name):
            work.replace(owner, name, functools.partial(call_method, call))

    def backend_name(original: Function, group: Any) -> Any:
        is_nccl = is_virtual_world() and "nccl" in (backends_of(group) or {}).values()
        return "nccl" if is_nccl else original(group)

    def device_types(group: Any) -> Any:
        backends = backends_of(group)
        return list(map(torch.device, backends)) if backends else real_types.fget(group)

    for name in ("name", "_get_backend_name"):
        work.replace(owner, name, backend_name)
    work.replace(owner, "_start_coalescing", functools.partial(coalesce, begins=True))
    work.replace(owner, "_end_coalescing", functools.partial(coalesce, begins=False))
    real_types, owner._device_types = owner._device_types, property(device_types)


def message_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], int]:
    """Return the tensors and the peer from the arguments of a group's `send` or `recv`."""
    given = dict(zip(("tensors", "peer"), args, strict=False)) | kwargs
    return given["tensors"], next(given[n] for n in ("peer", "dstRank", "srcRank") if n in given)


def barrier_on_cpu(given: Any) -> tuple[Any, bool, list[int]]:
    """Return a barrier's options for Gloo, whether they were for a GPU, and their `device_ids`."""
    options = given if isinstance(given, c10d.BarrierOptions) else c10d.BarrierOptions()
    on_gpu = options.device is not None and options.device.type == "cuda"
    device_ids, options.device, options.device_ids = options.device_ids, torch.device("cpu"), []
    return options, on_gpu, device_ids


def factor_of(premul_sum: Any) -> Any:
    return premul_sum.__getstate__()[1]


def group_named(name: Any) -> Any:
    """Return the group that a functional collective names, or else what it was given."""
    return c10d._resolve_process_group(name) if isinstance(name, str) else name


def around_ddp_setup(context: Callable[[Any, Any], AbstractContextManager[None]]) -> None:
    """Enter `context`, with the group and a parameter, around DDP's first collective."""
    module: Any = importlib.import_module("torch.nn.parallel.distributed")
    verify = module._verify_param_shape_across_processes

    def verify_inside(group: Any, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        with context(group, tensors[:1]):
            return verify(group, tensors, *args, **kwargs)

    module._verify_param_shape_across_processes = verify_inside


def replace_batches(replacement: Function) -> None:
    original = c10d.batch_isend_irecv

    @functools.wraps(original)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        return replacement(original, p2p_op_list)

    c10d.batch_isend_irecv = vars(dist)["batch_isend_irecv"] = batch_isend_irecv
