"""Recording which files this process writes, renames and removes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import file_operations
from pytest_ddp._compat.file_operations import Operation, without_folder_links


@dataclass(eq=False)
class FileChanges:
    """The paths, with the links to their folders resolved, that a process has tried to change."""

    written: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)

    def add(self, operation: Operation) -> None:
        kind, path, source, _ = operation
        if kind in ("create", "append", "write", "replace"):
            # Also as it was named, since a link may lead out of the folder that is watched.
            self.written |= {os.path.realpath(path), path}
        elif kind in ("rename", "link"):
            self.written.update(map(without_folder_links, filter(None, (path, source))))
        elif kind == "delete":
            self.removed.add(without_folder_links(path))


@contextmanager
def recording_writes() -> Iterator[FileChanges]:
    """Collect the paths that are written, renamed or removed within the block."""
    changes = FileChanges()
    file_operations.listen(changes.add)
    try:
        yield changes
    finally:
        file_operations.listeners.remove(changes.add)
