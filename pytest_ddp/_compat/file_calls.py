"""Replacing the calls by which Python looks at, reads or writes a file without an audit event.

The replacements tell the listeners of `file_operations`, and stay in place for good.
"""

import builtins
import functools
import io
import os as real_os
import pathlib
import pkgutil
import stat
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Any

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.file_operations import listeners, tell

#: shutil asks these sets what `os.stat` can do.
_ABILITIES = (
    real_os.supports_dir_fd,
    real_os.supports_effective_ids,
    real_os.supports_fd,
    real_os.supports_follow_symlinks,
)


@functools.cache
def replace_calls() -> None:
    """Make the replacements. A function that a test has mocked is left alone."""
    # In Python 3.10 pathlib has its own names for them.
    accessor = getattr(pathlib, "_NormalAccessor", None)
    for name in ("stat", "lstat", "access"):
        _replace((real_os, accessor), name, _look)
    _replace((builtins, io, accessor), "open", _open)
    _replace((real_os,), "write", _write_to_descriptor)
    _replace((real_os,), "sendfile", _send_file)


class _Replacement:
    """Stands for a built-in function, and like one does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], watched: Callable[..., Any]) -> None:
        self._original, self._watched = original, watched
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if listeners:
            return self._watched(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it by its name, as the built-in is."""
        name = self._original.__name__
        return pkgutil.resolve_name, (f"{'io' if name == 'open' else 'os'}:{name}",)


def _replace(owners: tuple[Any, ...], name: str, watched: Callable[..., Any]) -> None:
    original = getattr(owners[0], name, None)
    if not isinstance(original, BuiltinFunctionType):
        return
    replacement = _Replacement(original, watched)
    if original.__module__ == "io":  # Before Python 3.12, pickle looks for the original there.
        original.__module__ = "_io"
    for owner in owners:
        if getattr(owner, name, None) is original:
            setattr(owner, name, replacement)
    for able in _ABILITIES:
        if original in able:
            able.add(replacement)


def _look(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    tell("look", args[0] if args else kwargs.get("path", ""), kwargs.get("dir_fd"))
    return original(*args, **kwargs)


def _open(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    file = original(*args, **kwargs)
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if type(raw) is io.FileIO and _is_regular(raw.fileno()):
        # A buffer looks these names up on the object, each time that it turns to the kernel.
        if raw.writable():
            vars(raw)["write"] = functools.partial(_write_to_raw, weakref.ref(raw), raw.fileno())
        for name in ("readinto", "readall") if raw.readable() else ():
            vars(raw)[name] = functools.partial(_read_from_raw, weakref.ref(raw), name)
    return file


def _read_from_raw(reference: "weakref.ref[io.FileIO]", method: str, *args: Any) -> Any:
    __tracebackhide__ = True
    raw = reference()
    if raw is not None and not raw.closed:
        tell("read", raw.fileno())
    return getattr(io.FileIO, method)(raw, *args)


def _write_to_raw(reference: "weakref.ref[io.FileIO]", fd: int, data: Any) -> int | None:
    __tracebackhide__ = True
    raw = reference()  # The garbage collector clears it before it flushes a forgotten file.
    if raw is None or not raw.closed:
        _tell_of_write(fd, data)
    return os.write(fd, data) if raw is None else io.FileIO.write(raw, data)


def _write_to_descriptor(original: Callable[..., Any], fd: int, data: Any) -> Any:
    __tracebackhide__ = True
    if _is_regular(fd):
        _tell_of_write(fd, data)
    return original(fd, data)


def _send_file(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`shutil.copyfile` writes in this way, and asks for more until it gets nothing."""
    __tracebackhide__ = True
    if len(args) == 4 and _is_regular(args[0]) and _is_regular(args[1]):
        target, source, offset, count = args
        if (size := min(count, os.fstat(source).st_size - (offset or 0))) > 0:
            tell("write", target, do_half=lambda: original(target, source, offset, size // 2))
    return original(*args, **kwargs)


def _tell_of_write(fd: int, data: Any) -> None:
    def write_half() -> None:
        whole = bytes(data)
        os.write(fd, whole[: len(whole) // 2])

    tell("write", fd, do_half=write_half)


def _is_regular(fd: int) -> bool:
    """Say whether this is a file with a name, which a rank's own output is not."""
    with suppress(OSError, TypeError):
        status = os.fstat(fd)
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 0
    return False
