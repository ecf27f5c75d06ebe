"""Noting which libraries a script imports, so that its later launches can start with them."""

import builtins
import logging
import os as real_os
import random
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from inspect import currentframe
from typing import Any

from pytest_ddp._common.modules import after_import
from pytest_ddp._common.stacks import is_harness, is_standard_library, is_users, positions_from
from pytest_ddp._common.unpatched import os
from pytest_ddp._protocol.processes import LATER_LIBRARIES, OUTPUT, RANDOM_STATE, ImportsSeen

_BROAD_WARNINGS = (Warning, UserWarning, DeprecationWarning, FutureWarning)


class ImportRecorder:
    """A finder that finds nothing. Make it just before the script's first line."""

    def __init__(self) -> None:
        #: In the order in which their imports began. Libraries also look for one that they skip.
        self._modules: dict[str, None] = {}
        #: The variables that the script has set or removed, with their values before that.
        self._originals: dict[str, str | None] = {}
        #: For each that an import has found changed, the modules that were looked for until then.
        self._changes: dict[str, set[str]] = {}
        self._path, self._hooks = list(sys.path), _import_hooks()
        self._random_state = random.getstate()
        self._streams, self._handlers = (sys.stdout, sys.stderr), list(logging.root.handlers)
        sys.meta_path.insert(0, self)
        real_os.putenv = partial(self._change, real_os.putenv)
        real_os.unsetenv = partial(self._change, real_os.unsetenv)
        for name in LATER_LIBRARIES - sys.modules.keys():
            after_import(name, self._undo_draws)

    def find_spec(self, name: str, *_: object) -> None:
        if name.partition(".")[0] in LATER_LIBRARIES:
            changed = {k for k, v in list(self._originals.items()) if os.environ.get(k) != v}
            is_outermost = name in LATER_LIBRARIES and not _is_library_loading()
            if is_outermost and random.getstate() != self._random_state:
                changed.add(RANDOM_STATE)
            if is_outermost and self._has_other_output(name):
                changed.add(OUTPUT)
            for variable in changed - self._changes.keys():
                self._changes[variable] = set(self._modules)
            self._modules.pop(name, None)
            self._modules[name] = None
            for earlier in self._changes.values():
                earlier.discard(name)

    def seen(self) -> ImportsSeen:
        files = {name: _file_of(module) for name, module in list(sys.modules.items())}
        roots = {n: os.path.dirname(os.path.dirname(files.get(n, ""))) for n in LATER_LIBRARIES}
        installed = {name for name, root in roots.items() if root in self._path}
        modules = [
            name
            for name in list(self._modules)
            if name.partition(".")[0] in installed and files.get(name)
            if not (is_users(files[name]) or name.startswith("torch.testing"))
        ]
        changes = {
            name: len(earlier.intersection(modules)) for name, earlier in self._changes.items()
        }
        changes = dict.fromkeys(self._originals, len(modules)) | changes
        sources = [path for path in files.values() if path.endswith(".py") and is_users(path)]
        return ImportsSeen(modules, changes, sources, not _import_hooks() <= self._hooks)

    def _has_other_output(self, library: str) -> bool:
        """Lightning keeps its messages from the root logger, unless that has a handler by then."""
        has_handler = "lightning" in library and logging.root.handlers != self._handlers
        return has_handler or (sys.stdout, sys.stderr) != self._streams

    def _change(self, original: Callable[..., None], name: Any, *value: Any) -> None:
        """What a library sets as it loads, it sets in a warm server too."""
        __tracebackhide__ = True
        original(name, *value)
        paths = (frame.f_code.co_filename for frame, *_ in positions_from(currentframe())[1:])
        caller = next((p for p in paths if not (is_standard_library(p) or p[0] == "<")), "")
        if (variable := os.fsdecode(name)) not in self._originals and not (
            is_harness(caller) or _is_library_loading()
        ):
            self._originals[variable] = os.environ.get(variable)  # It is updated after this call.

    def _undo_draws(self) -> None:
        """A job's runs must draw alike, whether they have imported Lightning themselves or not."""
        if RANDOM_STATE not in self._changes:
            random.setstate(self._random_state)


def _is_library_loading() -> bool:
    frames = (frame for frame, *_ in positions_from(currentframe()))
    loading = (f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>")
    return any(str(module).partition(".")[0] in LATER_LIBRARIES for module in loading)


def _file_of(module: object) -> str:
    path = getattr(module, "__dict__", {}).get("__file__")
    return path if isinstance(path, str) else ""


def _import_hooks() -> set[object]:
    """Return what could change or fail an import, apart from the plugin's and libraries' own."""
    finders = list(sys.meta_path)
    finders = finders[: finders.index(PathFinder)] if PathFinder in finders else finders
    modules = {getattr(hook, "__module__", "") for hook in (*finders, builtins.__import__)}
    foreign = (name for name in modules if str(name).partition(".")[0] not in LATER_LIBRARIES)
    errors = (own[2] for own in warnings.filters if own[0] == "error" and own[2] in _BROAD_WARNINGS)
    return {*errors, *(name for name in foreign if not is_harness(_file_of(sys.modules.get(name))))}
