"""What a folder holds, and whether its disk is full.

A full disk needs telling apart, since it otherwise looks like a fault of the code under test.
"""

import errno
import hashlib
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_ddp._common.unpatched import os

NO_SPACE = os.strerror(errno.ENOSPC)
_NO_QUOTA = os.strerror(errno.EDQUOT)
#: A write that has failed leaves less than this, also where the disk allocates in large pieces.
_LEAST_FREE_BYTES = 1 << 20


def is_full(path: str) -> bool:
    """Say whether the disk that holds this path has no room, for data or for another file."""
    with suppress(OSError):
        disk = os.statvfs(path)
        has_no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES
        return bool(has_no_bytes or (disk.f_files and not disk.f_favail))
    return False


def tells_of_full_disk(text: str) -> bool:
    """Say whether a report holds the system's error for a full disk."""
    return NO_SPACE in text or _NO_QUOTA in text


_CHUNK = 1 << 20
#: These outlast a tick of the clock that stamps files, which is 10 ms at most on a local disk.
_MOST_RENEWALS = 10_000


def entries(root: Path) -> Iterator[Path]:
    """Yield `root` and all that is below it, in a fixed order. No link is followed."""
    yield root
    if root.is_dir() and not root.is_symlink():
        for child in sorted(root.iterdir()):
            yield from entries(child)


def digest_tree(root: Path) -> str:
    """Hash the names, the links and the contents of a file, or of all that is in a folder."""
    digest = hashlib.sha256()
    for path in entries(root):
        digest.update(b"\0" + os.fsencode(path.relative_to(root)) + b"\0")
        if path.is_symlink():
            digest.update(os.fsencode(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    digest.update(chunk)
    return digest.hexdigest()


def copy_tree(root: Path, target: Path) -> None:
    """Copy a folder with its times, and with its links of both kinds. Sockets are left out."""
    copies: dict[int, str] = {}

    def copy(source: str, new: str) -> None:
        status = os.stat(source)
        if status.st_ino in copies:
            os.link(copies[status.st_ino], new)
        elif stat.S_ISREG(status.st_mode):
            copies[status.st_ino] = shutil.copy2(source, new)

    shutil.copytree(root, target, symlinks=True, copy_function=copy)
    _keep_order_of_changes(root, target)


def _keep_order_of_changes(root: Path, target: Path) -> None:
    """A job may take its newest checkpoint by `getctime`. That cannot be set, but only renewed."""
    statuses = {path.relative_to(root): path.lstat() for path in entries(root)}
    #: For each folder, the ctime of the last entry that was renewed: the original's and the copy's.
    latest: dict[Path, tuple[int, int]] = {}
    for name, status in sorted(statuses.items(), key=lambda item: item[1].st_ctime_ns):
        old, new = latest.get(name.parent, (0, 0))
        with suppress(OSError):
            for _ in range(_MOST_RENEWALS):
                times = status.st_atime_ns, status.st_mtime_ns
                os.utime(target / name, ns=times, follow_symlinks=False)
                renewed = os.lstat(target / name).st_ctime_ns
                if renewed > new or status.st_ctime_ns == old:
                    break
            latest[name.parent] = status.st_ctime_ns, renewed


def listing(root: Path) -> list[str]:
    """Name each file with its size, each link with its target, and each empty folder."""
    lines = []
    for path in list(entries(root))[1:]:
        name = path.relative_to(root)
        if path.is_symlink():
            lines.append(f"{name} (a link to {path.readlink()})")
        elif not path.is_dir():
            lines.append(f"{name} ({path.stat().st_size:,} bytes)")
        elif not any(path.iterdir()):
            lines.append(f"{name}/ (empty)")
    return lines
