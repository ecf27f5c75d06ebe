"""A rank's GPU. On the CPU these do nothing."""

import torch


def bind(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def finish_work(device: torch.device) -> None:
    """Kernels and NCCL's calls return early, and their errors or hangs belong to this test."""
    __tracebackhide__ = True
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)


def is_sound(device: torch.device) -> bool:
    """False after a CUDA error, which sticks, or running out of memory, even if it was caught."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return True
    try:
        torch.cuda.current_stream(device).query()
        return not torch.cuda.memory_stats(device).get("num_ooms", 0)
    except RuntimeError:
        return False
