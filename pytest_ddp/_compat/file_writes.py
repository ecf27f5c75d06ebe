"""Noting which files this process writes: from Python, or by the native code of checkpoints."""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

#: Of each audit event, the arguments that name what is changed.
_EVENTS = {
    "os.rename": (0, 1),
    "os.truncate": (0,),
    "os.link": (1,),
    "os.symlink": (1,),
}
#: Writers that raise no audit event: module, attribute, and the position of the path.
_NATIVE = (
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
)
_listeners: list[set[str]] = []


@contextmanager
def noting_writes() -> Iterator[set[str]]:
    """Collects real paths."""
    _listen()
    written: set[str] = set()
    _listeners.append(written)
    try:
        yield written
    finally:
        _listeners[:] = [other for other in _listeners if other is not written]


@functools.cache
def _listen() -> None:
    """Once, since an audit hook cannot be removed."""
    sys.addaudithook(_audit)
    for name, attribute, position in _NATIVE:
        with suppress(ImportError, AttributeError):
            module = importlib.import_module(name)
            setattr(module, attribute, _noting(getattr(module, attribute), position))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _listeners:
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _note(arguments[0])
    for position in _EVENTS.get(event, ()):
        _note(arguments[position])


def _noting(writer: Any, position: int) -> Any:
    @functools.wraps(writer)
    def write(*args: Any, **kwargs: Any) -> Any:
        _note(args[position] if len(args) > position else kwargs.get("filename"))
        return writer(*args, **kwargs)

    return write


def _note(path: object) -> None:
    if isinstance(path, str | bytes | os.PathLike):
        with suppress(OSError, ValueError):
            real = os.path.realpath(os.fsdecode(path))
            for written in _listeners:
                written.add(real)
