"""Telling that a disk is full, which otherwise looks like a fault of the code under test."""

import errno
from contextlib import suppress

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
