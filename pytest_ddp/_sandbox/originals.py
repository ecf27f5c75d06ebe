"""Remembering files as a test's first run found them, so that its repeats start from the same.

The first run works on the real files. Just before it changes one, the file is copied into a `View`,
or noted there as absent. Each repeat then gets a copy of that view.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import file_operations
from pytest_ddp._compat.file_operations import Operation, without_folder_links
from pytest_ddp._sandbox import caches
from pytest_ddp._sandbox.view import View, is_below

_FOLLOWING = ("create", "append", "write")
_ON_THE_NAME = ("replace", "mkdir", "rmdir", "rename", "link", "delete")
_DEVICES = ("/dev", "/proc", "/sys")


@contextmanager
def keeping_originals(
    folders: Sequence[str], is_wanted: Callable[[str], bool] = lambda path: True
) -> Iterator[None]:
    """Keep what this process changes during the block, in the view in each of these folders."""
    views, seen = [View(folder) for folder in folders], set[str]()
    left_alone = [*_DEVICES, *caches.cache_folders(os.getcwd()), *folders]

    def keep(operation: Operation) -> None:
        for path in _changed_by(operation):
            if path in seen or is_below(path, left_alone) or not is_wanted(path):
                continue
            if set(path.split("/")).isdisjoint(caches.NAMES):
                for view in views:
                    with suppress(OSError):  # The repeats then find it as this run leaves it.
                        view.create()
                        view.keep(path)
            # Below a folder that is missing, the operation fails and nothing was kept.
            if os.path.isdir(os.path.dirname(path)):
                seen.add(path)

    file_operations.listen(keep)
    try:
        yield
    finally:
        file_operations.listeners.remove(keep)


def _changed_by(operation: Operation) -> list[str]:
    kind, path, source, _ = operation
    if kind in _FOLLOWING:  # Opening a folder to write makes a file with no name.
        return [] if os.path.isdir(path) else [os.path.realpath(path)]
    if kind not in _ON_THE_NAME or (kind in ("mkdir", "link") and os.path.lexists(path)):
        return []
    return [without_folder_links(one) for one in (path, source) if one]
