"""Finding this machine's GPUs without initialising CUDA in this process."""

import os
import subprocess
import sys
from collections.abc import Mapping

from pytest_ddp._gpu import probe
from pytest_ddp._gpu.placement import Inventory

VISIBLE = "CUDA_VISIBLE_DEVICES"
_PROBE_TIMEOUT = 120.0


def take_inventory(environ: Mapping[str, str]) -> Inventory:
    """What a process with these variables could use."""
    try:
        gpus = list_gpus(environ)
    except subprocess.TimeoutExpired:
        return Inventory(remark=f"the CUDA driver gave no answer in {_PROBE_TIMEOUT:g} s")
    except subprocess.CalledProcessError as error:
        return Inventory(remark=error.stderr.strip().rpartition("\n")[2] or "the driver crashed")
    if not gpus:
        return Inventory(remark=f"{VISIBLE} is {environ[VISIBLE]!r}" if VISIBLE in environ else "")
    import torch.distributed

    if torch.version.cuda is None:
        return Inventory(remark=f"the driver has {len(gpus)}, but this torch is not a CUDA build")
    has_nccl = torch.distributed.is_nccl_available()
    return Inventory(gpus, tuple(torch.cuda.nccl.version()[:3]) if has_nccl else ())


def list_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    entries = [entry.strip() for entry in environ.get(VISIBLE, "").split(",")]
    if all(entry.startswith("MIG-") for entry in entries):
        # A process sees one instance of a GPU at most, however many are listed.
        found = [gpu for entry in entries for gpu in _probe({**environ, VISIBLE: entry})]
        return tuple(dict.fromkeys(found))
    return _probe(environ)


def _probe(environ: Mapping[str, str]) -> tuple[str, ...]:
    command = [sys.executable, "-I", "-S", os.fspath(probe.__file__)]
    run = subprocess.run(
        command, env=environ, capture_output=True, text=True, timeout=_PROBE_TIMEOUT, check=True
    )
    return tuple(run.stdout.split())
