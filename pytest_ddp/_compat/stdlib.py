"""Private parts of the standard library."""

import atexit
import sys
import threading
import weakref
from types import FrameType


def forget_exit_handlers() -> None:
    """After a fork: what the parent meant to clean up at exit is not the child's to remove."""
    atexit._clear()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def thread_origin(thread: threading.Thread) -> str:
    """The module whose code the thread runs."""
    if isinstance(thread, threading._DummyThread):
        return "native"  # Python lists these for ever, even after they have ended.
    target = getattr(thread, "_target", None)
    return getattr(target, "__module__", None) or type(thread).__module__


def thread_frame(ident: int) -> FrameType | None:
    return sys._current_frames().get(ident)
