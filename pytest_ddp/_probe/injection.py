"""Injecting faults into a rank's training, by hooks on every optimizer and on the backward pass."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from pytest_ddp._common.arguments import BAD_NUMBERS, Fault
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._probe import hooks, steps


@contextmanager
def injecting(
    faults: Sequence[Fault], rank: int, tell: Callable[[int, str], None]
) -> Iterator[None]:
    """Fire this rank's faults within the block. `tell` gets each one's position and kind first."""
    pending = {n: fault for n, fault in enumerate(faults) if fault.rank in (None, rank)}
    injector = _Injector(pending, tell)
    with ExitStack() as stack:
        if pending:
            stack.enter_context(steps.step_ended.subscribed(injector.after_step))
        if any(fault.kind in BAD_NUMBERS for fault in pending.values()):
            stack.enter_context(hooks.after_backward.subscribed(injector.after_backward))
            stack.enter_context(steps.gradients_ready.subscribed(injector.before_update))
        yield


class _Injector:
    """Fires each fault once, at its step."""

    def __init__(self, pending: dict[int, Fault], tell: Callable[[int, str], None]) -> None:
        self._pending, self._tell = pending, tell
        self._pid = os.getpid()

    def after_step(self, number: int) -> None:
        for fault in self._take_due(number, bad_numbers=False):
            signal.raise_signal(signal.Signals[str(fault.kind)])

    def after_backward(self) -> None:
        """Fire before any GradScaler looks at the gradients."""
        self._spoil(steps.in_progress(), _finished_gradients)

    def before_update(self, update: steps.Update) -> None:
        """Fire what is still due, as when the step runs inside the backward pass."""
        self._spoil(update.step, lambda: _first_gradient(update.parameters))

    def _spoil(self, step: int, find_gradients: Callable[[], list[torch.Tensor]]) -> None:
        is_due = any(f.step == step and f.kind in BAD_NUMBERS for f in self._pending.values())
        if is_due and (gradients := find_gradients()):
            for fault in self._take_due(step, bad_numbers=True):
                for gradient in gradients:
                    gradient[(0,) * gradient.ndim] = float(str(fault.kind))

    def _take_due(self, step: int, *, bad_numbers: bool) -> Iterator[Fault]:
        for position, fault in list(self._pending.items()):
            is_due = fault.step == step and (fault.kind in BAD_NUMBERS) == bad_numbers
            if is_due and os.getpid() == self._pid:
                del self._pending[position]
                self._tell(position, str(fault.kind))
                yield fault


def _finished_gradients() -> list[torch.Tensor]:
    """Return one gradient of each optimizer, or none while DDP has yet to reduce them.

    A bad number from before the reduction would reach every rank.
    """
    found = wrappers.live(Optimizer, DistributedDataParallel)
    if not all(getattr(model, "require_backward_grad_sync", True) for model in found):
        return []
    optimizers = (optimizer for optimizer in found if isinstance(optimizer, Optimizer))
    return [g for optimizer in optimizers for g in _first_gradient(steps.parameters_of(optimizer))]


def _first_gradient(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    gradients = (p.grad for p in parameters if p.grad is not None)
    shards = (grad.to_local() if hasattr(grad, "to_local") else grad for grad in gradients)
    return [shard.detach() for shard in shards if shard.numel() and not shard.is_sparse][:1]
