"""Helpers for the methods of drawn values that run on every rank."""

import torch
import torch.distributed as dist

from pytest_ddp._common.own_device import own_device


def device_or_default(device: torch.device | str | None) -> torch.device:
    """Return `device` or, if it is None, this rank's."""
    return own_device() if device is None else torch.device(device)


def fail_together(problem: str | None) -> None:
    """Raise AssertionError on every rank if any has a problem, so that none goes on alone."""
    __tracebackhide__ = True
    problems: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    for rank, found in enumerate(problems):
        if found:
            raise AssertionError(f"on rank {rank}, {found}")
