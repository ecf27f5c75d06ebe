"""Private parts of the handles by which Python waits for a call: `Work`, futures and tensors."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from pytest_ddp._compat.torch import files
from pytest_ddp._compat.torch.operators import hide_from_compiler

#: Takes the place of a function. It is given the original, then the caller's arguments.
Replacement = Callable[..., Any]

#: The `Work` of each send and recv that a virtual NCCL has taken over, with what it knows of it.
imitated: "weakref.WeakKeyDictionary[dist.Work, Any]" = weakref.WeakKeyDictionary()
#: While a virtual NCCL hands a send or a recv to Gloo, whether it completes without its peer.
is_buffered: ContextVar[bool | None] = ContextVar("is_buffered", default=None)
_read_pointer = ctypes.c_void_p.from_address
_HEADER_SIZE = object.__basicsize__


def address_of(work: dist.Work) -> int:
    """Return the address of the C++ object, which identifies a call without keeping it alive.

    The Python object will not do: the dispatcher's kernel and the caller each get a new one. Nor
    can the kernel's be kept, because Gloo cancels a send or a recv when its `Work` is dropped.
    pybind11 stores the address first in an instance (`instance::simple_value_holder`).
    """
    return _read_pointer(id(work) + _HEADER_SIZE).value or 0


def storage_address(tensor: torch.Tensor) -> int:
    """Return the key under which functional collectives file the `Work` of their result."""
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]


def source_of(work: dist.Work) -> int:
    """Return the rank, within its group, that a completed recv took its message from."""
    return work._source_rank()


def current_stream(device: str) -> int:
    """Return the id of this thread's stream on its current device of that type."""
    return int(getattr(torch.get_device_module(device).current_stream(), "stream_id", 0))


def replace_waits(
    *,
    work_wait: Replacement,
    get_future: Replacement,
    future_wait: Replacement,
    future_then: Replacement,
    collect_futures: Replacement,
) -> None:
    """Send every use of these functions from Python through its replacement."""
    replace(dist.Work, "wait", work_wait)
    replace(dist.Work, "get_future", get_future)
    replace(torch._C.Future, "wait", future_wait)
    replace(torch._C.Future, "then", future_then)
    replace(torch._C, "_collect_all", collect_futures)


def replace_completions(
    *,
    work_ends: Replacement,
    get_future: Replacement,
    future_ends: Replacement,
    future_is_chained: Replacement,
    collect_futures: Replacement,
) -> None:
    """Likewise for all the ways in which Python learns that a call has completed.

    A function whose name has `ends` tells so by returning anything but False.
    """
    for name in ("wait", "is_completed", "result"):
        replace(dist.Work, name, work_ends)
    replace(dist.Work, "get_future", get_future)
    for name in ("wait", "done", "value"):
        replace(torch._C.Future, name, future_ends)
    for name in ("then", "add_done_callback"):
        replace(torch._C.Future, name, future_is_chained)
    replace(torch._C, "_collect_all", collect_futures)


def is_async(frames: list[FrameType]) -> bool:
    """Say whether the public function in these frames, innermost first, returns without waiting.

    The operators of older releases have no argument that tells.
    """
    own = list(takewhile(lambda frame: frame.f_code.co_filename in files.C10D, frames))
    names = [frame.f_code.co_name for frame in own]
    if names[:1] in (["isend"], ["irecv"]):
        return "send" not in names and "recv" not in names
    return bool(own) and bool(own[0].f_locals.get("async_op"))


def batch_of(frames: list[FrameType]) -> object | None:
    """Return what stands for the batch of the send or the recv in these frames, if it has one."""
    for frame in frames:
        if frame.f_code.co_name == "batch_isend_irecv":
            # To keep the frame itself would keep the batch's tensors.
            mark: object = frame.f_locals.setdefault("pytest_ddp_batch", object())
            return mark
    return next(iter(distributed_c10d._world.pg_coalesce_state.values()), None)


def replace_messages(replacement: Replacement) -> None:
    """Likewise for the methods that start a send or a recv, and hand its `Work` to Python."""
    for name in ("send", "recv", "recv_anysource"):
        replace(dist.ProcessGroup, name, replacement)


def replace(owner: Any, name: str, replacement: Replacement) -> None:
    """Send each use of one native method or function from Python through its replacement."""
    original = getattr(owner, name)
    may_be_overridden = owner in (dist.Work, dist.ProcessGroup)

    def replaced(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if may_be_overridden and type(self) is not owner:
            return original(self, *args, **kwargs)
        return replacement(original, self, *args, **kwargs)

    # For a Python subclass of those, pybind11's `get_override` takes this for an override. It
    # avoids endless recursion only if the calling frame has the method's name and `self` first.
    replaced.__code__ = replaced.__code__.replace(co_name=name)
    setattr(owner, name, functools.wraps(original)(hide_from_compiler(replaced)))
