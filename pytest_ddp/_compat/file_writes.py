"""Recording which files this process writes, renames and removes.

Python's own file calls raise audit events. `torch.save` and safetensors write from native code,
which raises none, so the functions through which they open their files are wrapped.
"""

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._common.unpatched import os

#: For each audit event that changes a name in a folder: the positions of each name, and of the
#: descriptor of the folder that it may be relative to.
_NAME_POSITIONS = {
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
}
_REMOVALS = ("os.remove", "shutil.rmtree")
#: The writers that raise no audit event, as (module, function, position of the path argument).
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("torch._C", "ScriptModule.save", 1),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
)


@dataclass(eq=False)
class FileChanges:
    """The paths, with the links to their folders resolved, that a process has tried to change."""

    written: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)


#: What each open `recording_writes` block fills.
_recordings: list[FileChanges] = []


@contextmanager
def recording_writes() -> Iterator[FileChanges]:
    """Collect the paths that are written, renamed or removed within the block."""
    _install_hooks()
    _recordings.append(changes := FileChanges())
    try:
        yield changes
    finally:
        _recordings.remove(changes)


@functools.cache
def _install_hooks() -> None:
    """Install the audit hook and the wrappers, only once: an audit hook cannot be removed."""
    sys.addaudithook(_on_audit_event)
    for name, attribute, position in _NATIVE_WRITERS:
        with suppress(ImportError, AttributeError):
            *owners, last = attribute.split(".")
            owner = functools.reduce(getattr, owners, importlib.import_module(name))
            setattr(owner, last, _with_recording(getattr(owner, last), position))


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings:
        return
    if event == "os.truncate" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        _record(arguments[0])
    for recording in _recordings:
        for name, folder in _NAME_POSITIONS.get(event, ()):
            recording.written.update(_entry(arguments[name], arguments[folder]))
        if event in _REMOVALS:
            recording.removed.update(_entry(*arguments[:2]))


def _entry(path: Any, folder_fd: int | None = None) -> list[str]:
    """Return the path of a name in a folder. If that name is a link, it is not followed."""
    with suppress(OSError, TypeError, ValueError):
        name = os.fsdecode(path).rstrip(os.sep)
        if folder_fd is not None and folder_fd >= 0:
            name = os.path.join(os.readlink(f"/proc/self/fd/{folder_fd}"), name)
        folder, last = os.path.split(name)
        return [os.path.normpath(os.path.join(os.path.realpath(folder), last))]
    return []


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
            for recording in _recordings:
                # Also as it was named, since a link may lead out of the folder that is watched.
                recording.written |= {real, os.path.abspath(os.fsdecode(path))}
