"""Making a fork of the controller into a template: warm, and known to be safe to fork."""

import ctypes
import gc
import select
import signal
import sys
import threading
from collections.abc import Callable, Collection
from unittest.mock import patch

from pytest_ddp._common import linux
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.stdlib import users_threads

_PROBE_TIMEOUT = 10.0


def lost_threads(earlier: Collection[threading.Thread]) -> str:
    """Say which threads, started since `earlier`, a forked rank would lack."""
    current = threading.current_thread()
    names = [thread.name for thread in users_threads() if thread not in (*earlier, current)]
    if not names:
        return ""
    return f"collection started threads that a fork would lose: {', '.join(names)}"


def stop_openmp_threads() -> None:
    """End OpenMP's threads before a fork, in which it would wait for them for ever."""
    if "torch" in sys.modules and _can_stop_openmp_threads():
        omp_pause_soft = 1
        ctypes.CDLL(None).omp_pause_resource_all(omp_pause_soft)


def _can_stop_openmp_threads() -> bool:
    """The OpenMP that comes with torch 2.6 is too old for it."""
    return hasattr(ctypes.CDLL(None), "omp_pause_resource_all")


def warm_up(prepare: Callable[[], None]) -> str:
    """Load once what every rank would load, and keep those pages shared after the fork.

    Returns what went wrong, or an empty string.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        from pytest_ddp._compat.torch.groups import preload

        # A library that asks for GPUs as it loads would otherwise initialise the driver.
        with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
            preload()
            prepare()
    except Exception as error:
        return f"the template could not load: {error!r}"
    gc.freeze()
    if collecting:
        gc.enable()
    return ""


def probe_fork(*, cuda: bool) -> str:
    """Try tensor work in a fork. Return what went wrong, or an empty string."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            linux.die_with_parent()
            _tensor_work(cuda)
            os.write(writing, b"ok")
        except BaseException as error:
            os.write(writing, str(error).partition("\n")[0].encode(errors="replace")[:300])
        finally:
            os._exit(0)
    os.close(writing)
    poller = select.poll()
    poller.register(reading)
    answer = os.read(reading, 300) if poller.poll(_PROBE_TIMEOUT * 1000) else b"it hung"
    os.close(reading)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    if answer == b"ok":
        return ""
    return f"a trial fork failed: {answer.decode(errors='replace') or 'it crashed'}"


def _tensor_work(cuda: bool) -> None:
    import torch

    # With threads that could not be stopped, a second one shows whether the fork would hang.
    torch.set_num_threads(1 if _can_stop_openmp_threads() else 2)
    if cuda:
        torch.cuda.init()  # It makes no context, so it needs no lease.
    with torch.enable_grad():
        weights = torch.ones(256, 256, device="cpu", requires_grad=True)
        (weights @ weights).exp().sum().backward()
