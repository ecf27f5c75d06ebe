"""The `checkpoint_layouts` strategy."""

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
from pytest_ddp.strategies.layouts import rules as layout_rules
from pytest_ddp.strategies.layouts.model import MultiCropModel, Sharing, make_crops
from pytest_ddp.strategies.outcome import Outcome
from pytest_ddp.strategies.support.description import Description
from pytest_ddp.strategies.support.fixed_fields import as_strategies
from pytest_ddp.strategies.support.on_ranks import fail_together, own_device

NoSync = Literal["never", "later", "first"]
Gradients = dict[str, Tensor]

_STEPS = 3
_LEARNING_RATE = 0.1


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointLayout(Description):
    """A model of stem, block and head, whose block is checkpointed, and how DDP trains it."""

    checkpointed: bool = True
    reentrant: bool = False
    #: How often stem and block run before one backward pass.
    crops: int = 1
    #: Where each crop uses the block a second time.
    shared: Sharing = "no"
    #: Each checkpoint sits inside another.
    nested: bool = False
    frozen_block: bool = False
    frozen_stem: bool = False
    input_requires_grad: bool = False
    find_unused_parameters: bool = False
    static_graph: bool = False
    gradient_as_bucket_view: bool = False
    #: From which step on a backward pass under `no_sync` precedes the synchronized one.
    no_sync: NoSync = "never"

    def __post_init__(self) -> None:
        require_count("crops", self.crops)
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)

    @property
    def expected(self) -> Outcome:
        """What `train()` does on two or more ranks."""
        return layout_rules.predict(self)

    def model(self, checkpoint: Callable[..., Any] | None = None) -> nn.Module:
        """The real model, the same in every process. `checkpoint(fn, x)` replaces torch's."""
        if checkpoint is None:
            checkpoint = partial(torch_checkpoint, use_reentrant=self.reentrant)
        depth = self.checkpointed * (1 + self.nested)
        model = MultiCropModel(checkpoint, depth, self.shared)
        model.stem.requires_grad_(not self.frozen_stem)
        model.block.requires_grad_(not self.frozen_block)
        return model

    def wrap(self, model: nn.Module) -> DistributedDataParallel:
        """`model` in DDP, with this layout's flags."""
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
        device = own_device(device)
        rank, everyone = dist.get_rank(), range(dist.get_world_size())
        model, plain = self.model(checkpoint), replace(self, checkpointed=False).model()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            warnings.filterwarnings("ignore", "You passed find_unused_parameters=true")
            wrapped = (wrap or self.wrap)(model.to(device))
            actual = self._steps(model, wrapped, range(rank, rank + 1), device)
        wanted = self._steps(plain, plain, everyone, "cpu")
        fail_together(_first_difference(actual, wanted))

    def _steps(
        self, model: nn.Module, wrapped: nn.Module, ranks: range, device: torch.device | str
    ) -> list[Gradients]:
        """The gradients of each step, on the data of `ranks`."""
        found = []
        for step in range(_STEPS):
            model.zero_grad()
            accumulates = self.no_sync == "first" or (self.no_sync == "later" and step > 0)
            if accumulates:
                with getattr(wrapped, "no_sync", nullcontext)():
                    wrapped(self._crops(2 * step + 1, ranks, device)).backward()
            wrapped(self._crops(2 * step, ranks, device)).backward()
            found.append(_descend(model))
        return found

    def _crops(self, batch: int, ranks: range, device: torch.device | str) -> Tensor:
        crops = make_crops(self.crops, batch, ranks).to(device)
        return crops.requires_grad_(self.input_requires_grad)


_CHOICES: dict[str, tuple[Any, ...]] = {
    **{f.name: (f.default, not f.default) for f in fields(CheckpointLayout) if f.type is bool},
    "shared": get_args(Sharing),
    "no_sync": get_args(NoSync),
}


@torch.no_grad()
def _descend(model: nn.Module) -> Gradients:
    """Take a step of SGD, and return its gradients. A missing one counts as zero."""
    gradients = {}
    for name, parameter in model.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.sub_(gradient, alpha=_LEARNING_RATE)
        gradients[name] = gradient.to("cpu", copy=True)
    return gradients


def _first_difference(actual: list[Gradients], wanted: list[Gradients]) -> str | None:
    for step, (ours, theirs) in enumerate(zip(actual, wanted, strict=True), start=1):
        for (name, gradient), mine in zip(theirs.items(), ours.values(), strict=True):
            if not torch.allclose(mine, gradient, rtol=1e-6, atol=1e-9):
                gap = (mine - gradient).abs().max()
                how = f"differs from one process's by {gap:.2g}" if mine.any() else "is missing"
                return f"the gradient of {name} at step {step} {how}"
    return None


def checkpoint_layouts(**fixed: Any) -> st.SearchStrategy[CheckpointLayout]:
    """Layouts that shrink to one non-reentrant checkpoint under plain DDP.

    A keyword fixes that field of `CheckpointLayout` to a value, or draws it from a strategy.
    """
    chosen = as_strategies(CheckpointLayout, fixed)
    drawn = {name: st.sampled_from(choices) for name, choices in _CHOICES.items()}
    drawn["crops"] = st.sampled_from([1, 1, 1, 2, 3, 8])
    # Each of these hides the faults of the rest, so it is drawn less often.
    for name in ("checkpointed", "frozen_block", "static_graph", "find_unused_parameters"):
        usual, unusual = _CHOICES[name]
        drawn[name] = st.sampled_from([usual, usual, usual, unusual])
    return st.builds(CheckpointLayout, **drawn | chosen)
