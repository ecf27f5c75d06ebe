"""The workload, and ways to run and to watch pytest on it."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time

import psutil

WORKLOAD = """
import os
import pytest
import torch
import torch.distributed as dist
from torch import nn

def step():
    mlp = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    model = nn.parallel.DistributedDataParallel(mlp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    everyone = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, weights)
    assert all(torch.equal(weights, other) for other in everyone)
"""
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
OURS = [*PYTEST, "-p", "pytest_ddp.plugin", "--ddp-backend=gloo"]
#: No harness pays for plugins that happen to be installed.
ENVIRON = {
    **{name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "GLOO_SOCKET_IFNAME": "lo",
}
TIMEOUT = 900


def write(folder, name, body):
    path = folder / f"test_{name}.py"
    path.write_text(WORKLOAD + textwrap.dedent(body))
    return path


def run(folder, command, *, expect=0):
    """The seconds that the whole process took, and what it printed."""
    start = time.perf_counter()
    result = subprocess.run(
        command, cwd=folder, env=ENVIRON, capture_output=True, text=True, timeout=TIMEOUT
    )
    # Under torchrun, a Gloo thread aborts a sound script now and then as it exits.
    is_torchs_race = "torch.distributed.run" in command and "terminate called" in result.stderr
    assert result.returncode == expect or is_torchs_race, result.stdout + result.stderr
    return time.perf_counter() - start, result.stdout


def family_pss(pid):
    """Megabytes of proportional set size, over a process and its descendants."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 1e6


def marked(output, tag):
    """The numbers that follow `tag` in the output, a list for each line."""
    lines = [line.partition(tag)[2] for line in output.splitlines() if tag in line]
    return [[float(word) for word in line.split()] for line in lines]
