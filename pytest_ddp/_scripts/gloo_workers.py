"""Letting Gloo's workers release the last collective before a script's interpreter shuts down.

A worker needs the GIL for that, and aborts the process if shutdown begins while it waits for it.
A DDP model keeps the workers alive after `destroy_process_group`.
"""

import sys

from pytest_ddp._common.stacks import is_standard_library
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import stdlib

#: The seconds for which an exit waits for the workers, which a busy machine can starve.
_TIMEOUT = 10.0


def await_gloo_workers() -> None:
    """Wait until the workers are idle, or one is seen to run a callback of the script's.

    Such a callback, like a daemon thread, must lose its work as it would under torchrun.
    """
    if "torch.distributed" not in sys.modules:
        return
    from pytest_ddp._compat.torch.groups import may_be_gloo_worker
    from pytest_ddp._probe import scheduler

    workers = [one for one, name in scheduler.native_threads().items() if may_be_gloo_worker(name)]
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline and not (scheduler.are_idle(workers) or _runs_a_callback()):
        time.sleep(0.001)


def _runs_a_callback() -> bool:
    """Say whether a native thread is in the Python code of the script, or of a library."""
    from pytest_ddp._probe.callers import frames_from

    paths = (
        frame.f_code.co_filename
        for ident, innermost in stdlib.thread_frames().items()
        if stdlib.python_thread(ident) is None
        for frame in frames_from(innermost)
    )
    return any(not is_standard_library(path) for path in paths)
