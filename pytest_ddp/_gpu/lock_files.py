"""A folder of lock files and notes that the users of a host share without trusting each other.

Only a file that this process has just created is ever written, so no link can lead a write into
another file. Only this user's files are removed, and the folder's sticky bit holds others to that.

filelock will not do: it opens a file for writing and with O_CREAT, which Linux refuses for another
user's file in a folder such as /tmp.
"""

import fcntl
import stat
from contextlib import suppress
from pathlib import Path

from pytest_ddp._common.unpatched import os

#: The default folder's name. Only a folder of this name is known to be the plugin's own.
_OWN_NAME = "pytest-ddp-gpus"
_SHARED_MODE = 0o1777
_MAX_TEXT = 1 << 14


class LockFile:
    """An exclusive lock, held until `release` or the end of this process."""

    def __init__(self, descriptor: int, made: Path | None) -> None:
        """`made` is the file's path if it was created for this lock, and so goes with it."""
        self._descriptor: int | None = descriptor
        self._made = made

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            if self._made is not None:
                remove_own(self._made)  # The next holder then has a file that nobody else owns.
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may have a copy of the descriptor.
            os.close(descriptor)


def prepare_folder(folder: Path) -> None:
    """Make the folder, or raise an `OSError` if the one that is there is not safe to share."""
    for step in (*reversed(folder.parents), folder):
        if step.is_symlink() and (owner := step.lstat().st_uid) not in (0, os.geteuid()):
            raise PermissionError(f"{step} is a link that user {owner} has made")
    with suppress(FileExistsError):
        folder.mkdir(_SHARED_MODE, parents=True)
        _share(folder)  # The umask has taken bits away.
    mode = stat.S_IMODE(folder.stat().st_mode)
    if mode == 0o777 and folder.name == _OWN_NAME:  # As release 0.1 made it.
        with suppress(OSError):
            _share(folder)
            return
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        raise PermissionError(
            f"its mode is {mode:04o}, so any user can remove another's locks until its owner, "
            f"user {folder.stat().st_uid}, runs chmod +t on it"
        )


def try_lock(path: Path) -> LockFile | None:
    """Take the lock without waiting, or return None if it is held."""
    try:
        descriptor, made = _create(path), path
    except (FileExistsError, PermissionError) as error:
        try:
            descriptor, made = _open_lock(path), None
        except FileNotFoundError:
            if isinstance(error, PermissionError):
                raise error from None
            return None  # Its holder has only just removed it.
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.lstat()):  # Its holder may have removed it.
            return LockFile(descriptor, made)
    os.close(descriptor)
    return None


def is_locked(path: Path) -> bool:
    """Say whether a process holds this lock. No file is made."""
    try:
        with open(_open_plain(path, os.O_RDONLY), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def write_new(path: Path, text: str) -> None:
    with open(_create(path), "wb") as file:
        file.write(text.encode(errors="replace"))


def read_text(path: Path) -> str:
    """Return the start of a plain file; nothing if there is none."""
    try:
        with open(_open_plain(path, os.O_RDONLY), "rb") as file:
            return file.read(_MAX_TEXT).decode(errors="replace")
    except OSError:
        return ""


def remove_own(path: Path) -> None:
    with suppress(OSError):
        if path.lstat().st_uid == os.geteuid():
            path.unlink()


def _share(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchmod(descriptor, _SHARED_MODE)
    finally:
        os.close(descriptor)


def _create(path: Path) -> int:
    """Make a file that all can read and lock. O_EXCL follows no link."""
    descriptor: int = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    os.fchmod(descriptor, 0o644)
    return descriptor


def _open_lock(path: Path) -> int:
    try:
        return _open_plain(path, os.O_RDWR)  # NFS locks only a file that is open for writing.
    except PermissionError:
        return _open_plain(path, os.O_RDONLY)


def _open_plain(path: Path, flags: int) -> int:
    """Open a file, unless it is a link of either kind, or a pipe on which a read would hang."""
    if stat.S_ISREG(path.lstat().st_mode):
        descriptor: int = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_nlink <= 1:
            return descriptor
        os.close(descriptor)
    raise OSError(f"{path.name} is a link or a special file, which its owner must remove")
