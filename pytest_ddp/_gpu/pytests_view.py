"""Letting a rank collect its tests as if it saw the GPUs that pytest's own process sees.

A rank sees only its own GPUs, and none on the CPU. So it lacks a test whose parameters come from
`torch.cuda.is_available()` or `device_count()`. Those two can be answered from `os.environ`, by way
of NVML. The driver reads the real variable, so the rank never gets a GPU that it has not leased.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache, partial

from pytest_ddp._common.environment import VIRTUAL_GPUS, update_environ
from pytest_ddp._common.modules import after_import
from pytest_ddp._common.unpatched import os

_VIEW = "PYTEST_DDP_GPUS_OF_PYTEST"
_NAMES = "CUDA_VISIBLE_DEVICES", VIRTUAL_GPUS


def variable_for(environ: Mapping[str, str]) -> dict[str, str]:
    """Return what makes a rank collect with the GPUs that these variables show."""
    return {_VIEW: json.dumps({name: environ.get(name) for name in _NAMES})}


def is_shown() -> bool:
    """Say whether this rank has that variable. It loses it as CUDA starts."""
    return _VIEW in os.environ


def show() -> Callable[[], None]:
    """Begin, if this rank is to. Return the function that gives it its own view."""
    if not is_shown():
        return lambda: None
    shown = json.loads(os.environ[_VIEW]) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    own = {name: os.environ.get(name) for name in shown} | {_VIEW: None}
    update_environ(shown)
    os.putenv("CUDA_VISIBLE_DEVICES", own["CUDA_VISIBLE_DEVICES"] or "")
    restore = cache(partial(update_environ, own))
    after_import("torch", partial(_before_cuda_starts, restore))
    return restore


def _before_cuda_starts(restore: Callable[[], None]) -> None:
    """As CUDA starts, torch examines each GPU that it has counted."""
    from pytest_ddp._compat.torch import gpus

    gpus.before_initialization(restore)
