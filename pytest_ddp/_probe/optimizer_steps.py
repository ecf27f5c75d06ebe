"""Calling functions around each step of any optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


@contextmanager
def around_each_step(
    after: Callable[[int], None],
    before: Callable[[Optimizer], None] = lambda optimizer: None,
    *,
    after_closure: bool = False,
) -> Iterator[None]:
    """Call `after` with the number of each step, from 1, counted over all optimizers together.

    An optimizer may step another inside its own step, as ZeRO does. That is one step. With
    `after_closure`, a step that is given a closure calls `before` once that has made the gradients.
    """
    ended = depth = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal depth
        depth += 1
        if depth > 1:
            return None
        closure = kwargs.get("closure") or (args[1] if args[1:] else None)
        if not (after_closure and callable(closure)):
            before(optimizer)
            return None
        closure = _then_once(closure, lambda: before(optimizer))
        if "closure" in kwargs:
            return args, kwargs | {"closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def end(*_: Any) -> None:
        nonlocal depth, ended
        depth -= 1
        if depth == 0:
            ended += 1
            after(ended)

    with register_optimizer_step_pre_hook(begin), register_optimizer_step_post_hook(end):
        yield


def _then_once(closure: Callable[[], Any], action: Callable[[], None]) -> Callable[[], Any]:
    """L-BFGS calls its closure many times in a step, with other weights each time."""
    pending = [action]

    def call() -> Any:
        __tracebackhide__ = True
        loss = closure()
        if pending:
            pending.pop()()
        return loss

    return call
