"""Running a command with a deadline, so that nothing which it starts outlives it.

`run` starts this module as a program, the *supervisor*. That runs the command, stops it early once
its own stdin is written to or closed, and then kills every process that is left.

If asked to, it first moves to a network namespace that has only loopback, which confines native
code too. Where Linux refuses that, and on other systems, only the guard in `startup` is left.
"""

import ctypes
import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_ddp._common.linux import adopt_orphans
from pytest_ddp._common.process_trees import kill_descendants
from pytest_ddp._common.text import describe_exit

#: This variable is set for the command if it runs in a network namespace of its own.
IN_NAMESPACE = "PYTEST_DDP_NETWORK_NAMESPACE"

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_POLL_INTERVAL = 0.05
_KILL_TIMEOUT = 20.0
_CLEAN_UP_TIMEOUT = 30.0


class ReleaseError(Exception):
    """The case could not be run on a release."""


@dataclass(frozen=True)
class CommandResult:
    """How a supervised command ended, and what it printed."""

    #: The exit code, or None if the command ran out of time.
    code: int | None
    #: How the command ended, in words such as "exited with code 1".
    ending: str
    #: Its stdout and stderr together.
    output: str


def run(
    command: Sequence[str],
    timeout: float,
    *,
    environ: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    offline: bool = False,
) -> CommandResult:
    """Run a command for at most `timeout` seconds. `offline` asks for a network namespace.

    Nothing that the command starts outlives this call. That holds even if this process is killed,
    because the supervisor then sees its stdin close.
    """
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile("w+") as arguments_file:
        environ = dict(os.environ if environ is None else environ)
        json.dump([command, environ, cwd and str(cwd), offline], arguments_file)
        arguments_file.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(arguments_file.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[arguments_file.fileno()],
            start_new_session=True,
        )
        code = None
        try:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(timeout)
        finally:
            try:
                process.communicate(b"end", _CLEAN_UP_TIMEOUT)
            except subprocess.TimeoutExpired:
                process.kill()
        log.seek(0)
        ending = f"did not end within {timeout:g} s" if code is None else describe_exit(code)
        return CommandResult(code, ending, log.read().decode(errors="replace"))


def _supervise(command: list[str], environ: dict[str, str], cwd: str | None, offline: bool) -> int:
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
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0] != 0:
            pass


if __name__ == "__main__":
    with open(int(sys.argv[1])) as arguments_file:
        arguments = json.load(arguments_file)
    sys.exit(_supervise(*arguments))
