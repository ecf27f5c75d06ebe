"""Which modules a folder on the import path provides, and acting when a module is imported."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


def modules_in(folder: str | Path) -> set[str]:
    """Name the folder's modules and regular packages, which hide others of the same names."""
    packages = {path.parent.name for path in Path(folder).glob("*/__init__.py")}
    return packages | {path.stem for path in Path(folder).glob("*.py")}


def after_import(name: str, then: Callable[[], object]) -> None:
    """Call `then` as soon as this module has been imported, which may be now or never."""
    if name in sys.modules:
        then()
        return
    _finder.callbacks.setdefault(name, []).append(then)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _AfterImport:
    """A finder that calls functions once their modules have been imported."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[], object]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """Return the module's real spec, with a loader that also calls the functions."""
        if name not in self.callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            # Libraries also look for a spec that they never load.
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                for then in self.callbacks.pop(name, ()):
                    then()

            loader.exec_module = execute_and_tell
        return spec


_finder = _AfterImport()
