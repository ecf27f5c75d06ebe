"""Access to torch's `checkpoint_wrapper`, which it exports only from a private module."""

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def wrap_in_checkpoint(module: nn.Module) -> nn.Module:
    """Wrap `module` so that its forward runs inside an activation checkpoint."""
    return checkpoint_wrapper(module)
