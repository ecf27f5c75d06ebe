"""Recording which files this process writes.

Python's own file calls raise audit events. `torch.save` and safetensors write from native code,
which raises none, so the functions through which they open their files are wrapped.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

#: For each audit event other than "open", the positions of the paths that it changes.
_PATH_POSITIONS = {
    "os.rename": (0, 1),
    "os.truncate": (0,),
    "os.link": (1,),
    "os.symlink": (1,),
}
#: The writers that raise no audit event, as (module, function, position of the path argument).
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
)
#: The set that each open `recording_writes` block fills.
_recordings: list[set[str]] = []


@contextmanager
def recording_writes() -> Iterator[set[str]]:
    """Yield a set that collects the path, with links resolved, of each file that is written."""
    _install_hooks()
    written: set[str] = set()
    _recordings.append(written)
    try:
        yield written
    finally:
        # Not `remove`, which compares by value and could drop another block's equal set.
        _recordings[:] = [other for other in _recordings if other is not written]


@functools.cache
def _install_hooks() -> None:
    """Install the audit hook and the wrappers, only once: an audit hook cannot be removed."""
    sys.addaudithook(_on_audit_event)
    for name, attribute, position in _NATIVE_WRITERS:
        with suppress(ImportError, AttributeError):
            module = importlib.import_module(name)
            setattr(module, attribute, _with_recording(getattr(module, attribute), position))


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings:
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _record(arguments[0])
    for position in _PATH_POSITIONS.get(event, ()):
        _record(arguments[position])


def _with_recording(writer: Any, position: int) -> Any:
    """Wrap `writer` so that it records the path which is its argument at `position`."""

    @functools.wraps(writer)
    def write(*args: Any, **kwargs: Any) -> Any:
        _record(args[position] if len(args) > position else kwargs.get("filename"))
        return writer(*args, **kwargs)

    return write


def _record(path: object) -> None:
    """Add `path` to every open recording, unless it is a descriptor or a file object."""
    if isinstance(path, str | bytes | os.PathLike):
        with suppress(OSError, ValueError):
            real = os.path.realpath(os.fsdecode(path))
            for written in _recordings:
                written.add(real)
