"""Private parts of `multiprocessing`, and the ways in which Python learns how a child has ended."""

import functools
import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from subprocess import Popen
from typing import Any


def around_each_run(around: Callable[[BaseProcess, Callable[[], None]], None]) -> None:
    """In the process of each `multiprocessing.Process`, let `around` call its `run`."""
    base: Any = BaseProcess
    original = base._bootstrap

    @functools.wraps(original)
    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        process.run = functools.partial(around, process, process.run)
        return original(process, *args, **kwargs)

    base._bootstrap = bootstrap


def before_each_start(notify: Callable[[BaseProcess], None]) -> None:
    """In the parent, call `notify` with each `multiprocessing.Process` that is about to start."""
    original = BaseProcess.start

    @functools.wraps(original)
    def start(process: BaseProcess) -> None:
        notify(process)
        original(process)

    BaseProcess.start = start  # type: ignore[method-assign, assignment]


def target_of(process: Any) -> tuple[object, tuple[object, ...]]:
    """Return the function that a `multiprocessing.Process` runs, if any, and its arguments."""
    return process._target, process._args


def await_children() -> None:
    """Run multiprocessing's exit handler now, which joins its processes. It runs only once."""
    if util := sys.modules.get("multiprocessing.util"):
        util._exit_function()


def after_each_reaping(then: Callable[[int, int], None]) -> None:
    """Call `then` with the id and the exit code of each child that this process collects."""
    waitpid, poll = os.waitpid, Popen.poll

    @functools.wraps(waitpid)
    def wait_and_tell(pid: int, options: int, /) -> tuple[int, int]:
        ended, status = waitpid(pid, options)
        if ended and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            then(ended, os.waitstatus_to_exitcode(status))
        return ended, status

    @functools.wraps(poll)
    def poll_and_tell(process: Any) -> int | None:  # It holds on to the first `os.waitpid`.
        was_running = process.returncode is None
        if (code := poll(process)) is not None and was_running:
            then(process.pid, code)
        return code

    os.waitpid = wait_and_tell
    Popen.poll = poll_and_tell  # type: ignore[method-assign, assignment]
