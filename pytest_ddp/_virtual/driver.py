"""What CUDA's driver would know: which GPUs a process sees, and which one each thread uses."""

import itertools
import socket
import threading
from typing import NoReturn

import torch

from pytest_ddp._common.environment import VIRTUAL_GPUS
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import cuda

__tracebackhide__ = True

#: Stands for the CPU wherever the index of a GPU is expected, as in `Tensor.get_device`.
CPU = -1
#: torch raises this for an error of the driver's, since 2.8.
CudaError: type[RuntimeError] = getattr(torch, "AcceleratorError", RuntimeError)
FORKED = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must "
    "use the 'spawn' start method.\nRemedy: start ranks and other processes with 'spawn', or "
    "fork them before any use of CUDA, even is_available(). Keep a loader's workers on the CPU, "
    "and move each batch to the GPU in the training loop; or pass multiprocessing_context='spawn'."
)


class _ThreadState(threading.local):
    """As in CUDA, a new thread starts on GPU 0."""

    device = 0
    #: During a backward pass, the device of its loss. A tensor with no label is likely to be there.
    likely_device = CPU


class _ProcessState:
    """What one process has done with its GPUs."""

    def __init__(self) -> None:
        #: The node's GPUs that it sees, once the driver has started and read the variable.
        self.visible: list[int] | None = None
        #: It is a fork of a process whose driver had started, and so cannot use CUDA.
        self.is_bad_fork = False
        #: The GPU with which it first took part in NCCL, and the last that it selected.
        self.nccl_device: int | None = None
        self.selected_device: int | None = None
        #: For each GPU on which it has put a tensor, how it first did, as in `Label.origin`.
        self.placements: dict[int, str] = {}


thread, process = _ThreadState(), _ProcessState()


def restart() -> None:
    """Make a fork that has become a rank a process that has not used CUDA yet."""
    vars(process).update(vars(_ProcessState()))
    vars(thread).clear()
    cuda.forget_initialization()


def note_fork() -> None:
    process.is_bad_fork = process.visible is not None


def is_in_bad_fork() -> bool:
    return process.is_bad_fork


def visible_gpus() -> list[int]:
    """Apply CUDA_VISIBLE_DEVICES as the driver does: the list ends at its first bad entry."""
    if process.visible is not None:
        return process.visible
    gpus = [str(index) for index in range(int(os.environ.get(VIRTUAL_GPUS) or 0))]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).replace(" ", "").split(",")
    return [int(entry) for entry in itertools.takewhile(gpus.__contains__, wanted)]


def start_driver() -> int:
    """Return the number of GPUs. From now on the variable is not read again, and forks fail."""
    process.visible = visible_gpus()
    return len(process.visible)


def require_gpu(index: int) -> int:
    """Initialise CUDA, and return the index if there is such a GPU."""
    torch.cuda.init()
    return require_ordinal(index)


def require_ordinal(index: int) -> int:
    """Do that as native code does, after which `torch.cuda.is_initialized()` is still false.

    A device mesh selects the GPU of LOCAL_RANK only while it is, and scripts rely on that.
    """
    if not 0 <= index < (count := start_driver()):
        raise CudaError(
            f"CUDA error: invalid device ordinal\nThe code asked for cuda:{index}, and this "
            f"process sees {count} virtual GPU{'s' * (count != 1)} on {socket.gethostname()}.\n"
            "Remedy: choose the GPU by LOCAL_RANK, and not by the global rank. If a node has "
            "more GPUs than that, say so with virtual_gpus= or --ddp-virtual-gpus."
        )
    return index


def current_device() -> int:
    torch.cuda.init()
    return thread.device


def set_device(index: int) -> None:
    if index >= 0:
        thread.device = require_gpu(index)
        if threading.current_thread() is threading.main_thread():
            process.selected_device = index


def exchange_device(index: int) -> int:
    """Select a GPU for a block of code, and return the one to go back to."""
    if index < 0:
        return CPU
    previous, thread.device = current_device(), require_gpu(index)
    return previous


def name_of(index: int) -> str:
    return "cpu" if index == CPU else f"cuda:{index}"


def identity_of(index: int) -> str:
    """Name a GPU alike in all processes. NCCL knows a host by NCCL_HOSTID, if that is set."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return f"GPU {visible_gpus()[index]} of {host}"


class NotImitated(NotImplementedError):
    """The code has used something that only a real GPU has."""

    def __str__(self) -> str:
        return (
            f"pytest-ddp's virtual GPUs cannot imitate {self.args[0]}, so this is no fault of the "
            "code: turn that off for the test, or run it on real GPUs."
        )


def cannot_imitate(what: str) -> NoReturn:
    raise NotImitated(what)
