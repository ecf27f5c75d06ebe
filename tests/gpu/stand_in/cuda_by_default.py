"""A plugin that puts the tensors of scenarios, which name no device, on each rank's real GPU."""

import torch

from pytest_ddp._rank import gpu

bind = gpu.bind


def bind_and_make_default(device):
    bind(device)
    torch.set_default_device(device)


gpu.bind = bind_and_make_default
