"""A rank's GPU. On the CPU these do nothing."""

import torch


def bind(device: torch.device) -> None:
    """Make this the current device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def finish_work(device: torch.device) -> None:
    """Wait for the GPU. Kernels and NCCL's calls return early, but their errors are this test's."""
    __tracebackhide__ = True
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)


def is_sound(device: torch.device) -> bool:
    """Return False after a CUDA error, which sticks, or after running out of memory."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return True
    try:
        torch.cuda.current_stream(device).query()
        return not torch.cuda.memory_stats(device).get("num_ooms", 0)
    except RuntimeError:
        return False
