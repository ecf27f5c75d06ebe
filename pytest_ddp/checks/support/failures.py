"""The shape of a check's message, and the causes that several checks name."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    text: str
    remedy: str


def failure(headline: str, cause: Cause, *details: str) -> AssertionError:
    lines = [headline, *filter(None, details), f"Cause: {cause.text}.", f"Remedy: {cause.remedy}."]
    return AssertionError("\n".join(lines))


def few(items: Sequence[str], limit: int = 4) -> str:
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def never_reduced(unused: Sequence[str], *, sharded: bool = False) -> Cause:
    """Why gradients differ between the ranks. `unused` are the parameters that have none."""
    if sharded:
        return Cause(
            "the gradient was never reduced over the replicas; or a rank changed it afterwards",
            "turn set_requires_all_reduce and set_requires_gradient_sync on for the last backward "
            "before a step",
        )
    if unused:
        return Cause(
            f"the gradient was never reduced. {few(unused)} got no gradient, and DDP reduces "
            "nothing of a bucket until all its parameters have one",
            "pass find_unused_parameters=True to DDP, or freeze what the loss does not use",
        )
    return Cause(
        "the gradient was never reduced, so each rank has its own; or a rank changed it afterwards",
        "call the DDP wrapper and not .module, run the last forward and backward before a step "
        "outside no_sync(), and have every trained parameter in the model, unfrozen, as it is "
        "wrapped",
    )
