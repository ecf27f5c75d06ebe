"""What an optimizer step is, for every check, fault and trace.

An *update* is one call of an optimizer's `step()` that returns. A call that one optimizer makes
inside another's, as ZeRO does, is part of it. A call that only creates the optimizer's state, as in
`get_state_dict`, is no update, nor is one that a GradScaler has cancelled.

A *step* is made of all updates until an optimizer comes to one of its parameters for a second time.
So the two optimizers of a GAN take one step together, as do DeepSpeed's calls for each parameter
group. An optimizer that was made after a step began starts the next step.
"""

import signal
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import currentframe
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_ddp._common.stacks import is_harness, users_place
from pytest_ddp._compat.torch import passes
from pytest_ddp._compat.torch.operators import hide_from_compiler
from pytest_ddp._probe import hooks
from pytest_ddp._probe.hooks import Hook, Shared
from pytest_ddp._state import tensors
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now


class Update(NamedTuple):
    """One call of `optimizer.step()`."""

    optimizer: Optimizer
    parameters: list[Tensor]
    #: The number of the step that it is part of, from 1.
    step: int


#: The ids of an optimizer and of one of its parameters.
_Pair = tuple[int, int]


@dataclass
class _Count:
    """The steps of one test body, example, function or script."""

    step: int = 0
    updated: set[_Pair] = field(default_factory=set)
    #: What the previous step updated, and this one has not yet.
    expected: set[_Pair] = field(default_factory=set)
    #: The optimizers made since this step began; and before that, if they have yet to be called.
    new: "weakref.WeakSet[Optimizer]" = field(default_factory=weakref.WeakSet)
    awaited: "weakref.WeakSet[Optimizer]" = field(default_factory=weakref.WeakSet)
    has_new_gradients: bool = False
    is_open: bool = False

    def number_of(self, optimizer: Optimizer, parameters: list[Tensor]) -> int:
        """Return the step that this update would be part of."""
        pairs = _pairs(optimizer, parameters)
        if not self.step or optimizer in self.new or not pairs.isdisjoint(self.updated):
            return self.step + 1
        # Another optimizer takes over the same parameters, as in a switch from Adam to SGD.
        takes_over = set(map(id, parameters)) <= {parameter for _, parameter in self.updated}
        return self.step + (takes_over and self.has_new_gradients)

    def add(self, update: Update) -> None:
        if update.step > self.step:
            self.expected = set() if self.new else self.updated
            self.awaited, self.new = self.new, weakref.WeakSet()
            self.step, self.updated, self.is_open = update.step, set(), True
        self.updated |= _pairs(update.optimizer, update.parameters)
        self.expected -= self.updated
        # A spare optimizer of the same parameters, or a wrapper such as SAM's, may never be called.
        if self.awaited:
            done = {parameter for _, parameter in self.updated}
            self.awaited -= [o for o in self.awaited if set(map(id, parameters_of(o))) <= done]
        self.awaited.discard(update.optimizer)
        self.has_new_gradients = False
        if not (self.expected or self.awaited):
            self.end_step()

    def end_step(self) -> None:
        __tracebackhide__ = True
        if self.is_open:
            self.is_open = False
            step_ended(self.step)


#: The innermost is last.
_counts = [_Count()]
#: The calls of `step()` that have begun, each after its frame. None is a call that is no update.
_calls: list[tuple[FrameType, Update | None]] = []


@contextmanager
def counting_afresh() -> Iterator[None]:
    """Number the steps of the block from 1. If it ends well, its last step ends with it."""
    __tracebackhide__ = True
    _counts.append(_Count(new=weakref.WeakSet(_counts[-1].new)))
    try:
        yield
        _counts[-1].end_step()
    finally:
        _counts.pop()
        _calls.clear()


def in_progress() -> int:
    """Return the number of the first step that has not ended."""
    return _counts[-1].step + (not _counts[-1].is_open)


def journal_steps(journal: JournalWriter) -> Shared:
    """Return what writes an `OptimizerStepped` for each update, while anybody holds it."""

    def write(update: Update) -> None:
        rates = tuple(float(g["lr"]) for g in update.optimizer.param_groups if _has_rate(g))
        has_handler = callable(signal.getsignal(signal.SIGTERM))
        journal.write(
            events.OptimizerStepped(now(), update.step, has_handler, users_place(), rates)
        )

    return Shared(lambda: after_update.subscribed(write))


