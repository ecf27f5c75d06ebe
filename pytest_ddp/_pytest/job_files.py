"""Finding what the runs of a job have written, and the newest checkpoint in that."""

import glob
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from pytest_ddp._common import disks
from pytest_ddp._common.unpatched import os
from pytest_ddp._sandbox.view import CACHE_NAMES, is_bookkeeping


def mirror_written(node: Path, real: Path, mirror: Path) -> None:
    """Fill `mirror` with what a run has written in the folder `real`, which is `node` in its view.

    A view also holds links of its own, and copies that were made for a child process to read.
    """
    mirror.mkdir(parents=True)
    for entry in node.iterdir() if node.is_dir() and not node.is_symlink() else ():
        original, target = real / entry.name, mirror / entry.name
        if entry.name in CACHE_NAMES or is_bookkeeping(str(entry)):
            continue
        if entry.is_symlink():
            if not (original.is_symlink() and original.readlink() == entry.readlink()):
                target.symlink_to(entry.readlink())
        elif entry.is_dir():
            mirror_written(entry, original, target)
            os.utime(target, ns=(entry.stat().st_atime_ns, entry.stat().st_mtime_ns))
            if original.is_dir() and not any(target.iterdir()):
                target.rmdir()
        elif entry.is_file() and not _is_copy(entry, original):
            try:
                target.hardlink_to(entry)
            except OSError:  # Some file systems have no hard links.
                shutil.copy2(entry, target)


def _is_copy(file: Path, original: Path) -> bool:
    if not original.is_file():
        return False
    ours, theirs = file.stat(), original.stat()
    return (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns)


def fixed_folder(pattern: str) -> str:
    """Return the deepest folder that holds all matches of a pattern."""
    return os.path.dirname(re.split(r"[*?[]", pattern)[0])


def newest_match(pattern: str, folders: Iterable[Path]) -> str:
    """Return the relative name of the file or folder that was written last, if any matches."""
    matches = [
        (_written_at(folder / name), _by_numbers(name), name)
        for folder in folders
        for name in glob.glob(pattern, root_dir=folder, recursive=True)
    ]
    return max(matches)[2] if matches else ""


def _written_at(path: Path) -> int:
    """Go by a folder's files, since deleting one of them makes the folder itself newer."""
    times = (entry.lstat().st_mtime_ns for entry in disks.entries(path) if not entry.is_dir())
    return max(times, default=path.lstat().st_mtime_ns)


def _by_numbers(name: str) -> list[int]:
    """The clock of files is coarse, so two quick saves may have the same time."""
    return [int(number) for number in re.findall(r"\d+", name)]
