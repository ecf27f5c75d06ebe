"""Private parts of the import system, for following a run's imports."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def intercept(handler: Callable[[str], Iterator[Any]]) -> Callable[[], None]:
    """Run a generator around each import of a new module, and return what undoes that.

    If it yields a module, that is the import's result. A finder would not do: it sees neither the
    end of an import nor those that pytest's own finder takes.
    """
    bootstrap = vars(importlib)["_bootstrap"]
    original, around = bootstrap._find_and_load_unlocked, contextmanager(handler)

    def find_and_load(name: str, import_: Callable[[str], Any]) -> Any:
        if (parent := name.rpartition(".")[0]) and parent not in sys.modules:
            import_(parent)
            if name in sys.modules:
                return sys.modules[name]
        with around(name) as module:
            return original(name, import_) if module is None else module

    # Under importlib's file name, warnings and tracebacks pass over this frame as over its own.
    filename = original.__code__.co_filename
    find_and_load.__code__ = find_and_load.__code__.replace(co_filename=filename)
    bootstrap._find_and_load_unlocked = find_and_load
    return lambda: setattr(bootstrap, "_find_and_load_unlocked", original)
