"""What this torch was compiled for. Its public functions would initialise CUDA to say."""

import re

import torch


def oldest_capability() -> int:
    """Return the lowest compute capability that it has kernels for, as 75; 0 if that is unknown."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""
    return min(map(int, re.findall(r"_(\d+)", flags)), default=0)
