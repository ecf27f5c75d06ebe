"""Explaining why the ranks have different gradients after a backward pass."""

from collections.abc import Sequence

from pytest_ddp._common.text import abbreviate_list
from pytest_ddp.checks.support.failures import LikelyCause


def explain_unreduced(unused: Sequence[str], *, sharded: bool = False) -> LikelyCause:
    """Name the likely reason that gradients were not reduced over the ranks.

    `unused` names the parameters that have no gradient. `sharded` is true for an FSDP2 model.
    """
    if sharded:
        return LikelyCause(
            "the gradient was never reduced over the replicas; or a rank changed it afterwards",
            "turn set_requires_all_reduce and set_requires_gradient_sync on for the last backward "
            "before a step",
        )
    if unused:
        return LikelyCause(
            f"the gradient was never reduced. {abbreviate_list(unused)} got no gradient, and DDP "
            "reduces a bucket of gradients only once every parameter in it has one",
            "pass find_unused_parameters=True to DDP, or freeze what the loss does not use",
        )
    return LikelyCause(
        "the gradient was never reduced, so each rank has its own; or a rank changed it afterwards",
        "call the DDP wrapper and not .module, run the last forward and backward before a step "
        "outside no_sync(), and add or unfreeze every trained parameter before wrapping the model",
    )
