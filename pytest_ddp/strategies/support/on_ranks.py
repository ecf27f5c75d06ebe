"""Helpers for the methods of drawn values that run on every rank."""

import torch

from pytest_ddp._common.own_device import own_device
from pytest_ddp._compat.torch.signed_objects import all_gather_object


def device_or_default(device: torch.device | str | None) -> torch.device:
    """Return `device` or, if it is None, this rank's."""
    return own_device() if device is None else torch.device(device)


def fail_together(problem: str | None) -> None:
    """Raise AssertionError on every rank if any has a problem, so that none goes on alone."""
    __tracebackhide__ = True
    for rank, found in enumerate(all_gather_object(problem)):
        if found:
            raise AssertionError(f"on rank {rank}, {found}")
