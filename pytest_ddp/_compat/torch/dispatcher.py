"""Seeing every collective, by way of torch's dispatcher.

Python's collectives, DDP's C++ reducer, functional collectives and compiled graphs all reach a
backend through the `c10d` operators. A kernel under the BackendSelect key, which those operators
do not use, runs just before the backend's own.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

#: Called with the operator's name, its arguments by name, and a function that carries it out.
Observer = Callable[[str, dict[str, Any], Callable[[], Any]], Any]

_libraries: list[torch.library.Library] = []
_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def observe(names: Iterable[str], observer: Observer) -> None:
    library = torch.library.Library("c10d", "IMPL")
    for name in names:
        if hasattr(torch.ops.c10d, name):
            library.impl(name, _kernel(name, observer), "BackendSelect", with_keyset=True)
    _libraries.append(library)  # The kernels last as long as it does.


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def reduce_op_name(boxed: Any) -> str:
    return _REDUCE_OPS.get(boxed.op(), "?")


def _kernel(name: str, observer: Observer) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    parameters = [argument.name for argument in operator._schema.arguments]
    redispatch = operator._handle.redispatch_boxed
    keys = torch._C.DispatchKey
    below, meta = torch._C._dispatch_keyset_full_after(keys.BackendSelect), keys.Meta

    def kernel(keyset: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        if keyset.has(meta):
            return redispatch(keyset & below, *args)
        arguments = dict(zip(parameters, args, strict=False))
        return observer(name, arguments, lambda: redispatch(keyset & below, *args))

    _hide_from_compiler(kernel)
    return kernel


def _hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keep torch.compile out of this function and all that it calls, without importing dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
