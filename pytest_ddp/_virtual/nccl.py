"""NCCL on top of Gloo: a group that refuses what NCCL refuses, and takes what NCCL takes.

Each method of a process group passes through `call_method`, above the observer. So the diagnosis
sees Gloo's calls, and never one that is refused here.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch.distributed as dist
from torch import Tensor

from pytest_ddp._compat.torch import modes
from pytest_ddp._compat.torch import nccl as compat
from pytest_ddp._virtual import collectives, driver, messages
from pytest_ddp._virtual.driver import CPU
from pytest_ddp._virtual.labels import label_of, tensors_in
from pytest_ddp._virtual.messages import GROUP_TAG, PAIR_TAG, Communicator
from pytest_ddp._virtual.mixtures import refuse
from pytest_ddp._virtual.mode import Function, compute, rule

__tracebackhide__ = True

_MESSAGES = ("send", "recv", "recv_anysource")
#: The collectives that NCCL makes of sends and recvs, and which so connect ranks for batches.
_MADE_OF_MESSAGES = ("all_to_all", "gather", "scatter")


@dataclass
class _Group:
    """What NCCL would know of a process group. It holds no reference to torch's."""

    #: The backend for each type of device, as in {"cuda": "nccl"}.
    backends: dict[str, str]
    store: dist.Store
    rank: int
    size: int
    #: The GPU that it was given as `device_id`, and those that this rank has used in it.
    bound: int | None = None
    used: list[int] = field(default_factory=list)
    #: Inside a batch or a `_coalescing_manager`, the `Work` of each call so far.
    coalesced: list[dist.Work] | None = None
    #: Batches use the group's own communicator. So do single messages if it has a `device_id`.
    own: Communicator = field(default_factory=lambda: Communicator(GROUP_TAG, is_for_batches=True))
    pairs: Communicator = field(
        default_factory=lambda: Communicator(PAIR_TAG, is_for_batches=False)
    )

    def serves(self, call: str, tensors: Sequence[Tensor]) -> bool:
        """Say whether NCCL takes this call, and not Gloo. Raise if no backend does."""
        kinds = set()
        for tensor in tensors:
            if (label := label_of(tensor)) is not None:
                kinds.add(kind := "cpu" if label.device == CPU else "cuda")
                if kind not in self.backends:
                    _refuse_device(call, kind, tensor)
        on_gpu = "cuda" in kinds or "cpu" not in self.backends
        return on_gpu and self.backends.get("cuda") == "nccl"

    @contextmanager
    def connecting(self, index: int | None) -> Iterator[bool]:
        """Surround a call on this GPU, and tell whether it is the first since another was used.

        Each rank leaves its GPU in the store, so no collective is added. Once all ranks have met
        in the call, any of them can see that two have one GPU.
        """
        if index is None or self.used[-1:] == [index]:
            yield False
            return
        self.used = [*(other for other in self.used if other != index), index]
        if driver.process.nccl_device is None:
            driver.process.nccl_device = index
        self.store.set(f"pytest-ddp/gpu/{self.rank}", driver.identity_of(index))
        yield True
        self._require_own_gpus()

    def _require_own_gpus(self) -> None:
        users: dict[bytes, int] = {}
        for rank in range(self.size):
            if not self.store.check([key := f"pytest-ddp/gpu/{rank}"]):
                continue
            if (first := users.setdefault(gpu := self.store.get(key), rank)) != rank:
                self.used.clear()
                raise dist.DistBackendError(
                    f"NCCL error: invalid usage. Duplicate GPU detected: the group's ranks {first} "
                    f"and {rank} are on the same GPU, virtual {gpu.decode()}.\nRemedy: call "
                    'torch.cuda.set_device(local_rank) before anything uses "cuda" with no index, '
                    "as .cuda() and the object collectives do, and put each tensor on that GPU."
                )

    def communicator_for(self, call: str) -> Communicator:
        if call == "recv_anysource":
            raise NotImplementedError(
                "ProcessGroupNCCL does not support recvAnysource; give recv a src"
            )
        return self.pairs if self.coalesced is None and self.bound is None else self.own

    def note_collective(self, call: str) -> None:
        if call.startswith(_MADE_OF_MESSAGES):
            self.own.connected.update(product(_MESSAGES, range(self.size)))

    def gpu_of(self, tensors: Sequence[Tensor]) -> int | None:
        found = {label.device: tensor for tensor in tensors if (label := label_of(tensor))}
        if len(found) > 1:
            refuse("Expected all tensors to be on the same device", *found.values())
        for index, tensor in found.items():
            if self.bound not in (None, index):
                problem = (
                    f"Tensor found on device cuda:{index} but backend constrained to "
                    f"cuda:{self.bound}"
                )
                refuse(problem, tensor, kind=dist.DistBackendError)
        return next(iter(found), None)

    def gpu_for_barrier(self, device_ids: Sequence[int]) -> int:
        """Choose as NCCL does, which is not by the current device."""
        known = [*device_ids, *([] if self.bound is None else [self.bound]), *self.used]
        by_rank = dist.get_rank() % driver.start_driver()
        return driver.require_ordinal(known[0] if known else by_rank)


