"""Running Python code that a run has written, or not yet written, in its view.

Python's import system makes its file calls natively, and so sees the real files.
"""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any
from unittest.mock import patch

from pytest_ddp._common.stacks import is_users
from pytest_ddp._common.unpatched import os
from pytest_ddp._sandbox.view import View


@contextmanager
def importing_from(view: View) -> Iterator[None]:
    """Let imports and `runpy` go by the view during the block, for the user's own files."""
    finder = _Finder(view)
    read, stat, open_code = SourceFileLoader.get_data, SourceFileLoader.path_stats, io.open_code

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        return read(loader, finder.on_disk(path))

    def path_stats(loader: SourceFileLoader, path: str) -> Any:
        if finder.on_disk(path) != path:  # Python then neither reads nor writes its bytecode.
            raise OSError("the file differs in the view")
        return stat(loader, path)

    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(SourceFileLoader, get_data=get_data, path_stats=path_stats)
        )
        stack.enter_context(patch.object(io, "open_code", lambda p: open_code(finder.on_disk(p))))
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        try:
            yield
        finally:
            sys.meta_path[:] = [one for one in sys.meta_path if one is not finder]


class _Finder:
    """Answers for a source file that differs in the view, and leaves all others to Python."""

    def __init__(self, view: View) -> None:
        self._view = view

    def on_disk(self, path: str) -> str:
        """Return where a file of code is in the view; the path itself if that is the real file."""
        if not (path.endswith(".py") and is_users(path)):
            return path
        place = self._view.find(os.path.abspath(path))
        return path if place.on_disk == place.path else place.on_disk

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        folders = (os.path.abspath(one) for one in path or sys.path if isinstance(one, str))
        for folder in (one for one in folders if is_users(f"{one}/")):
            stem = f"{folder}/{name.rpartition('.')[2]}"
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if os.access(on_disk := self.on_disk(file), os.F_OK):
                    return None if on_disk == file else spec_from_file_location(name, file)
                if os.access(file, os.F_OK):
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None
