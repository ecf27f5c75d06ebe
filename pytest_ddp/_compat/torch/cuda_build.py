"""What this torch was compiled for. Its public functions would initialise CUDA to say."""

import re
import select
import signal
import warnings

import torch

from pytest_ddp._common.unpatched import os

_TIMEOUT = 10.0


def oldest_capability() -> int:
    """Return the lowest compute capability that it has kernels for, as 75; 0 if that is unknown."""
    return min(map(int, re.findall(r"_(\d+)", _architecture_flags())), default=0)


def _architecture_flags() -> str:
    """Ask in a fork: once torch 2.6 has answered, it refuses CUDA to that process's later forks."""
    ask = getattr(torch._C, "_cuda_getArchFlags", None)
    if ask is None:
        return ""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of any fork with threads.
        pid = os.fork()
    if pid == 0:
        try:
            os.write(writing, (ask() or "").encode())
        finally:
            os._exit(0)
    os.close(writing)
    try:
        poller = select.poll()
        poller.register(reading, select.POLLIN)
        return os.read(reading, 4096).decode() if poller.poll(_TIMEOUT * 1000) else ""
    finally:
        os.close(reading)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
