"""Patching DataParallel's modules so that they take the CPU for several accelerators.

Only names inside those modules are replaced. All other code sees the real torch.
"""

import builtins
import importlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch


class _TorchProxy:
    """Replaces the name `torch` in one module. Its accelerator, if it has one, is the CPU."""

    def __init__(self, *, has_accelerator: bool) -> None:
        self.accelerator = SimpleNamespace(
            is_available=lambda: has_accelerator,
            current_accelerator=lambda: torch.device("cpu"),
            current_stream=lambda device=None: nullcontext(),
            device_index=lambda index: nullcontext(),
        )
        # Older releases ask CUDA by name.
        self.cuda = SimpleNamespace(
            Stream=torch.cuda.Stream,
            is_available=lambda: False,
            current_stream=lambda device=None: nullcontext(),
            device=lambda index: nullcontext(),
            stream=lambda stream: nullcontext(),
        )
        self.amp = SimpleNamespace(autocast=lambda _, **options: torch.autocast("cpu", **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def is_autocast_enabled() -> bool:
        """Report the CPU's setting, which `parallel_apply` then passes on to its threads."""
        return torch.is_autocast_enabled("cpu")


class _UnindexedTorchProxy(_TorchProxy):
    """Also drops a device's index: DataParallel requires parameters to be on device 0 exactly."""

    @staticmethod
    def device(*args: object) -> torch.device:
        return torch.device("cpu")


def _all_but_device_guards(checks: Iterable[object]) -> bool:
    """Act as `all`, except that `all(t.device.type != "cpu" for ...)` is true.

    torch's `Broadcast` and `Gather` refuse CPU tensors with that expression. It is recognised by
    the constant "cpu" in the generator's code.
    """
    code = getattr(checks, "gi_code", None)
    return (code is not None and "cpu" in code.co_consts) or builtins.all(checks)


@contextmanager
def on_cpu(count: int, comm: object, parallel_apply: object, gather: object) -> Iterator[None]:
    """Give DataParallel `count` devices that are all the CPU.

    `comm`, `parallel_apply` and `gather` replace the things of those names in `torch.nn.parallel`.
    """
    # Imported by name, since functions of `torch.nn.parallel` hide the modules of the same names.
    main, apply, replicate, functions = (
        importlib.import_module(f"torch.nn.parallel.{name}")
        for name in ("data_parallel", "parallel_apply", "replicate", "_functions")
    )
    patches = [
        (main, "_get_available_device_type", lambda: "cpu"),
        (main, "_get_all_device_indices", lambda: list(range(count))),
        (main, "torch", _UnindexedTorchProxy(has_accelerator=True)),
        (main, "parallel_apply", parallel_apply),
        (main, "gather", gather),
        (apply, "torch", _TorchProxy(has_accelerator=True)),
        (replicate, "comm", comm),
        (functions, "comm", comm),
        # Without an accelerator, `Scatter` creates no streams.
        (functions, "torch", _TorchProxy(has_accelerator=False)),
        (functions, "all", _all_but_device_guards),
    ]
    with ExitStack() as stack:
        for module, name, stand_in in patches:
            stack.enter_context(patch.object(module, name, stand_in))
        yield


def is_on_cpu() -> bool:
    """Tell whether an `on_cpu` block is open."""
    return isinstance(importlib.import_module("torch.nn.parallel.data_parallel").torch, _TorchProxy)


def backward_keeps_graph() -> bool:
    """Tell whether the backward pass that this thread is running has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
