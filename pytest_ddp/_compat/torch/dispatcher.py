"""Seeing every collective, by way of torch's dispatcher.

Python's collectives, DDP's C++ reducer, functional collectives and compiled graphs all reach a
backend through the `c10d` operators. A kernel under the BackendSelect key, which those operators
do not use, runs just before the backend's own.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

#: Takes the place of an operator. It is given the operator's name, its arguments by name, and a
#: function that carries it out.
Interceptor = Callable[[str, dict[str, Any], Callable[[], Any]], Any]
F = TypeVar("F", bound=Callable[..., Any])

_libraries: list[torch.library.Library] = []
_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def intercept(namespace: str, names: Iterable[str], interceptor: Interceptor) -> None:
    """Send each call of these operators through `interceptor`, unless it is only being traced."""
    library, operators = torch.library.Library(namespace, "IMPL"), getattr(torch.ops, namespace)
    for name in names:
        if hasattr(operators, name):
            kernel = _kernel(name, getattr(operators, name).default, interceptor)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    _libraries.append(library)  # The kernels last as long as it does.


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    """Return the process group that an operator was given."""
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(result: Any) -> dist.Work | None:
    """Return the handle that an operator returned. NCCL returns none for a synchronous call."""
    boxed = result[-1] if type(result) is tuple else result
    return None if boxed is None else dist.Work.unbox(boxed)


def reduce_op_name(boxed: Any) -> str:
    """Return the name, such as SUM, of the reduce op that an operator was given."""
    return _REDUCE_OPS.get(boxed.op(), "?")


def hide_from_compiler(function: F) -> F:
    """Keep torch.compile out of this function and all that it calls, without importing dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # Nor is it inlined into a compiled caller.
    return function


def _kernel(name: str, operator: Any, interceptor: Interceptor) -> Callable[..., Any]:
    parameters = [argument.name for argument in operator._schema.arguments]
    redispatch = operator._handle.redispatch_boxed
    keys = torch._C.DispatchKey
    below, meta = torch._C._dispatch_keyset_full_after(keys.BackendSelect), keys.Meta

    def kernel(keyset: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        if keyset.has(meta):
            return redispatch(keyset & below, *args)
        # The dispatcher leaves out trailing arguments that have their default values.
        arguments = dict(zip(parameters, args, strict=False))
        return interceptor(name, arguments, lambda: redispatch(keyset & below, *args))

    return hide_from_compiler(kernel)
