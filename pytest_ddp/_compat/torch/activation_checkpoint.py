"""torch's module wrapper for activation checkpoints, which has no public name."""

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def wrap_in_checkpoint(module: nn.Module) -> nn.Module:
    return checkpoint_wrapper(module)
