"""Describing what a folder holds."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from pytest_ddp._common.unpatched import os

_CHUNK = 1 << 20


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
