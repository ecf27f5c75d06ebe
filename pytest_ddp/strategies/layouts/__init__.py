"""The `checkpoint_layouts` strategy: activation checkpoints, and what DDP does with them."""
