"""Private parts of the backends that only queue their calls on a device, as NCCL does."""

from contextlib import suppress
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

#: Backends whose calls only join a stream of the device, and return before they have run.
QUEUEING_BACKENDS = ("nccl", "xccl")
#: The start of what torch says in a barrier on NCCL, unless the group was given a `device_id`.
BARRIER_WARNING = r"barrier\(\): using the device under current context"


def queueing_backends() -> list[Any]:
    """Return that kind of backend from each of this process's groups, the newest first."""
    found = []
    for group in reversed(list(c10d._world.pg_map)):
        with suppress(RuntimeError):  # The group serves no GPU.
            backend = group._get_backend(torch.device("cuda"))
            if backend.name().lower() in QUEUEING_BACKENDS:
                found.append(getattr(backend, "wrapped_pg", backend))
    return found


def abort(backends: list[Any]) -> None:
    """End their calls, which then give neither a result nor an error. Later calls raise.

    torch's `_abort_process_group` would also forget the groups, and so a fixture's teardown could
    neither ask for its rank nor destroy them.
    """
    # Communicators that are aborted one by one may wait for each other (pytorch issue 119797).
    together = [backend for backend in backends if hasattr(backend, "_group_start")][:1]
    for backend in together:
        backend._group_start()
    try:
        for backend in backends:
            backend.abort()
    finally:
        for backend in together:
            backend._group_end()
