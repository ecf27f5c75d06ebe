"""Seeing the arrays that are drawn through the functions of `numpy.random`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor

_FUNCTIONS = ("beta", "binomial", "normal", "rand", "randint", "randn", "random", "uniform")
#: It is given the numbers, and the generator's state after the draw.
Listener = Callable[[Tensor, object, bool], None]


@contextmanager
def after_each_numpy_draw(listener: Listener) -> Iterator[None]:
    """Call `listener` after each draw of an array within the block."""
    with ExitStack() as stack:
        for name in _FUNCTIONS:
            watched = _watched(getattr(numpy.random, name), listener)
            stack.enter_context(mock.patch.object(numpy.random, name, watched))
        yield


def _watched(function: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    @functools.wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        drawn = function(*args, **kwargs)
        if not torch.compiler.is_compiling() and isinstance(drawn, numpy.ndarray):
            state = numpy.random.get_state(legacy=False)["state"]
            parts = [numpy.asarray(part).tobytes() for part in state.values()]
            listener(torch.tensor(drawn, dtype=torch.float32, device="cpu"), parts, False)
        return drawn

    return draw
