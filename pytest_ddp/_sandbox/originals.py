"""Remembering files as a test's first run found them, so that its repeats start from the same.

The first run works on the real files. Just before it changes one, the file is copied into a view,
or noted there as absent. Each repeat then gets a copy of that view.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import file_operations
from pytest_ddp._compat.file_operations import Operation, without_folder_links
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._sandbox import inside
from pytest_ddp._sandbox.view import CACHE_NAMES, FileView, cache_folders, is_below

_FOLLOWING = ("create", "append", "write")
_ON_THE_NAME = ("replace", "mkdir", "rmdir", "rename", "link", "delete")
_DEVICES = ("/dev", "/proc", "/sys")


@contextmanager
def keeping_originals(
    folders: Sequence[str], is_wanted: Callable[[str], bool] = lambda path: True
) -> Iterator[None]:
    """Keep what this process changes during the block, in the view in each of these folders."""

    def keep(how: Callable[[FileView, str], None], path: str) -> None:
        for view in map(FileView, folders) if is_wanted(path) else ():
            # After an error, the repeats find it changed.
            with suppress(OSError), file_operations.untold(), inside.unredirected():
                view.create()
                how(view, path)

    # Nobody observes a child's own changes.
    file_operations.child_listeners.append(keep_folder := partial(keep, FileView.keep_for_child))
    try:
        with _before_each_change(partial(keep, FileView.keep), left_alone=folders):
            yield
    finally:
        file_operations.child_listeners.remove(keep_folder)


@contextmanager
def trying_out(folder: str) -> Iterator[list[str]]:
    """Run the block in a sandbox in an empty folder. Yield a list of the paths that it changes."""
    folder, changed = os.path.realpath(folder), list[str]()
    sandbox = Sandbox(folder, folder, tuple(cache_folders(os.getcwd())), None)
    with inside.entered(sandbox), _before_each_change(changed.append, left_alone=[folder]):
        yield changed


@contextmanager
def _before_each_change(act: Callable[[str], None], left_alone: Sequence[str]) -> Iterator[None]:
    """Call `act` with each path that this process is about to change, caches and devices aside."""
    folders = [*_DEVICES, *cache_folders(os.getcwd()), *left_alone]
    written: set[str] = set()

    def listen(operation: Operation) -> None:
        if operation.kind == "write":  # Once is enough for the many writes to one open file.
            if operation.path in written:
                return
            written.add(operation.path)
        for path in _changed_by(operation):
            if not is_below(path, folders) and set(path.split("/")).isdisjoint(CACHE_NAMES):
                act(path)

    file_operations.listen(listen)
    try:
        yield
    finally:
        file_operations.listeners.remove(listen)


def _changed_by(operation: Operation) -> list[str]:
    kind, path, source, _ = operation
    if kind in _FOLLOWING:  # Opening a folder to write makes a file with no name.
        return [] if os.path.isdir(path) else [os.path.realpath(path)]
    if kind not in _ON_THE_NAME or (kind in ("mkdir", "link") and os.path.lexists(path)):
        return []
    return [without_folder_links(name) for name in (path, source) if name]
