"""Reading the stack: where the user's code is, and whether it waits for a collective."""

import linecache
import os
from functools import lru_cache
from types import FrameType

import torch

from pytest_ddp._analyze.explanation import DDP_BACKWARD, DDP_FORWARD, DDP_INIT
from pytest_ddp._common.stacks import is_harness, is_rank_loop, is_users


def _in_torch(*parts: str) -> str:
    return os.path.join(os.path.dirname(torch.__file__), *parts)


_C10D = _in_torch("distributed", "distributed_c10d.py")
_DDP = _in_torch("nn", "parallel", "distributed.py")
_AUTOGRAD = _in_torch("autograd", "graph.py")
#: Where the main thread stands while C++ waits for a collective.
_WAITING_PLACES = tuple(map(_in_torch, ("distributed", "futures", "_ops.py", "_inductor")))

_USERS, _LIBRARY, _HARNESS, _BOTTOM = range(4)


@lru_cache(maxsize=4096)
def _owner(path: str) -> int:
    if is_rank_loop(path):
        return _BOTTOM
    return _USERS if is_users(path) else _HARNESS if is_harness(path) else _LIBRARY


def locate(frame: FrameType | None) -> tuple[str, int, str]:
    """The file and line of the user's call that led here, and what they called, if notable.

    Where no file is the user's own, as for installed tests, the outermost library line serves.
    """
    path, line, via, innermost = "", 0, "", True
    while frame is not None and (owner := _owner(frame.f_code.co_filename)) != _BOTTOM:
        code = frame.f_code
        if owner != _HARNESS:
            path, line = code.co_filename, frame.f_lineno
            if owner == _USERS:
                break
            if path == _DDP:
                via = DDP_INIT if code.co_name == "__init__" else DDP_FORWARD
            elif path == _AUTOGRAD and innermost:
                via = DDP_BACKWARD
            elif path == _C10D and "_object" in code.co_name:
                via = code.co_name
            innermost = False
        frame = frame.f_back
    return path, line, via


def short_place(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}" if path else ""


def waits_for_its_last_call(frame: FrameType) -> bool:
    return frame.f_code.co_filename == _C10D


def may_wait_for_the_gpu(frame: FrameType) -> bool:
    """An NCCL call returns at once, and the wait for it comes where the host needs the GPU."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return any(call in line for call in ("synchronize(", ".item()", ".cpu()", ".tolist()"))


def may_wait_for_a_call(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    if path.startswith((*_WAITING_PLACES, _DDP, _AUTOGRAD)):
        return True
    line = linecache.getline(path, frame.f_lineno)
    return ".wait()" in line or "wait_tensor" in line or "wait_all(" in line
