"""Predicting what DDP does with a `CheckpointLayout`.

A reentrant checkpoint hides its block from the forward graph, and runs a backward pass of its
own. DDP expects each parameter's hook to fire once per step, and is done when all have fired.
"""

from pytest_ddp.strategies.layouts.fields import LayoutFields
from pytest_ddp.strategies.outcome import CORRECT, Outcome

_USE_NON_REENTRANT = "pass use_reentrant=False"
_USE_NON_REENTRANT_OR_STATIC = f"{_USE_NON_REENTRANT}, or static_graph=True"
_READY_TWICE_MESSAGE = "Expected to mark a variable ready only once"
_NO_GRADIENT_FOR_BLOCK = "a reentrant checkpoint whose input needs no gradient gives its block none"

_STATIC_GRAPH_UNDER_NO_SYNC = Outcome(
    "error",
    "static_graph reduces after the first backward pass, even under no_sync",
    "synchronize the first backward pass",
    RuntimeError,
    "expect_autograd_hooks_",
)
_GRADIENT_LOST = Outcome("silently wrong", _NO_GRADIENT_FOR_BLOCK, _USE_NON_REENTRANT)
_REDUCTION_UNFINISHED = Outcome(
    "error",
    _NO_GRADIENT_FOR_BLOCK,
    _USE_NON_REENTRANT,
    RuntimeError,
    "Expected to have finished reduction",
)
_MARKED_UNUSED = Outcome(
    "error",
    "find_unused_parameters cannot see into a reentrant checkpoint, and marks its block unused",
    _USE_NON_REENTRANT_OR_STATIC,
    RuntimeError,
    _READY_TWICE_MESSAGE,
)
_REDUCED_EARLY = Outcome(
    "silently wrong",
    "DDP finishes after the block's first backward pass, so its others are never reduced",
    _USE_NON_REENTRANT_OR_STATIC,
)
_READY_TWICE = Outcome(
    "error",
    "each reentrant checkpoint tells DDP anew that the block's gradients are ready",
    _USE_NON_REENTRANT_OR_STATIC,
    RuntimeError,
    _READY_TWICE_MESSAGE,
)


def predict(layout: LayoutFields) -> Outcome:
    """Return the outcome of training on several ranks. The first rule that applies decides."""
    if layout.static_graph and layout.no_sync == "first":
        return _STATIC_GRAPH_UNDER_NO_SYNC
    if not (layout.checkpointed and layout.reentrant) or layout.frozen_block:
        return CORRECT
    if layout.frozen_stem and not layout.input_requires_grad:
        allows_unused = layout.find_unused_parameters or layout.static_graph
        return (
            _GRADIENT_LOST if allows_unused or layout.shared == "outside" else _REDUCTION_UNFINISHED
        )
    if layout.static_graph:
        return CORRECT
    if layout.find_unused_parameters and layout.shared != "outside":
        return _MARKED_UNUSED
    reaches_block_once = layout.crops == 1 and layout.shared in ("no", "in one checkpoint")
    if reaches_block_once:
        return CORRECT
    # With a frozen stem the block is the last to be ready. If that happens inside a checkpoint,
    # DDP finishes with the inner backward pass, and ignores the hooks that fire after it.
    if layout.frozen_stem and (layout.shared != "outside" or layout.crops > 1):
        return _REDUCED_EARLY
    return _READY_TWICE
