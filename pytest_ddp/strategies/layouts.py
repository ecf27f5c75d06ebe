"""`CheckpointLayout`, a model with an activation checkpoint under DDP, and its strategy.

The model runs its layers on several *crops*, which are separate inputs that share a backward pass,
like the views of an image in self-supervised learning.

The predictions follow from two facts. A reentrant checkpoint hides its block from the forward
graph, and runs a backward pass of its own. DDP expects each parameter's hook to fire once per step,
and is done when all have fired.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from pytest_ddp._common.arguments import require_choice, require_count, require_process_group
from pytest_ddp.strategies.support import (
    device_or_default,
    fail_together,
    seeded_linear,
    seeded_tensor,
)
from pytest_ddp.strategies.values import CORRECT, Outcome, PrintsAsCall, strategies_for_fields

Sharing = Literal["no", "in one checkpoint", "in two checkpoints", "outside"]
NoSync = Literal["never", "later", "first"]
Gradients = dict[str, Tensor]

_STEPS = 3
_LEARNING_RATE = 0.1
_WIDTH = 4
_ROWS_PER_RANK = 2

_NON_REENTRANT = "pass use_reentrant=False"
_MARKED_UNUSED = (
    "find_unused_parameters cannot see into a reentrant checkpoint, and marks its block unused"
)
_REDUCED_EARLY = (
    "DDP finishes after the block's first backward pass, so its others are never reduced"
)
# Parts of torch's own errors.
_READY_TWICE = "Expected to mark a variable ready only once"
_REDUCTION_UNFINISHED = "Expected to have finished reduction"


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointLayout(PrintsAsCall):
    """A model of stem, block and head, whose block is checkpointed, and how DDP trains it."""

    #: Whether the block runs inside an activation checkpoint at all.
    checkpointed: bool = True
    #: The checkpoint's `use_reentrant`.
    reentrant: bool = False
    #: How many times the stem and the block run before one backward pass.
    crops: int = 1
    #: Whether each crop uses the block a second time, and where that is relative to the checkpoint.
    shared: Sharing = "no"
    #: Whether each checkpoint sits inside another.
    nested: bool = False
    frozen_block: bool = False
    frozen_stem: bool = False
    input_requires_grad: bool = False
    #: This and the next two are passed to DDP.
    find_unused_parameters: bool = False
    static_graph: bool = False
    gradient_as_bucket_view: bool = False
    #: Whether a step accumulates a backward pass under `no_sync` before the synchronized one:
    #: "first" from the first step on, and "later" from the second.
    no_sync: NoSync = "never"

    def __post_init__(self) -> None:
        require_count("crops", self.crops)
        for name, choices in _FIELD_CHOICES.items():
            require_choice(name, getattr(self, name), choices)

    @property
    def expected(self) -> Outcome:
        """What `train()` does on two or more ranks."""
        if self.static_graph and self.no_sync == "first":
            cause = "static_graph reduces after the first backward pass, even under no_sync"
            remedy = "synchronize the first backward pass"
            return Outcome("error", cause, remedy, RuntimeError, "expect_autograd_hooks_")
        if not (self.checkpointed and self.reentrant) or self.frozen_block:
            return CORRECT
        if self.frozen_stem and not self.input_requires_grad:
            cause = "a reentrant checkpoint whose input needs no gradient gives its block none"
            if self.find_unused_parameters or self.static_graph or self.shared == "outside":
                return Outcome("silently wrong", cause, _NON_REENTRANT)
            return Outcome("error", cause, _NON_REENTRANT, RuntimeError, _REDUCTION_UNFINISHED)
        return CORRECT if self.static_graph else self._expected_of_reentrant_hooks()

    def _expected_of_reentrant_hooks(self) -> Outcome:
        """Predict what DDP makes of hooks that fire inside a reentrant checkpoint's backward."""
        remedy = f"{_NON_REENTRANT}, or static_graph=True"
        if self.find_unused_parameters and self.shared != "outside":
            return Outcome("error", _MARKED_UNUSED, remedy, RuntimeError, _READY_TWICE)
        if self.crops == 1 and self.shared in ("no", "in one checkpoint"):
            return CORRECT  # Only one backward pass reaches the block.
        # With a frozen stem the block is the last to be ready. If that happens inside a checkpoint,
        # DDP finishes with the inner backward pass, and ignores the hooks that fire after it.
        if self.frozen_stem and (self.shared != "outside" or self.crops > 1):
            return Outcome("silently wrong", _REDUCED_EARLY, remedy)
        cause = "each reentrant checkpoint tells DDP anew that the block's gradients are ready"
        return Outcome("error", cause, remedy, RuntimeError, _READY_TWICE)

    def model(self, checkpoint: Callable[..., Any] | None = None) -> nn.Module:
        """Build the model, the same in every process. `checkpoint(fn, x)` replaces torch's."""
        if checkpoint is None:
            checkpoint = partial(torch_checkpoint, use_reentrant=self.reentrant)
        depth = (2 if self.nested else 1) if self.checkpointed else 0
        model = _MultiCropModel(checkpoint, depth, self.shared)
        model.stem.requires_grad_(not self.frozen_stem)
        model.block.requires_grad_(not self.frozen_block)
        return model

    def wrap(self, model: nn.Module) -> DistributedDataParallel:
        """Wrap `model` in DDP, with this layout's flags."""
        return DistributedDataParallel(
            model,
            find_unused_parameters=self.find_unused_parameters,
            static_graph=self.static_graph,
            gradient_as_bucket_view=self.gradient_as_bucket_view,
        )

    def train(
        self,
        device: torch.device | str | None = None,
        *,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
        checkpoint: Callable[..., Any] | None = None,
    ) -> None:
        """Train three steps on every rank, and compare the gradients with those of one process.

        Raises what torch raises, or AssertionError on every rank if any rank's gradients differ.
        """
        __tracebackhide__ = True
        require_process_group("CheckpointLayout.train")
        device = device_or_default(device)
        rank, all_ranks = dist.get_rank(), range(dist.get_world_size())
        model, reference = self.model(checkpoint), replace(self, checkpointed=False).model()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            warnings.filterwarnings("ignore", "You passed find_unused_parameters=true")
            wrapped = (wrap or self.wrap)(model.to(device))
            actual = self._train_steps(model, wrapped, range(rank, rank + 1), device)
        expected = self._train_steps(reference, reference, all_ranks, "cpu")
        fail_together(_first_difference(actual, expected))

    def _train_steps(
        self, model: nn.Module, wrapped: nn.Module, ranks: range, device: torch.device | str
    ) -> list[Gradients]:
        """Train on the rows of `ranks`, and return the gradients of each step."""
        gradients = []
        for step in range(_STEPS):
            model.zero_grad()
            accumulates = self.no_sync == "first" or (self.no_sync == "later" and step > 0)
            if accumulates:
                with getattr(wrapped, "no_sync", nullcontext)():
                    wrapped(self._crops(2 * step + 1, ranks, device)).backward()
            wrapped(self._crops(2 * step, ranks, device)).backward()
            gradients.append(_sgd_step(model))
        return gradients

    def _crops(self, batch: int, ranks: range, device: torch.device | str) -> Tensor:
        """Return the rows that `ranks` have of batch number `batch`, as crops x rows x features."""
        seeds = [1000 * (batch + 1) + rank for rank in ranks]
        parts = [seeded_tensor(seed, self.crops, _ROWS_PER_RANK, _WIDTH) for seed in seeds]
        return torch.cat(parts, dim=1).to(device).requires_grad_(self.input_requires_grad)


