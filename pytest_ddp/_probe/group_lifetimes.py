"""Keeping two races at the ends of a Gloo group's life from failing a sound test.

A rank can have connected while a peer has not. If it leaves then, the peer fails with
"connectFullMesh failed".

Gloo's destructor joins the group's worker threads. For a moment after each collective a worker
needs the GIL, to release the tensors. So a thread that frees the group while it holds the GIL can
wait for ever, as when a DDP model dies at the end of `main()`, after `destroy_process_group()`.
"""

import math
from contextlib import suppress
from functools import partial

import torch.distributed as dist

from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import groups
from pytest_ddp._probe import scheduler

_CONNECTED = "pytest-ddp/connected"
#: The seconds for which a rank that has connected waits for the others to finish.
_TIMEOUT = 10.0


def guard_groups(world_size: int) -> None:
    """Prevent both races from now on, in one of `world_size` processes that all do so."""
    with notices.best_effort("the wait for Gloo's connections"):
        groups.after_gloo_connects(partial(_await_members, world_size))
    with notices.best_effort("the safe release of Gloo's groups"):
        groups.before_each_destruction(scheduler.let_other_threads_finish)
        groups.outlive_reducers()


def _await_members(world_size: int, store: dist.Store, size: int) -> None:
    """Wait until all members have connected. A collective would show in the group's own counts."""
    if not 1 < size <= world_size:  # A larger group has members that run without the plugin.
        return
    deadline, pause = time.monotonic() + _TIMEOUT, 0.0005
    with suppress(RuntimeError):  # The rank that serves the store has seen all connect, and left.
        # A group that is made after `destroy_process_group` may find the count of the one before.
        goal = math.ceil(store.add(_CONNECTED, 1) / size) * size
        while int(store.get(_CONNECTED)) < goal and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
