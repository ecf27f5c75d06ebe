"""Importing a module that a run has written, or not yet written, in its view.

Python's own finder makes its file calls natively, and so sees the real files.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from pytest_ddp._common.stacks import is_users
from pytest_ddp._common.unpatched import os
from pytest_ddp._sandbox.view import View


@contextmanager
def importing_from(view: View) -> Iterator[None]:
    """Let imports from the user's folders go by the view during the block."""
    finder = _Finder(view)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path[:] = [one for one in sys.meta_path if one is not finder]


class _Finder:
    """Answers for a source file that differs in the view, and leaves all others to Python."""

    def __init__(self, view: View) -> None:
        self._view = view

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        folders = (os.path.abspath(one) for one in path or sys.path if isinstance(one, str))
        for folder in (one for one in folders if is_users(f"{one}/")):
            stem = f"{folder}/{name.rpartition('.')[2]}"
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                place = self._view.find(file)
                if os.access(place.on_disk, os.F_OK):
                    if place.on_disk == place.path:
                        return None
                    return spec_from_file_location(name, file, loader=_Loader(name, file))
                if os.access(file, os.F_OK):
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None


class _Loader(SourceFileLoader):
    """Reads the source through the view, and neither reads nor writes the real bytecode."""

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def path_stats(self, path: str) -> Any:
        raise OSError("no bytecode is cached for this file")
