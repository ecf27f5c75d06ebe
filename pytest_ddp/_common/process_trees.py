"""Ending a process together with everything that it started."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_POLL_INTERVAL = 0.002


def child_pids() -> list[int]:
    """Return the ids of this process's children. Only its main thread may have started them.

    Linux can list them at once, where psutil has to read about every process on the machine.
    """
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except OSError:
        return [child.pid for child in psutil.Process().children()]


def kill_tree(pid: int) -> None:
    """Send SIGKILL to a process and to all of its descendants. Any of them may be gone already."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def kill_process_group(leader: int) -> None:
    """Send SIGKILL to what is left of the process group that `leader` began."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_descendants(timeout: float, reap: Callable[[], object]) -> None:
    """Kill all that this process started, until none is left or `timeout` seconds have passed.

    It takes several rounds, since a process may fork while it is being killed. `reap` must collect
    the children that have ended without blocking; they are listed until then.
    """
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and (children := psutil.Process().children()):
        for child in children:
            kill_tree(child.pid)
        time.sleep(_POLL_INTERVAL)
        reap()
