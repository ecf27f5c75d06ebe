"""Private parts of torch's GPU support: NCCL's communicators, and what torch was compiled for."""

import re
import select
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from pytest_ddp._common.unpatched import os, time

#: Backends whose calls only join a stream of the device, and return before they have run. These
#: are the starts of their names, since torch 2.14 also has "nccl2" and "nccl-lazy".
QUEUEING_BACKENDS = ("nccl", "xccl")
#: The start of what torch says in a barrier on NCCL, unless the group was given a `device_id`.
BARRIER_WARNING = r"barrier\(\): using the device under current context"
_ABORT_TIMEOUT = 10.0
_ANSWER_TIMEOUT_MS = 10_000


def queueing_backends() -> list[tuple[Any, list[int]]]:
    """Return that kind of backend from each of this process's groups, with the group's ranks."""
    found = []
    for group in list(c10d._world.pg_map):
        with suppress(RuntimeError):  # The group serves no GPU.
            backend = group._get_backend(torch.device("cuda"))
            if backend.name().lower().startswith(QUEUEING_BACKENDS):
                members = list(c10d._world.pg_group_ranks.get(group, ()))
                found.append((getattr(backend, "wrapped_pg", backend), members))
    return found


def abort(backends: list[Any]) -> None:
    """End their calls, which then give neither a result nor an error. Later calls raise.

    torch's `_abort_process_group` would also forget the groups, and so a fixture's teardown could
    neither ask for its rank nor destroy them.
    """
    # Communicators that are aborted one by one may wait for each other (pytorch issue 119797).
    threads = [
        threading.Thread(target=_abort_one, args=(backend,), daemon=True) for backend in backends
    ]
    deadline = time.monotonic() + _ABORT_TIMEOUT
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _abort_one(backend: Any) -> None:
    with suppress(RuntimeError, AttributeError):  # A rank that stays stuck is killed.
        backend.abort()


def before_initialization(call: Callable[[], None]) -> None:
    """From now on, make this call whenever torch is about to initialise CUDA."""
    if (initialize := getattr(torch._C, "_cuda_init", None)) is None:
        return

    def call_and_initialize() -> None:
        call()
        initialize()

    vars(torch._C)["_cuda_init"] = call_and_initialize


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
        return os.read(reading, 4096).decode() if poller.poll(_ANSWER_TIMEOUT_MS) else ""
    finally:
        os.close(reading)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
