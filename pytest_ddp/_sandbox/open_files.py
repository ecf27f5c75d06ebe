"""Files that a process has open as it enters a sandbox, or as it leaves one. This needs /proc."""

import fcntl
import gc
import io
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pytest_ddp._common.unpatched import TERMINAL_FILES, os
from pytest_ddp._sandbox.redirects import Redirects
from pytest_ddp._sandbox.view import View


@contextmanager
def redirected(view: View, redirects: Redirects) -> Iterator[None]:
    """Let files that are open for writing alone, such as logs, go to their copies in the view."""
    outside = {fd: path for fd, path in _open_for(os.O_WRONLY).items() if not view.is_shared(path)}
    with ExitStack() as stack:
        _flush(outside)
        for fd, path in outside.items():
            try:
                with redirects.at("append", path) as on_disk:
                    copy = os.open(on_disk, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            except FileNotFoundError:  # Its folder is one that the first run has made.
                copy = os.open(os.devnull, os.O_WRONLY)
            stack.callback(_put_back, os.dup(fd), fd, os.fstat(copy))
            _replace(fd, by=copy)
        stack.callback(_flush, outside)
        yield


def hand_back(view: View) -> None:
    """Point what a run has left open in its view at the real file, unless that is open too.

    So a test that replaces a logger's file does not cost later tests their lines.
    """
    files = _open_for(os.O_WRONLY)
    left = {fd: view.path_of(path) for fd, path in files.items() if view.path_of(path) != path}
    _flush(left)
    for fd, path in left.items():
        if path not in files.values():
            with suppress(OSError):
                _replace(fd, by=os.open(path, os.O_WRONLY | os.O_APPEND))


def states_of_databases() -> dict[str, tuple[int, int]]:
    """Give the size and the time of each file that is open to read and write.

    No copy can take the place of such a file, since its user has locks and pages of it.
    """
    _flush(files := _open_for(os.O_RDWR))
    statuses = {path: os.fstat(fd) for fd, path in files.items()}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


def _open_for(access: int) -> dict[int, str]:
    """Map the descriptors that have this access mode to their paths, but for pytest's output."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd") if os.access("/proc/self/fd", os.R_OK) else ()):
        with suppress(OSError):
            status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            is_named = stat.S_ISREG(status.st_mode) and status.st_nlink
            is_output = fd <= 2 or (status.st_dev, status.st_ino) in TERMINAL_FILES
            if is_named and flags & os.O_ACCMODE == access and not is_output:
                found[fd] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def _flush(fds: dict[int, str]) -> None:
    """Write out what Python holds for these descriptors, while they still lead where it belongs."""
    for one in gc.get_objects() if fds else ():
        if type(one) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                if one.fileno() in fds:
                    one.flush()


def _replace(fd: int, by: int) -> None:
    os.dup2(by, fd, os.get_inheritable(fd))
    os.close(by)


def _put_back(real: int, fd: int, copy: "os.stat_result") -> None:
    """Point a descriptor at its real file again, unless it has been closed meanwhile."""
    with suppress(OSError):
        if os.path.samestat(os.fstat(fd), copy):
            os.dup2(real, fd, os.get_inheritable(fd))
    os.close(real)
