"""Making a job's clocks and memory readings wrong, which shows the outputs that come from them.

The code that keeps deadlines still gets true readings: ours, Python's, torch's and W&B's.
"""

import datetime
import functools
import resource
import sys
import time as real_time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import currentframe
from typing import Any
from unittest import mock

import psutil
import torch

from pytest_ddp._common.stacks import is_harness, is_standard_library
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import stdlib

#: The clocks are so many seconds ahead and run so many times as fast, and each reading takes some
#: seconds more. That moves even a rounded duration, and trips no limit of an hour.
_AHEAD, _SPEED, _PER_READING = 61.0, 10.0, 0.02
_CLOCKS = "time", "perf_counter", "monotonic", "process_time", "thread_time"
_GPU_MEMORY = (
    "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
    "memory_stats", "mem_get_info",
)  # fmt: skip
_KEEP_DEADLINES = "torch", "wandb", "psutil", "filelock", "urllib3", "requests", "httpx", "coverage"
Function = Callable[..., Any]


class _Drift:
    """How many seconds all clocks are off by. It only grows."""

    def __init__(self) -> None:
        self._start, self._readings = time.monotonic(), 0

    def __call__(self) -> float:
        self._readings += 1
        gained = (_SPEED - 1) * (time.monotonic() - self._start)
        return _AHEAD + gained + _PER_READING * self._readings


@contextmanager
def skewed_readings() -> Iterator[None]:
    """Skew them within the block, also where a module has imported the functions by name."""
    drift = _Drift()
    changes: list[tuple[Any, str, Function]] = [
        *((real_time, name, lambda value: value + drift()) for name in _CLOCKS),
        *((real_time, f"{name}_ns", lambda value: value + int(drift() * 1e9)) for name in _CLOCKS),
        *((torch.cuda, name, _larger) for name in _GPU_MEMORY),
        (resource, "getrusage", _larger),
        (psutil, "virtual_memory", _larger),
        (psutil.Process, "memory_info", _larger),
        (psutil.Process, "memory_percent", _larger),
    ]
    skewed = {}
    with ExitStack() as patches:
        for owner, name, change in changes:
            original = getattr(owner, name)
            skewed[id(original)] = _for_the_job(original, change)
            patches.enter_context(mock.patch.object(owner, name, skewed[id(original)]))
        for module in list(sys.modules.values()):
            names = vars(module) if type(module) is type(sys) else {}
            if _is_the_jobs(str(names.get("__name__")), str(names.get("__file__") or "")):
                for name in [name for name, value in names.items() if id(value) in skewed]:
                    patches.enter_context(mock.patch.object(module, name, skewed[id(names[name])]))
        for name in ("now", "utcnow"):
            later = _for_the_job(
                vars(datetime.datetime)[name], lambda at: at + datetime.timedelta(seconds=drift())
            )
            patches.enter_context(stdlib.replacing(datetime.datetime, name, classmethod(later)))
        yield


def _for_the_job(original: Function, change: Function) -> Function:
    return functools.update_wrapper(_Reading(original, change), original)


class _Reading:
    """A function that skews its result for the job's code. It binds as the original does."""

    def __init__(self, original: Function, change: Function) -> None:
        self._original, self._change = original, change

    def __get__(self, instance: object, owner: object = None) -> Function:
        is_bound = instance is not None and hasattr(self._original, "__get__")
        return functools.partial(self, instance) if is_bound else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value, frame = self._original(*args, **kwargs), currentframe()
        caller, frame = frame and frame.f_back, None
        if caller and _is_the_jobs(caller.f_globals.get("__name__", ""), caller.f_code.co_filename):
            return self._change(value)
        return value


@functools.lru_cache(maxsize=4096)
def _is_the_jobs(module: str, path: str) -> bool:
    is_pythons = path.startswith("<frozen") or is_standard_library(path)
    keeps_deadlines = is_pythons or is_harness(path) or module.split(".")[0] in _KEEP_DEADLINES
    return bool(path) and not keeps_deadlines


def _larger(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _larger(part) for name, part in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(map(_larger, value)))
    return 2 * value + (1 << 30 if isinstance(value, int) else 1)