@contextmanager
def _patch_optimizers() -> Iterator[None]:
    with (
        register_optimizer_step_pre_hook(_begin_call),
        register_optimizer_step_post_hook(_end_call),
        passes.before_each(Optimizer, "add_param_group", _note_optimizer),
        hooks.after_backward.subscribed(_note_backward),
    ):
        yield
    _calls.clear()


_optimizers = Shared(_patch_optimizers)

#: An optimizer is being made, or given another parameter group.
optimizer_made: Hook[[Optimizer]] = Hook(_optimizers)
#: An update begins. If it raises, no `after_update` follows.
before_update: Hook[[Update]] = Hook(_optimizers)
#: Its gradients are there: at once, or when its closure has first returned.
gradients_ready: Hook[[Update]] = Hook(_optimizers)
after_update: Hook[[Update]] = Hook(_optimizers)
#: This step has made all the updates that the step before it made, or at first those of all
#: optimizers. If one never comes, the step ends only when the next begins.
step_ended: Hook[[int]] = Hook(_optimizers)


def _note_optimizer(optimizer: Optimizer, *_: object) -> None:
    if not vars(optimizer).get("param_groups"):
        _counts[-1].new.add(optimizer)
    optimizer_made(optimizer)


def _note_backward() -> None:
    _counts[-1].has_new_gradients = True


@hide_from_compiler
def _begin_call(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    count, stack = _counts[-1], _forget_raised_calls()
    closure = kwargs.get("closure") or (args[1] if args[1:] else None)
    count.has_new_gradients |= callable(closure)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if _calls or _is_skipped(optimizer) or _only_creates_state(optimizer, parameters, stack):
        _calls.append((stack[0], None))
        return None
    update = Update(optimizer, parameters, count.number_of(optimizer, parameters))
    if update.step > count.step:
        count.end_step()
    _calls.append((stack[0], update))
    before_update(update)
    if not (gradients_ready and callable(closure)):
        gradients_ready(update)
        return None
    closure = _then_once(closure, lambda: gradients_ready(update))
    if "closure" in kwargs:
        return args, kwargs | {"closure": closure}
    return (args[0], closure, *args[2:]), kwargs


@hide_from_compiler
def _end_call(*_: object) -> None:
    __tracebackhide__ = True
    _forget_raised_calls()
    if _calls and (update := _calls.pop()[1]) is not None:
        after_update(update)
        _counts[-1].add(update)


def _forget_raised_calls() -> list[FrameType]:
    """torch runs no hook after a `step()` that raises, but its frame has then left the stack.

    Return the stack, innermost first and without the plugin's frames.
    """
    stack: list[FrameType] = []
    frame = currentframe()
    while frame is not None:
        if stack or not is_harness(frame.f_code.co_filename):
            stack.append(frame)
        frame = frame.f_back
    _calls[:] = [call for call in _calls if call[0] in stack]
    return stack


def _is_skipped(optimizer: Optimizer) -> bool:
    """A GradScaler calls a fused optimizer even after an overflow, and tells it to do nothing."""
    found = getattr(optimizer, "found_inf", None)
    return isinstance(found, Tensor) and passes.has_values(found) and bool(found.any())


def _only_creates_state(
    optimizer: Optimizer, parameters: list[Tensor], stack: list[FrameType]
) -> bool:
    """Say whether this is a step at a rate of 0, on gradients of 0 that no backward pass gave.

    The first step of a warm-up also has a rate of 0, and a rank's shard of its gradients may be 0.
    """
    if not all(_has_rate(group) and group["lr"] == 0 for group in optimizer.param_groups):
        return False
    if any(map(passes.creates_optimizer_state, stack)):
        return True
    gradients = (tensors.dense_view(p.grad) for p in parameters if p.grad is not None)
    return not _counts[-1].has_new_gradients and not any(grad.any() for grad in gradients)


def _has_rate(group: dict[str, Any]) -> bool:
    """Return False if the optimizer sets its own rate, or a CUDA graph forbids reading it."""
    rate = group.get("lr")
    return passes.has_values(rate) if isinstance(rate, Tensor) else isinstance(rate, int | float)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]]


def _pairs(optimizer: Optimizer, parameters: list[Tensor]) -> set[_Pair]:
    return {(id(optimizer), id(parameter)) for parameter in parameters}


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
