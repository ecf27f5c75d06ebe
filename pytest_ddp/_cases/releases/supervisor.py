"""This program runs one command, and afterwards kills every process that the command started.

It stops early once its stdin is written to or closed. Its only argument is a file descriptor, from
which it reads the arguments of `main` as JSON.

If asked to, it first moves to a network namespace that has only loopback, which confines native
code too. Where Linux refuses that, and on other systems, only the guard in `startup` is left.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
from pathlib import Path

from pytest_ddp._common.linux import adopt_orphans
from pytest_ddp._common.process_trees import kill_descendants

#: This variable is set for the command if it runs in a network namespace of its own.
IN_NAMESPACE = "PYTEST_DDP_NETWORK_NAMESPACE"

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_POLL_INTERVAL = 0.05
_KILL_TIMEOUT = 20.0


def main(command: list[str], environ: dict[str, str], cwd: str | None, offline: bool) -> int:
    """Run the command, and return its exit code: 128 + N for signal N, or 1 if stopped early."""
    adopt_orphans()
    if offline and sys.platform == "linux" and _enter_network_namespace():
        environ[IN_NAMESPACE] = "1"
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environ, cwd=cwd)
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], _POLL_INTERVAL)[0]:
            pass
    finally:
        kill_descendants(_KILL_TIMEOUT, _reap_children)
    code = 1 if child.returncode is None else child.returncode
    return code if code >= 0 else 128 - code


def _enter_network_namespace() -> bool:
    """Move this process to a new network namespace, and return whether that was possible.

    Without privileges it takes a user namespace too. Some systems grant the namespace but not the
    right to bring its loopback up, and there is no way back out. So a fork tries each way first.
    """
    for flags in (_CLONE_NEWNET, _CLONE_NEWNET | _CLONE_NEWUSER):
        if (pid := os.fork()) == 0:
            try:
                _unshare(flags)
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(pid, 0)[1] == 0:
            _unshare(flags)
            return True
    return False


def _unshare(flags: int) -> None:
    """Enter new namespaces with the same user and group ids, and bring loopback up."""
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        raise OSError(ctypes.get_errno(), "unshare was refused")
    if flags & _CLONE_NEWUSER:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))


def _reap_children() -> None:
    """Collect every child that has ended, adopted orphans included, without blocking."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0] != 0:
            pass


if __name__ == "__main__":
    with open(int(sys.argv[1])) as arguments_file:
        arguments = json.load(arguments_file)
    sys.exit(main(*arguments))
