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
    after: Callable[[int], None], before: Callable[[Optimizer], None] = lambda optimizer: None
) -> Iterator[None]:
    """Call `after` with the number of each step, from 1, counted over all optimizers together.

    An optimizer may step another inside its own step, as ZeRO does. That is one step.
    """
    ended = depth = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin(optimizer: Optimizer, *_: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            before(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def end(*_: Any) -> None:
        nonlocal depth, ended
        depth -= 1
        if depth == 0:
            ended += 1
            after(ended)

    with register_optimizer_step_pre_hook(begin), register_optimizer_step_post_hook(end):
        yield
