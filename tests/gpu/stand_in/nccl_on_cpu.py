"""A plugin that makes this host seem to have GPUs and NCCL, with `queued_nccl` in their place.

Ranks choose the backend "nccl", and torch makes its groups as usual. Their device is the CPU.
"""

import os
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pytest_ddp._gpu import devices
from pytest_ddp._gpu.placement import Inventory
from pytest_ddp._process import assignments, fork_server
from pytest_ddp._rank import gpu

import queued_nccl  # isort: skip  # It links to torch's libraries, which must be loaded first.

queued_nccl.QueuedBackend.Options = type("Options", (), {})
c10d.ProcessGroupNCCL = queued_nccl.QueuedBackend
c10d._NCCL_AVAILABLE = True
c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
dist.Backend.backend_capability["nccl"] = ["cpu", "cuda"]
torch.cuda.nccl.version = lambda: (2, 29, 0)

GPUS = tuple(f"GPU-{number}" for number in range(int(os.environ.get("STAND_IN_GPUS", "8"))))
on_gpu, probe_fork = assignments._on_gpu, fork_server.probe_fork

devices.take_inventory = lambda environ: Inventory(GPUS, torch.cuda.nccl.version())
fork_server.probe_fork = lambda cuda: probe_fork(cuda=False)
assignments._on_gpu = lambda *args: replace(on_gpu(*args), device="cpu")
gpu.finish_work = lambda device: queued_nccl.synchronize()
gpu.is_busy = lambda device: queued_nccl.is_busy()
gpu.is_sound = lambda device: not queued_nccl.has_failed()
