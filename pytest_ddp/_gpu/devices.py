"""This module finds this machine's GPUs without initialising CUDA in this process."""

import subprocess
import sys
from collections.abc import Mapping

from pytest_ddp._common.unpatched import os
from pytest_ddp._gpu import probe
from pytest_ddp._gpu.placement import Inventory

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_PROBE_TIMEOUT = 120.0


def take_inventory(environ: Mapping[str, str]) -> Inventory:
    """Return the GPUs and the NCCL that torch could use in a process with these variables."""
    try:
        gpus = list_gpus(environ)
    except subprocess.TimeoutExpired:
        return Inventory(remark=f"the CUDA driver gave no answer in {_PROBE_TIMEOUT:g} s")
    except subprocess.CalledProcessError as error:
        last_line = error.stderr.strip().rpartition("\n")[2]
        return Inventory(remark=last_line or "the CUDA driver crashed")
    if not gpus:
        visible = environ.get(_VISIBLE_DEVICES)
        return Inventory(remark="" if visible is None else f"{_VISIBLE_DEVICES} is {visible!r}")
    import torch.distributed

    if torch.version.cuda is None:
        return Inventory(
            remark=f"the CUDA driver lists {len(gpus)}, but this torch is not a CUDA build"
        )
    has_nccl = torch.distributed.is_nccl_available()
    return Inventory(gpus, tuple(torch.cuda.nccl.version()[:3]) if has_nccl else ())


def list_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the ids of the GPUs or MIG instances that the driver shows under these variables."""
    entries = [entry.strip() for entry in environ.get(_VISIBLE_DEVICES, "").split(",")]
    if all(entry.startswith("MIG-") for entry in entries):
        # CUDA shows a process at most one MIG instance of a GPU, so each is probed separately.
        found = [
            gpu for entry in entries for gpu in _run_probe({**environ, _VISIBLE_DEVICES: entry})
        ]
        return tuple(dict.fromkeys(found))
    return _run_probe(environ)


def _run_probe(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Run `probe` in a new interpreter, and return the ids that it prints."""
    command = [sys.executable, "-I", "-S", os.fspath(probe.__file__)]
    run = subprocess.run(
        command, env=environ, capture_output=True, text=True, timeout=_PROBE_TIMEOUT, check=True
    )
    return tuple(run.stdout.split())
