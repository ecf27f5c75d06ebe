"""Private parts of the standard library and of CPython: threads, `tempfile` and bytecode."""

import ctypes
import dis
import gc
import selectors
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import thread as thread_pool
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from operator import methodcaller
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

from pytest_ddp._common.unpatched import os

#: Modules whose threads do no work for a test: pytest's plugins, debuggers, progress bars and
#: the compiler's pool.
_HARMLESS_MODULES = (
    "pytest_", "_pytest", "xdist", "execnet", "pydevd", "debugpy", "tqdm",
    "torch._inductor.compile_worker",
)  # fmt: skip


def raw_environ() -> dict[bytes, bytes]:
    """Return a copy of `os.environ` as it is stored. Decoding it takes a hundred times as long."""
    return dict(os.environ._data)  # type: ignore[attr-defined]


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
    frames: dict[int, FrameType] = _without_collection(sys._current_frames)
    # With the caller's own, a reference cycle would keep all frames and their variables alive.
    frames.pop(threading.get_ident(), None)
    frame: FrameType | None
    for frame in frames.values():  # Once made, the callers' frames are safe to walk.
        while frame is not None:
            frame = _without_collection(partial(getattr, frame, "f_back"))
    return frames


def _without_collection(make_frames: Callable[[], Any]) -> Any:
    """Call a built-in function that makes frame objects for another thread.

    In Python 3.11, making one can start the garbage collector. If a finalizer then lets that thread
    leave the frame, the new object points at freed memory, and the process dies in
    `PyFrame_GetBack`. No bytecode runs between these calls, so no thread sees the collector off.
    """
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return make_frames()
    try:
        return list(map(methodcaller("__call__"), (gc.disable, make_frames, gc.enable)))[1]
    except BaseException:  # An audit hook has refused.
        gc.enable()
        raise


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
    return [
        thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)
    ]


def around_each_thread(context: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, run each new thread inside `context`, whichever methods its class overrides."""
    thread_class: Any = threading.Thread
    bootstrap = thread_class._bootstrap_inner

    def bootstrap_inside(thread: threading.Thread) -> None:
        with context():
            bootstrap(thread)

    thread_class._bootstrap_inner = bootstrap_inside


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


def forget_multiprocessing_folder() -> None:
    """Let `multiprocessing` make a new folder for its sockets, and not use an inherited one."""
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process()._config.pop("tempdir", None)


_RAISES = ("RERAISE", "RAISE_VARARGS")
#: The context managers that are known to end an exception.
_SUPPRESSING = frozenset(("raises", "suppress", "assertRaises", "assertRaisesRegex"))
_OPENS_BLOCK = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")
_CLOSES_BLOCK = ("POP_BLOCK", "POP_EXCEPT", "END_ASYNC_FOR")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


def may_swallow(frame: FrameType, *, in_handler: bool) -> bool:
    """Say whether the frame can come to the end of an `except` block without raising again.

    With `in_handler` the frame is handling the exception now. Otherwise the exception is about to
    reach it from the function that it is calling. A `with` block is taken to suppress nothing,
    unless the function uses one of `_SUPPRESSING`.
    """
    return _may_swallow(frame.f_code, frame.f_lasti, in_handler)


@lru_cache(maxsize=256)
def _may_swallow(code: CodeType, offset: int, in_handler: bool) -> bool:
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    index_at = {instruction.offset: index for index, instruction in enumerate(instructions)}
    handlers = getattr(bytecode, "exception_entries", None)
    blocks = _open_blocks(instructions, index_at) if handlers is None else {}

    def on_raising(index: int) -> list[int]:
        if handlers is None:
            return [target for target in blocks.get(index, ()) if target is not None][-1:]
        at = instructions[index].offset
        return [index_at[entry.target] for entry in handlers if entry.start <= at < entry.end]

    # `f_lasti` may point into the inline cache that follows an instruction.
    start = max(index for at, index in index_at.items() if at <= offset)
    pending, seen = [start] if in_handler else on_raising(start), set()
    while pending:
        if (index := pending.pop()) in seen or index + 1 > len(instructions):
            continue
        seen.add(index)
        name = instructions[index].opname
        if name == "POP_EXCEPT" and not _raises_next(instructions, index):
            return True
        if name in _RAISES:
            pending += on_raising(index)
        elif name == "WITH_EXCEPT_START":
            if _SUPPRESSING.intersection(code.co_names):
                return True
            pending.append(
                next(
                    i for i in range(index, len(instructions)) if instructions[i].opname in _RAISES
                )
            )
        else:
            pending += _successors(instructions[index], index, index_at)
    return False


def _open_blocks(
    instructions: list[dis.Instruction], index_at: dict[int, int]
) -> dict[int, tuple[int | None, ...]]:
    """Return the stack of blocks at each instruction: Python 3.10 has no table of handlers.

    A block is the index of its handler, or None while that handler runs.
    """
    blocks: dict[int, tuple[int | None, ...]] = {}
    pending: list[tuple[int, tuple[int | None, ...]]] = [(0, ())]
    while pending:
        index, stack = pending.pop()
        if index in blocks or index >= len(instructions):
            continue
        blocks[index], instruction = stack, instructions[index]
        if instruction.opname in _OPENS_BLOCK:
            pending.append((index_at[instruction.argval], (*stack, None)))
            stack = *stack, index_at[instruction.argval]
        elif instruction.opname in _CLOSES_BLOCK:
            stack = stack[:-1]
        if instruction.opname not in _RAISES:
            pending += [
                (following, stack) for following in _successors(instruction, index, index_at)
            ]
    return blocks


def _raises_next(instructions: list[dis.Instruction], index: int) -> bool:
    """The compiler cleans up with POP_EXCEPT and RERAISE when a handler itself raises."""
    return any(
        instruction.opname == "RERAISE" for instruction in instructions[index + 1 : index + 2]
    )


def _successors(instruction: dis.Instruction, index: int, index_at: dict[int, int]) -> list[int]:
    name = instruction.opname
    if name.startswith("RETURN_") and name != "RETURN_GENERATOR":
        return []
    if instruction.opcode not in _JUMPS or name.startswith("SETUP_"):
        return [index + 1]
    unconditional = name.startswith("JUMP") and "_IF_" not in name
    return (
        [index_at[instruction.argval]]
        if unconditional
        else [index_at[instruction.argval], index + 1]
    )


@contextmanager
def replacing(builtin: type, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of a class that is written in C, which `setattr` refuses to do."""
    (attributes,) = gc.get_referents(vars(builtin))
    original = attributes[name]
    try:
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(builtin))
        yield
    finally:
        attributes[name] = original
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(builtin))
