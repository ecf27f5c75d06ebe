"""The device on which checks and drawn values put this process's tensors."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_assigned: "torch.device | None" = None


def assign(device: "torch.device") -> None:
    """Note the device that this rank was given."""
    global _assigned
    _assigned = device


def own_device() -> "torch.device":
    """Return a rank's device. Under another launcher, that is its GPU if the group uses NCCL."""
    import torch
    import torch.distributed as dist

    if _assigned is not None:
        return _assigned
    # `get_backend` says "undefined" for a group that was made without naming one.
    if "nccl" in dist.get_backend_config():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
