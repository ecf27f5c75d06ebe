"""The `os`, `socket` and `time` modules as they were before any test could mock a part of them.

The plugin's code runs while a test's mocks are in place: between its phases, in other threads, and
inside its collectives. These are plain namespaces, which freezegun and pyfakefs pass over too.
"""

import os as _os
import socket as _socket
import time as _time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING

_ORIGINALS = {module: dict(vars(module)) for module in (_os, _os.path, _socket, _time)}

if TYPE_CHECKING:
    import os as os
    import socket as socket
    import time as time
else:
    os = SimpleNamespace(**_ORIGINALS[_os] | {"path": SimpleNamespace(**_ORIGINALS[_os.path])})
    socket = SimpleNamespace(**_ORIGINALS[_socket])
    time = SimpleNamespace(**_ORIGINALS[_time])

#: The device and the inode of stdout and stderr, from before pytest captures them.
TERMINAL_FILES: set[tuple[int, int]] = set()
with suppress(OSError):
    TERMINAL_FILES.update((status.st_dev, status.st_ino) for status in map(_os.fstat, (1, 2)))


@contextmanager
def mocks_lifted() -> Iterator[None]:
    """Put the real functions back for a while, for the sake of libraries that the block calls."""
    mocks = [
        (vars(module), name, vars(module)[name])
        for module, originals in _ORIGINALS.items()
        for name, original in originals.items()
        if callable(original) and vars(module).get(name, original) is not original
    ]
    originals_by_namespace = {id(vars(module)): held for module, held in _ORIGINALS.items()}
    for namespace, name, _ in mocks:
        namespace[name] = originals_by_namespace[id(namespace)][name]
    try:
        yield
    finally:
        for namespace, name, mock in mocks:
            namespace[name] = mock