_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Group]" = weakref.WeakKeyDictionary()


def _refuse_device(call: str, kind: str, tensor: Tensor) -> None:
    problem = f"No backend type associated with device type {kind}, in {call}"
    remedy = 'this group is NCCL\'s, so move the tensor to the GPU, or use "cpu:gloo,cuda:nccl"'
    refuse(problem, tensor, remedy=remedy if kind == "cpu" else "move the tensor to the CPU")


def make_group(new: compat.GroupRequest, make_on_gloo: Callable[[], Any]) -> Any:
    """Make a process group. With a `device_id`, NCCL connects it at once."""
    if "nccl" in new.backends.values() and not driver.start_driver():
        raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
    state = _Group(new.backends, new.store, new.rank or 0, new.size)
    if new.is_member and new.device_id is not None and "nccl" in new.backends.values():
        state.bound = driver.require_ordinal(new.device_id.index)
    with state.connecting(state.bound):
        group = make_on_gloo()
    if new.is_member:
        _groups[group] = state
    return group


def backends_of(group: dist.ProcessGroup) -> dict[str, str] | None:
    return state.backends if (state := _groups.get(group)) else None


def is_nccl(group: dist.ProcessGroup | None, tensors: Sequence[Tensor]) -> bool:
    state = _groups.get(group or dist.group.WORLD)  # type: ignore[arg-type]
    return state is not None and state.serves("batch_isend_irecv", tensors)


def call_method(
    call: str, original: Function, group: dist.ProcessGroup, *args: Any, **kwargs: Any
) -> Any:
    """Carry out a method of a group. `call` is its name in torch.distributed."""
    if (state := _groups.get(group)) is None:
        return original(group, *args, **kwargs)
    with modes.real_world():
        tensors = tensors_in((*args, *kwargs.values()))
        is_on_nccl = state.serves(call, tensors)
        if call == "barrier":
            options = next(iter((*args, *kwargs.values())), None)
            options, on_gpu, device_ids = compat.barrier_on_cpu(options)
            is_on_nccl = is_on_nccl or (on_gpu and "nccl" in state.backends.values())
            index = state.gpu_for_barrier(device_ids) if is_on_nccl else None
            args, kwargs = (options,), {}
        elif is_on_nccl:
            index = state.gpu_of(tensors)
        else:
            _require_gloo_support(call, tensors)
        if not is_on_nccl:
            return original(group, *args, **kwargs)
        with state.connecting(index) as is_first:
            if call in _MESSAGES:
                communicator = state.communicator_for(call)
                work = communicator.post(call, original, group, *compat.message_of(args, kwargs))
            else:
                state.note_collective(call)
                work = collectives.run(call, original, group, args, kwargs)
                if is_first:  # NCCL connects in this call, and so blocks in it too.
                    work.wait()
            if state.coalesced is None:
                messages.await_connections([work])
            else:
                state.coalesced.append(work)
            return work


def coalesce(original: Function, group: dist.ProcessGroup, device: Any, *, begins: bool) -> Any:
    """Gloo cannot, so each call in the block runs by itself. Its end gives one `Work` for all."""
    if (state := _groups.get(group)) is None:
        return original(group, device)
    works, state.coalesced = state.coalesced or [], [] if begins else None
    messages.await_connections(works)
    return None if begins else messages.Batch(works)


def post_batch(original: Callable[..., list[dist.Work]], ops: list[dist.P2POp]) -> list[dist.Work]:
    """Do `batch_isend_irecv`, whose messages connect together once all are posted."""
    state = _groups[ops[0].group]
    posted: list[dist.Work] = []
    state.coalesced = posted
    try:
        works = messages.post_batch(original, ops)
    finally:
        state.coalesced = None
    messages.await_connections(posted)
    return works


def _require_gloo_support(call: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors if call in _MESSAGES else ():
        if (label := label_of(tensor)) is not None and label.device != CPU:
            refuse(f"Gloo cannot {call} a CUDA tensor", tensor, remedy="use NCCL, or a CPU tensor")


@contextmanager
def native_call(call: str, group: Any, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Apply NCCL's rules on devices to a call that C++ makes, past the group's Python methods."""
    state = _groups.get(group) if isinstance(group, dist.ProcessGroup) else None
    with modes.real_world():
        index = state.gpu_of(tensors) if state and state.serves(call, tensors) else None
    if state is None:
        yield
        return
    state.note_collective(call)
    with state.connecting(index):
        yield


@rule("_c10d_functional", "_c10d_functional_autograd")
def _functional_collective(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    group = compat.group_named(args[-1]) if args else None
    with native_call(modes.name_and_module(func)[0], group, tensors_in(args)):
        return compute(func, args, kwargs)
