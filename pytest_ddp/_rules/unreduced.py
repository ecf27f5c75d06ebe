"""Explaining why the ranks have different gradients after a backward pass."""

from collections.abc import Sequence
from typing import Protocol

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp.trace.finding import LikelyCause

_NEVER_REDUCED = "the gradient was never reduced, so each rank has its own"


class Distribution(Protocol):
    """What should keep some parameters equal. See `Parallelism` for the fields."""

    @property
    def wrapper(self) -> str: ...
    @property
    def hook(self) -> str: ...
    @property
    def tensor_parallel(self) -> bool: ...


def explain_unreduced(unused: Sequence[str], parallelism: Distribution) -> LikelyCause:
    """Name the likely reason that gradients were not reduced over the ranks.

    `unused` names the parameters that have no gradient.
    """
    if parallelism.wrapper == "DDP":
        return _under_ddp(unused, parallelism.hook)
    if parallelism.tensor_parallel:
        return LikelyCause(
            "tensor parallelism reduces no gradient of a replicated parameter, so the ranks of one "
            "group must compute the same one; these had other inputs, or drew other random numbers",
            "give all ranks of a tensor-parallel group the same batch, and the same seed for "
            "dropout on replicated activations",
        )
    if parallelism.wrapper == "DeepSpeed":
        return LikelyCause(
            "a rank has changed it outside the engine's step, or its gradient was never reduced",
            "change weights alike on all ranks, and train by engine.backward() and engine.step()",
        )
    if parallelism.wrapper == "FSDP":
        return LikelyCause(
            "the gradient was never reduced over the replicas; or a rank changed it afterwards",
            "turn set_requires_all_reduce and set_requires_gradient_sync on for the last backward "
            "before a step; under FSDP1, leave no_sync() for it",
        )
    return LikelyCause(
        "the gradient was never reduced between these ranks; no DDP wrapper that still exists "
        "covers the parameter",
        "wrap the model, keep the wrapper and call it; or all_reduce each gradient before the step",
    )


def _under_ddp(unused: Sequence[str], hook: str) -> LikelyCause:
    if unused:
        return LikelyCause(
            f"the gradient was never reduced. {abbreviate_list(unused)} got no gradient, and DDP "
            "reduces a bucket of gradients only once every parameter in it has one",
            "pass find_unused_parameters=True to DDP, or freeze what the loss does not use",
        )
    remedy = (
        "call the DDP wrapper and not .module, run the last forward and backward before a step "
        "outside no_sync(), and add or unfreeze every trained parameter before wrapping the model"
    )
    if hook:
        return LikelyCause(
            f"{_NEVER_REDUCED}. The communication hook {hook} takes the place of DDP's reduction",
            f"let the hook all_reduce its bucket, and return that result; if it does, {remedy}",
        )
    return LikelyCause(f"{_NEVER_REDUCED}; or a rank changed it afterwards", remedy)
