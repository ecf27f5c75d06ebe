"""What DDP does with a `CheckpointLayout`. The first rule that applies decides.

A reentrant checkpoint hides its block from the forward graph, and runs a backward pass of its
own. DDP expects each parameter's hook to fire once per step, and is done when all have fired.
"""

from typing import TYPE_CHECKING

from pytest_ddp.strategies.outcome import CORRECT, Outcome

if TYPE_CHECKING:
    from pytest_ddp.strategies.layouts.strategy import CheckpointLayout

_NON_REENTRANT = "pass use_reentrant=False"
_OR_STATIC = f"{_NON_REENTRANT}, or static_graph=True"
_TWICE = "Expected to mark a variable ready only once"
_CUT_OFF = "a reentrant checkpoint whose input needs no gradient gives its block none"

_NO_FIRST_STEP = Outcome(
    "error",
    "static_graph reduces after the first backward pass, even under no_sync",
    "synchronize the first backward pass",
    RuntimeError,
    "expect_autograd_hooks_",
)
_LOST = Outcome("silently wrong", _CUT_OFF, _NON_REENTRANT)
_UNFINISHED = Outcome(
    "error", _CUT_OFF, _NON_REENTRANT, RuntimeError, "Expected to have finished reduction"
)
_THOUGHT_UNUSED = Outcome(
    "error",
    "find_unused_parameters cannot see into a reentrant checkpoint, and marks its block unused",
    _OR_STATIC,
    RuntimeError,
    _TWICE,
)
_REDUCED_EARLY = Outcome(
    "silently wrong",
    "DDP finishes after the block's first backward pass, so its others are never reduced",
    _OR_STATIC,
)
_READY_TWICE = Outcome(
    "error",
    "each reentrant checkpoint tells DDP anew that the block's gradients are ready",
    _OR_STATIC,
    RuntimeError,
    _TWICE,
)


def predict(layout: "CheckpointLayout") -> Outcome:
    if layout.static_graph and layout.no_sync == "first":
        return _NO_FIRST_STEP
    if not (layout.checkpointed and layout.reentrant) or layout.frozen_block:
        return CORRECT
    if layout.frozen_stem and not layout.input_requires_grad:
        tolerant = layout.find_unused_parameters or layout.static_graph
        return _LOST if tolerant or layout.shared == "outside" else _UNFINISHED
    if layout.static_graph:
        return CORRECT
    if layout.find_unused_parameters and layout.shared != "outside":
        return _THOUGHT_UNUSED
    passes = layout.crops * (2 if layout.shared in ("in two checkpoints", "outside") else 1)
    if passes == 1:
        return CORRECT
    # With a frozen stem the block is the last to be ready. If that happens inside a checkpoint,
    # DDP finishes with the inner backward pass, and ignores the hooks that fire after it.
    if layout.frozen_stem and (layout.shared != "outside" or layout.crops > 1):
        return _REDUCED_EARLY
    return _READY_TWICE
