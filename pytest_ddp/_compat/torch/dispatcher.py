"""Seeing every collective, by way of torch's dispatcher.

Python's collectives, DDP's C++ reducer, functional collectives and compiled graphs all reach a
backend through the `c10d` operators. A kernel under the BackendSelect key, which those operators
do not use, runs just before the backend's own.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from sys import _getframe
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pytest_ddp._compat.torch import reduce_ops

F = TypeVar("F", bound=Callable[..., Any])

#: The kernels last as long as their libraries do.
_libraries: list[torch.library.Library] = []
_operators: dict[str, "Operator"] = {}
_SKIPS_RECURSIVELY = hasattr(torch._C._dynamo.eval_frame, "_FrameAction")
#: How many frames a kernel has, with what hides it from the compiler.
_OWN_FRAMES = 1 if _SKIPS_RECURSIVELY else 2


class Operator:
    """One of torch's operators, as a kernel sees it: with a set of dispatch keys and arguments."""

    def __init__(self, name: str, overload: Any) -> None:
        self.name = name
        self.interceptor: Interceptor = _pass_through
        self._redispatch = overload._handle.redispatch_boxed
        self._below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        self._names = [argument.name for argument in overload._schema.arguments]
        # Tensors come first, then the group and perhaps a reduce op, and then plain values.
        self._group_at = self._names.index("process_group") if "process_group" in self._names else 1
        self._has_op = "reduce_op" in self._names

    def run(self, keyset: Any, args: tuple[Any, ...]) -> Any:
        """Carry the operator out."""
        __tracebackhide__ = True
        return self._redispatch(keyset & self._below, *args)

    def is_traced(self, keyset: Any) -> bool:
        """Say whether its tensors are fake or on the meta device, so that nothing is sent."""
        return bool(keyset.has(torch._C.DispatchKey.Meta))

    def by_name(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Name the arguments. The dispatcher leaves out trailing ones that have their defaults."""
        return dict(zip(self._names, args, strict=False))

    def group(self, args: tuple[Any, ...]) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(args[self._group_at])

    def signature(self, keyset: Any, args: tuple[Any, ...]) -> Hashable:
        """Return what is equal for two calls with like arguments."""
        at = self._group_at
        rest = args[at + 1 :]
        if self._has_op:
            rest = reduce_ops.value_of(rest[0]), *rest[1:]
        # The keys tell the device and the layout of the tensors.
        return (
            self,
            keyset.raw_repr(),
            dist.ProcessGroup.unbox(args[at]).group_name,
            _summary(args[:at] + rest),
        )


#: Takes the place of an operator. It is given the `Operator`, the keys, the arguments and the
#: caller's frame, if the thread has one.
Interceptor = Callable[[Operator, Any, tuple[Any, ...], FrameType | None], Any]


def add_kernels(namespace: str, names: Iterable[str]) -> list[Operator]:
    """Give these operators a kernel, unless they have one, and return those that torch has.

    It takes milliseconds, so a process that will be forked does it ahead of `intercept`.
    """
    overloads = getattr(torch.ops, namespace)
    present = [name for name in names if hasattr(overloads, name)]
    if new := [name for name in present if name not in _operators]:
        _libraries.append(torch.library.Library(namespace, "IMPL"))
        for name in new:
            operator = Operator(name, getattr(overloads, name).default)
            _libraries[-1].impl(name, _kernel(operator), "BackendSelect", with_keyset=True)
            _operators[name] = operator
    return [_operators[name] for name in present]


def remove_kernels() -> None:
    """Undo `add_kernels`, so that the operators run as if the plugin were not there."""
    _operators.clear()
    while _libraries:
        _libraries.pop()._destroy()


def intercept(namespace: str, names: Iterable[str], interceptor: Interceptor) -> None:
    """Send each call of these operators through `interceptor`."""
    for operator in add_kernels(namespace, names):
        operator.interceptor = interceptor


def unbox_work(result: Any) -> dist.Work | None:
    """Return the handle that an operator returned. NCCL returns none for a synchronous call."""
    boxed = result[-1] if type(result) is tuple else result
    return None if boxed is None else dist.Work.unbox(boxed)


def hide_from_compiler(function: F) -> F:
    """Keep torch.compile out of this function and all that it calls, without importing dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if _SKIPS_RECURSIVELY:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        function = _with_dynamo_off(function)
    vars(function)["_torchdynamo_disable"] = True  # Nor is it inlined into a compiled caller.
    return function


def _with_dynamo_off(function: F) -> F:
    """Do what `torch.compiler.disable` does, for torch 2.6, where a skip covers one frame only."""
    frames: Any = torch._C._dynamo.eval_frame

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        callback = frames.set_eval_frame(None)
        try:
            return function(self, *args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__code__.co_name)
    frames.skip_code(wrapper.__code__)
    return functools.wraps(function)(wrapper)  # type: ignore[return-value]


def _kernel(operator: Operator) -> Callable[..., Any]:
    def kernel(keyset: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        return operator.interceptor(operator, keyset, args, _getframe(_OWN_FRAMES - 1).f_back)

    return hide_from_compiler(kernel)


def _pass_through(operator: Operator, keyset: Any, args: tuple[Any, ...], _: object) -> Any:
    return operator.run(keyset, args)


def _summary(values: Iterable[Any]) -> tuple[Any, ...]:
    """Replace each tensor, in lists of any depth, by its dtype, its shape and its strides."""
    parts = []
    for value in values:
        if type(value) is list:
            parts.append(_summary(value))
        elif isinstance(value, torch.Tensor):
            parts.append(
                (value.dtype, value.shape, value.layout is torch.strided and value.stride())
            )
        else:
            parts.append(value)
    return tuple(parts)
