"""A process that runs one command, and ends all that it started once it ends or stdin stirs.

Asked to, it first moves to a network namespace with nothing but loopback, which holds for native
code too. Where Linux refuses that, or elsewhere, the guard in `startup` is all there is.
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
import time
from pathlib import Path

import psutil

#: Set for the command if it is in a namespace of its own.
IN_NAMESPACE = "PYTEST_DDP_NETWORK_NAMESPACE"

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_TIMEOUT = 20.0


def main(command: list[str], environ: dict[str, str], cwd: str | None, offline: bool) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        if offline and _leave_the_network():
            environ[IN_NAMESPACE] = "1"
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environ, cwd=cwd)
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
            pass
    finally:
        _sweep()
    code = 1 if child.returncode is None else child.returncode
    return code if code >= 0 else 128 - code


def _leave_the_network() -> bool:
    # Some systems grant the namespace but not the right to raise its loopback, and there is no
    # way back. So a fork tries first.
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
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        raise OSError(ctypes.get_errno(), "unshare was refused")
    if flags & _CLONE_NEWUSER:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))


def _sweep() -> None:
    deadline = time.monotonic() + _SWEEP_TIMEOUT
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=0.2)


if __name__ == "__main__":
    with open(int(sys.argv[1])) as orders:
        arguments = json.load(orders)
    sys.exit(main(*arguments))
