"""`CheckpointLayout` describes a model with an activation checkpoint, and trains it under DDP."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from pytest_ddp._common.arguments import require_process_group
from pytest_ddp.strategies.layouts import rules
from pytest_ddp.strategies.layouts.fields import LayoutFields
from pytest_ddp.strategies.layouts.model import MultiCropModel, make_crops
from pytest_ddp.strategies.outcome import Outcome
from pytest_ddp.strategies.support.on_ranks import device_or_default, fail_together

Gradients = dict[str, Tensor]

_STEPS = 3
_LEARNING_RATE = 0.1


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointLayout(LayoutFields):
    """A model of stem, block and head, whose block is checkpointed, and how DDP trains it.

    `LayoutFields` lists the keyword arguments.
    """

    @property
    def expected(self) -> Outcome:
        """What `train()` does on two or more ranks."""
        return rules.predict(self)

    def model(self, checkpoint: Callable[..., Any] | None = None) -> nn.Module:
        """Build the model, the same in every process. `checkpoint(fn, x)` replaces torch's."""
        if checkpoint is None:
            checkpoint = partial(torch_checkpoint, use_reentrant=self.reentrant)
        depth = 0
        if self.checkpointed:
            depth = 2 if self.nested else 1
        model = MultiCropModel(checkpoint, depth, self.shared)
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
        crops = make_crops(self.crops, batch, ranks).to(device)
        return crops.requires_grad_(self.input_requires_grad)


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
