"""Choosing a backend from the GPUs that this machine has."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Placement:
    backend: str
    #: For the header.
    reason: str
    #: Why the test cannot run here; empty if it can.
    obstacle: str = ""


@cache
def count_gpus() -> int:
    import torch.distributed

    # device_count asks NVML, so it leaves CUDA uninitialised and the process safe to fork.
    return torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0


def place(backend: str, world_size: int) -> Placement:
    if backend == "gloo":
        return Placement("gloo", "as asked")
    gpus = count_gpus()
    found = f"{gpus or 'no'} GPU{'' if gpus == 1 else 's'} found"
    if gpus >= world_size:
        return Placement("nccl", found)
    if backend == "auto":
        return Placement("gloo", found)
    return Placement("nccl", found, f"NCCL needs a GPU for each of {world_size} ranks; {found}")
