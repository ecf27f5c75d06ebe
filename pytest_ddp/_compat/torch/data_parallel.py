"""The private seams at which DataParallel meets devices."""

import builtins
import importlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch


class _Torch:
    """`torch`, as DataParallel's modules see it: every device is the CPU, and an accelerator."""

    def __init__(self, *, has_accelerator: bool) -> None:
        self.accelerator = SimpleNamespace(
            is_available=lambda: has_accelerator,
            current_accelerator=lambda: torch.device("cpu"),
            current_stream=lambda device=None: nullcontext(),
            device_index=lambda index: nullcontext(),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def is_autocast_enabled() -> bool:
        return torch.is_autocast_enabled("cpu")


class _OneDevice(_Torch):
    @staticmethod
    def device(*args: object) -> torch.device:
        return torch.device("cpu")


def _all_but_device_guards(checks: Iterable[object]) -> bool:
    """`all`, except that `all(t.device.type != "cpu" for ...)` holds."""
    code = getattr(checks, "gi_code", None)
    return (code is not None and "cpu" in code.co_consts) or builtins.all(checks)


@contextmanager
def on_cpu(count: int, comm: object, parallel_apply: object, gather: object) -> Iterator[None]:
    """Give DataParallel `count` devices, and these in place of those in `torch.nn.parallel`."""
    top, apply, replicate, functions = (
        importlib.import_module(f"torch.nn.parallel.{name}")
        for name in ("data_parallel", "parallel_apply", "replicate", "_functions")
    )
    seams = [
        (top, "_get_available_device_type", lambda: "cpu"),
        (top, "_get_all_device_indices", lambda: list(range(count))),
        (top, "torch", _OneDevice(has_accelerator=True)),
        (top, "parallel_apply", parallel_apply),
        (top, "gather", gather),
        (apply, "torch", _Torch(has_accelerator=True)),
        (replicate, "comm", comm),
        (functions, "comm", comm),
        (functions, "torch", _Torch(has_accelerator=False)),
        (functions, "all", _all_but_device_guards),
    ]
    with ExitStack() as stack:
        for module, name, stand_in in seams:
            stack.enter_context(patch.object(module, name, stand_in))
        yield


def is_on_cpu() -> bool:
    return isinstance(importlib.import_module("torch.nn.parallel.data_parallel").torch, _Torch)


def backward_keeps_graph() -> bool:
    """Whether the backward pass that this thread is running has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
