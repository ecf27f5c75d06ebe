"""Sparing a suite that runs at world size 1 on purpose, where no check has ranks to compare."""

import torch.distributed as dist

from pytest_ddp._common import cautions
from pytest_ddp._common.unpatched import os


def is_one() -> bool:
    """Say whether this is the only rank. It is not if it merely made a default group of its own."""
    is_alone = dist.is_initialized() and dist.get_world_size() == 1
    return is_alone and os.environ.get("WORLD_SIZE", "1") == "1"


def nothing_compared(text: str, remedy: str) -> None:
    """Warn at world size 1, and fail at any other."""
    __tracebackhide__ = True
    if is_one():
        cautions.issue_at_size_one(text)
    else:
        cautions.nothing_compared(f"{text}; {remedy}")
