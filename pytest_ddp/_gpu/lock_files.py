"""Lock files that all users of a host can take, and that say who holds them.

filelock will not do: it opens a file for writing and with O_CREAT, which Linux refuses for another
user's file in a folder such as /tmp.
"""

import fcntl
from contextlib import suppress
from pathlib import Path

from pytest_ddp._common.unpatched import os

_MAX_NOTE = 300


class LockFile:
    """An exclusive lock, held until `release` or the end of this process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor

    def leave_note(self, text: str) -> None:
        """Write who holds the lock into its file, if this user may."""
        assert self._descriptor is not None
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, text.encode(errors="replace")[:_MAX_NOTE], 0)

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.ftruncate(descriptor, 0)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may have a copy of the descriptor.
            os.close(descriptor)


def try_lock(path: Path) -> LockFile | None:
    """Take the lock without waiting, or return None if it is held."""
    descriptor = _open(path)
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.lstat()):  # Its holder may have removed it.
            return LockFile(descriptor)
    os.close(descriptor)
    return None


def read_note(path: Path) -> str:
    """Return what the holder has written, less anything that a terminal would act on."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), errors="replace") as file:
            return "".join(filter(str.isprintable, file.read(_MAX_NOTE)))
    except OSError:
        return ""


def _open(path: Path) -> int:
    with suppress(FileExistsError, PermissionError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o666)
        return int(descriptor)
    try:
        return int(os.open(path, os.O_RDWR | os.O_NOFOLLOW))
    except PermissionError:
        return int(os.open(path, os.O_RDONLY | os.O_NOFOLLOW))