@torch.no_grad()
def _sgd_step(model: nn.Module) -> Gradients:
    """Take a step of SGD, and return its gradients. A missing one counts as zero."""
    gradients = {}
    for name, parameter in model.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.sub_(gradient, alpha=_LEARNING_RATE)
        gradients[name] = gradient.to("cpu", copy=True)
    return gradients


def _first_difference(actual: list[Gradients], expected: list[Gradients]) -> str | None:
    """Describe the first gradient that is not the expected one, or return None."""
    for step, (on_rank, in_one_process) in enumerate(zip(actual, expected, strict=True), start=1):
        for (name, right), got in zip(in_one_process.items(), on_rank.values(), strict=True):
            if not torch.allclose(got, right, rtol=1e-6, atol=1e-9):
                gap = (got - right).abs().max()
                how = f"differs from one process's by {gap:.2g}" if got.any() else "is missing"
                return f"the gradient of {name} at step {step} {how}"
    return None


class _MultiCropModel(nn.Module):
    """Runs the stem and the block on each crop, and the head on all crops. It returns the loss."""

    def __init__(self, checkpoint: Callable[..., Any], depth: int, shared: Sharing) -> None:
        """The block runs inside `depth` nested calls of `checkpoint`."""
        super().__init__()
        self.stem = seeded_linear(0, _WIDTH, _WIDTH)
        self.block = seeded_linear(1, _WIDTH, _WIDTH)
        self.head = seeded_linear(2, _WIDTH, 1)
        self.checkpoint, self.depth, self.shared = checkpoint, depth, shared

    def forward(self, crops: Tensor) -> Tensor:
        features = torch.cat([self._backbone(crop) for crop in crops])
        loss: Tensor = self.head(features).square().mean()
        return loss

    def _backbone(self, crop: Tensor) -> Tensor:
        segment: Callable[[Tensor], Tensor]
        segment = self._run_block_twice if self.shared == "in one checkpoint" else self._run_block
        for _ in range(self.depth):
            segment = partial(self.checkpoint, segment)
        hidden = segment(self.stem(crop))
        if self.shared == "in two checkpoints":
            return segment(hidden)
        return self._run_block(hidden) if self.shared == "outside" else hidden

    def _run_block(self, hidden: Tensor) -> Tensor:
        return torch.tanh(self.block(hidden))

    def _run_block_twice(self, hidden: Tensor) -> Tensor:
        return self._run_block(self._run_block(hidden))


#: The values that each field except `crops` may have, with the default first.
_FIELD_CHOICES: dict[str, tuple[Any, ...]] = {
    **{f.name: (f.default, not f.default) for f in fields(CheckpointLayout) if f.type is bool},
    "shared": get_args(Sharing),
    "no_sync": get_args(NoSync),
}


def checkpoint_layouts(**fixed: Any) -> st.SearchStrategy[CheckpointLayout]:
    """Draw layouts, which shrink to one non-reentrant checkpoint under plain DDP.

    A keyword fixes that field of `CheckpointLayout` to a value, or draws it from a strategy.
    """
    chosen = strategies_for_fields(CheckpointLayout, fixed)
    drawn = {name: st.sampled_from(choices) for name, choices in _FIELD_CHOICES.items()}
    drawn["crops"] = st.sampled_from([1, 1, 1, 2, 3, 8])
    # Changing one of these from its default hides most other faults, so it is done less often.
    for name in ("checkpointed", "frozen_block", "static_graph", "find_unused_parameters"):
        usual, unusual = _FIELD_CHOICES[name]
        drawn[name] = st.sampled_from([usual, usual, usual, unusual])
    return st.builds(CheckpointLayout, **drawn | chosen)
