"""Which files a process and its forks read and write, for `watch`."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pytest_ddp._common.unpatched import os

Stamp = tuple[int, ...]
_CHANGES = {"os.rename": 2, "os.remove": 1, "os.truncate": 1, "os.utime": 1, "os.chmod": 1}


def stamp(path: str) -> Stamp:
    """Return what differs once the file has changed; nothing if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def installation(path: Iterable[str]) -> dict[str, Stamp]:
    """Stamp the records that an installer writes into these folders."""
    found = {}
    for folder in path:
        with suppress(OSError):
            for name in os.listdir(folder):
                if name.endswith((".dist-info", ".egg-info", ".egg-link", ".pth")):
                    entry = os.path.join(folder, name)
                    found[entry] = stamp(entry)
    return found


def forget_bytecode(source: str) -> None:
    """Remove a changed file's .pyc, which is trusted if the size and the second are the same."""
    path = Path(source)
    folders = [path.parent / "__pycache__"]
    if sys.pycache_prefix:
        folders.append(Path(sys.pycache_prefix, *path.parts[1:-1]))
    for folder in folders:
        with suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith(f"{path.stem}.") and name.endswith(".pyc"):
                    os.unlink(folder / name)


class Listener:
    """Tells of the first read and the first change of each file that Python code opens."""

    def __init__(self) -> None:
        self._tell: Callable[[str, str, Stamp], None] | None = None
        self._seen: set[tuple[str, str]] = set()
        sys.addaudithook(partial(Listener._on_event, self))

    def tell(self, function: Callable[[str, str, Stamp], None] | None) -> None:
        self._tell, self._seen = function, set()

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._note(
                "wrote" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read", arguments[0]
            )
        elif event in _CHANGES:
            for path in arguments[: _CHANGES[event]]:
                self._note("wrote", path)

    def _note(self, kind: str, given: Any) -> None:
        if self._tell is None or isinstance(given, int):
            return
        with suppress(OSError, ValueError, TypeError):
            path = os.path.abspath(os.fsdecode(given))
            if (kind, path) not in self._seen:
                self._seen.add((kind, path))
                if kind == "read" and path.endswith(".pyc"):
                    path = _checked_source(path)
                self._tell(kind, path, stamp(path))


def _checked_source(bytecode: str) -> str:
    """Return the source of a .pyc that is about to be read, and remove one that may be stale."""
    folder, name = os.path.split(bytecode)
    if sys.pycache_prefix and folder.startswith(sys.pycache_prefix):
        folder = folder.removeprefix(sys.pycache_prefix.rstrip(os.sep))
    source = os.path.join(folder.removesuffix("__pycache__"), name.partition(".")[0] + ".py")
    with suppress(OSError):
        if 0 < os.stat(source).st_mtime_ns - os.stat(bytecode).st_mtime_ns < 10**9:
            os.unlink(bytecode)
    return source


class Writer:
    """Appends to a run's log, from the run or from any fork of it."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC)
        self._status = os.fstat(self._fd)

    def write(self, *record: object) -> None:
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self._status):  # A test may have closed it.
                os.write(self._fd, json.dumps(record).encode() + b"\n")


@dataclass
class Log:
    """What a run has left in its log."""

    #: As each file was when it was first read.
    read: dict[str, Stamp] = field(default_factory=dict)
    wrote: set[str] = field(default_factory=set)
    #: The real path of each file that was read by way of a link.
    linked: dict[str, str] = field(default_factory=dict)
    #: The project's folders: pytest's root, its arguments, and what was on `sys.path`.
    folders: set[str] = field(default_factory=set)
    #: Why the run does not count, and which kept import that is about.
    difference: tuple[int, str] | None = None
    has_broken_conftest: bool = False

    @classmethod
    def load(cls, path: str) -> "Log":
        log = cls()
        with open(path) as lines:
            for line in lines:
                with suppress(ValueError):  # The run may have been killed as it wrote.
                    log._add(*json.loads(line))
        return log

    def _add(self, kind: str, subject: str = "", detail: Any = ()) -> None:
        if kind == "read":
            self.read.setdefault(real := os.path.realpath(subject), tuple(detail))
            if real != subject:
                self.linked[subject] = real
        elif kind == "wrote":
            self.wrote.add(os.path.realpath(subject))
        elif kind == "folder":
            self.folders.add(os.path.realpath(subject))
        elif kind == "difference":
            self.difference = self.difference or (detail, subject)
        else:
            self.has_broken_conftest = True
