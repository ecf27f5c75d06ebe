"""Helpers for the methods of drawn values that run on every rank."""

import torch
import torch.distributed as dist


def device_or_default(device: torch.device | str | None) -> torch.device:
    """Return `device` or, if it is None, the device that the default process group works on."""
    if device is not None:
        return torch.device(device)
    on_gpu = dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def fail_together(problem: str | None) -> None:
    """Raise AssertionError on every rank if any has a problem, so that none goes on alone."""
    __tracebackhide__ = True
    problems: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    for rank, found in enumerate(problems):
        if found:
            raise AssertionError(f"on rank {rank}, {found}")
