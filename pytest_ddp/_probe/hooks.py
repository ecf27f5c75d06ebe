"""The one table of hooks into a rank's training. A hook that nobody subscribes to costs nothing.

Whatever watches or steers training subscribes here, and patches nothing of torch's itself. torch is
patched while a hook has subscribers. The hooks on optimizers are in `steps`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Generic, ParamSpec
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp._compat.torch import draws, passes

P = ParamSpec("P")


class Shared:
    """Keeps one context manager entered for as long as anybody is inside `held`."""

    def __init__(self, make: Callable[[], AbstractContextManager[object]]) -> None:
        self._make, self._entered, self._holders = make, ExitStack(), 0

    @contextmanager
    def held(self) -> Iterator[None]:
        if not self._holders:
            self._entered.enter_context(self._make())
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._entered.close()


class Hook(Generic[P]):
    """Calls its subscribers, in the order in which they came. It is false while it has none."""

    def __init__(self, patch: Shared | None = None) -> None:
        self._patch = patch
        self._subscribers: list[Callable[P, object]] = []

    def __bool__(self) -> bool:
        return bool(self._subscribers)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        __tracebackhide__ = True
        for subscriber in tuple(self._subscribers):
            subscriber(*args, **kwargs)

    @contextmanager
    def subscribed(self, subscriber: Callable[P, object]) -> Iterator[None]:
        with self._patch.held() if self._patch else nullcontext():
            self._subscribers.append(subscriber)
            try:
                yield
            finally:
                self._subscribers.remove(subscriber)


@contextmanager
def _patch_zero_grad() -> Iterator[None]:
    with (
        passes.before_each(Optimizer, "zero_grad", lambda *_: gradients_cleared()),
        passes.before_each(nn.Module, "zero_grad", lambda *_: gradients_cleared()),
    ):
        yield


@contextmanager
def _patch_autocast() -> Iterator[None]:
    enter = torch.autocast.__enter__

    @functools.wraps(enter)
    def enter_and_tell(context: Any) -> Any:
        entered = enter(context)
        if not torch.compiler.is_compiling() and torch.is_autocast_enabled(context.device):
            autocast_entered(context.device)
        return entered

    with mock.patch.object(torch.autocast, "__enter__", enter_and_tell):
        yield


_modules = Shared(lambda: passes.around_each_module(before_module, after_module))
_backward = Shared(lambda: passes.around_each_backward(before_backward, after_backward))

#: A module is called, outside compiled code, with these arguments; and it has returned this output,
#: which is None if it raised.
before_module: Hook[[nn.Module, tuple[Any, ...]]] = Hook(_modules)
after_module: Hook[[nn.Module, tuple[Any, ...], Any]] = Hook(_modules)
#: An outermost backward pass begins from these losses; and it has ended.
before_backward: Hook[[Any]] = Hook(_backward)
after_backward: Hook[[]] = Hook(_backward)
gradients_cleared: Hook[[]] = Hook(Shared(_patch_zero_grad))
#: Autocast for this type of device is turned on, outside compiled code.
autocast_entered: Hook[[str]] = Hook(Shared(_patch_autocast))
#: torch or NumPy has drawn random numbers.
after_draw: Hook[[draws.Draw]] = Hook(Shared(lambda: draws.after_each_draw(after_draw)))
#: A collective is about to be made: its kind, its group's ranks, and the tensors of its first
#: argument. The observer calls it for every collective, however the program spells that.
before_collective: Hook[[str, tuple[int, ...], list[Tensor]]] = Hook()
