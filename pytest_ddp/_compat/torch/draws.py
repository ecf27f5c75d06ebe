"""Seeing each draw from torch's random generators, and from NumPy's global one.

Functions such as `torch.randn` and `dropout` end in a few operators that fill a tensor. These do
not use the BackendSelect key, so a kernel there sees them, and no other operator is slowed down.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy
import torch
from torch import Tensor

from pytest_ddp._compat.torch.operators import hide_from_compiler

#: Each one's result has the shape of its first argument, or at least as many rows.
_OPERATORS = (
    "_sample_dirichlet", "_standard_gamma", "bernoulli_.Tensor", "bernoulli_.float", "cauchy_",
    "exponential_", "geometric_", "log_normal_", "multinomial", "native_dropout", "normal_",
    "normal.Tensor_Tensor", "normal.Tensor_float", "poisson", "random_", "random_.from",
    "random_.to", "uniform_",
)  # fmt: skip
#: These call one of the above, and show that the shape was taken from another tensor.
_LIKE_OPERATORS = ("rand_like", "randint_like", "randint_like.low_dtype", "randn_like")

_NUMPY_FUNCTIONS = ("beta", "binomial", "normal", "rand", "randint", "randn", "random", "uniform")


class Draw(NamedTuple):
    """One call that has drawn random numbers."""

    #: The tensor that was filled, or else the one that gave the numbers their shape.
    argument: Tensor
    numbers: Tensor
    #: The generator's state, which is equal for two draws of the same numbers.
    state: object
    #: The call was of the `_like` kind.
    is_like_another: bool
    #: For torch's, the operator, its plain arguments, and all that it returned.
    operator: str = ""
    scalars: tuple[float, ...] = ()
    result: Any = None

    @property
    def kept_share(self) -> float:
        """The chance of a 1 in a mask of the kind that dropout draws; else 0."""
        if self.operator == "native_dropout":
            return 1 - self.scalars[0]
        # The dispatcher leaves out an argument that has its default.
        return (*self.scalars, 0.5)[0] if self.operator == "bernoulli_.float" else 0.0

    def keep_all(self) -> None:
        """Make such a mask all ones."""
        self.numbers.fill_(1)
        if self.operator == "native_dropout" and False not in self.scalars[1:]:
            self.result[0].copy_(self.argument / self.kept_share)


Listener = Callable[[Draw], None]
_listeners: list[Listener] = []
_libraries: list[torch.library.Library] = []
_open_calls: list[str] = []


@contextmanager
def after_each_draw(listener: Listener) -> Iterator[None]:
    """Call `listener` after each draw within the block."""
    _listeners.append(listener)
    try:
        if not _libraries:
            _libraries.append(torch.library.Library("aten", "IMPL"))
            for name in (*_OPERATORS, *_LIKE_OPERATORS):
                _libraries[0].impl(name, _kernel(name), "BackendSelect", with_keyset=True)
        with ExitStack() as stack:
            for name in _NUMPY_FUNCTIONS:
                watched = _watched_numpy(getattr(numpy.random, name), listener)
                stack.enter_context(mock.patch.object(numpy.random, name, watched))
            yield
    finally:
        _listeners.remove(listener)
        if _libraries and not _listeners:
            _libraries.pop()._destroy()


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    redispatch = getattr(getattr(torch.ops.aten, packet), overload or "default").redispatch
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        state = None if _open_calls else _state(args, kwargs)
        _open_calls.append(name)
        try:
            result = redispatch(keyset & below, *args, **kwargs)
        finally:
            _open_calls.pop()
        if state is not None:
            numbers = result[-1] if isinstance(result, tuple) else result
            scalars = tuple(arg for arg in args if isinstance(arg, int | float))
            draw = Draw(args[0], numbers, state, name in _LIKE_OPERATORS, name, scalars, result)
            for listener in _listeners:
                listener(draw)
        return result

    return hide_from_compiler(kernel)


def _state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the state of the generator that a call will use; None if it draws no real numbers."""
    device = args[0].device
    if type(args[0]) not in (Tensor, torch.nn.Parameter) or device.type not in ("cpu", "cuda"):
        return None
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    given = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator))
    if (generator := next(given, None)) is not None:
        return generator.get_state()
    return torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)


def _watched_numpy(function: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    @functools.wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        drawn = function(*args, **kwargs)
        if not torch.compiler.is_compiling() and isinstance(drawn, numpy.ndarray):
            state = numpy.random.get_state(legacy=False)["state"]
            parts = [numpy.asarray(part).tobytes() for part in state.values()]
            numbers = torch.tensor(drawn, dtype=torch.float32, device="cpu")
            listener(Draw(numbers, numbers, parts, is_like_another=False))
        return drawn

    return draw
