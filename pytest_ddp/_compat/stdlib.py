"""Private parts of the standard library."""

import selectors
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import thread as thread_pool
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

#: Modules whose threads do no work for a test: pytest's plugins, debuggers, progress bars and
#: the compiler's pool.
_HARMLESS_MODULES = (
    "pytest_", "_pytest", "xdist", "execnet", "pydevd", "debugpy", "tqdm",
    "torch._inductor.compile_worker",
)  # fmt: skip


def python_thread(ident: int) -> threading.Thread | None:
    """Return the running thread with this ident, if Python started it."""
    thread: threading.Thread | None = threading._active.get(ident)  # type: ignore[attr-defined]
    return None if isinstance(thread, threading._DummyThread) else thread


def users_threads() -> list[threading.Thread]:
    """Return the threads that Python started and that may work for a test, the main one too."""
    return [thread for thread in python_threads() if not _is_harmless(thread)]


def harmless_thread_ids() -> set[int | None]:
    """Return the kernel's ids of the other threads that Python started."""
    return {thread.native_id for thread in python_threads() if _is_harmless(thread)}


def thread_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each other thread that runs Python code, by ident."""
    frames = sys._current_frames()
    # With the caller's own, a reference cycle would keep all frames and their variables alive.
    frames.pop(threading.get_ident(), None)
    return frames


def runs_a_job(frame: FrameType | None) -> bool:
    """Say whether the thread with this innermost frame runs a job of a `ThreadPoolExecutor`."""
    while frame is not None and frame.f_code is not thread_pool._WorkItem.run.__code__:
        frame = frame.f_back
    return frame is not None


def is_idle_event_loop(frame: FrameType) -> bool:
    """Say whether this is asyncio's loop with no timer and no file, which a thread must wake."""
    loop = frame.f_back
    if frame.f_code.co_filename != selectors.__file__ or loop is None:
        return False
    if loop.f_code.co_name != "_run_once" or loop.f_locals.get("timeout", 0) is not None:
        return False
    watched = frame.f_locals["self"].get_map()
    return len(watched or ()) == 1  # That one is the socket by which threads wake the loop.


def python_threads() -> list[threading.Thread]:
    """Return all threads that Python started, the main one too."""
    # Python lists a native thread that once ran Python code for ever, even after it has ended.
    return [one for one in threading.enumerate() if not isinstance(one, threading._DummyThread)]


def _is_harmless(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    module = getattr(target, "__module__", None) or type(thread).__module__
    if getattr(target, "__qualname__", "") == "MultiProcessTestCase._event_listener":
        return True  # It only waits for torch's parent process to ask for a stack.
    return module.startswith(_HARMLESS_MODULES) and not module.startswith("pytest_ddp.regressions")


@contextmanager
def temporary_files_in(folder: str) -> Iterator[None]:
    """Make the files and folders with random names there. `gettempdir` stays as it is."""
    sanitize = vars(tempfile)["_sanitize_params"]

    def in_folder(prefix: Any, suffix: Any, parent: Any) -> tuple[Any, ...]:
        prefix, suffix, parent, kind = sanitize(prefix, suffix, parent)
        return prefix, suffix, folder if parent == tempfile.gettempdir() else parent, kind

    with patch.object(tempfile, "_sanitize_params", in_folder):
        yield
