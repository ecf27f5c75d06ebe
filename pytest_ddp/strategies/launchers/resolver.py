"""Reading the global rank from a process's variables.

Launchers nest, and a process inherits the variables of the outer ones. So the launchers that
usually sit innermost are asked first, and Slurm, which wraps all others, last.
"""

import os
from collections.abc import Mapping

_MPI_RANKS = (
    "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "JSM_NAMESPACE_RANK",
)  # fmt: skip


def resolve_rank(environ: Mapping[str, str] | None = None) -> int:
    """Return the global rank according to `environ`, or `os.environ`. With no launcher it is 0.

    Raises LookupError where the variables show several nodes but no global rank.
    """
    environ = os.environ if environ is None else environ
    if environ.get("RANK"):
        return _read_number(environ, "RANK")
    for name in _MPI_RANKS:
        if environ.get(name):
            return _read_number(environ, name)
    if environ.get("SLURM_PROCID") and _is_one_of_several_tasks(environ):
        return _read_number(environ, "SLURM_PROCID")
    if _read_number(environ, "NODE_RANK"):
        raise LookupError(
            f"NODE_RANK={environ['NODE_RANK']} gives no global rank without the number of "
            "processes on each earlier node; export RANK"
        )
    return _read_number(environ, "LOCAL_RANK" if environ.get("LOCAL_RANK") else "SLURM_PROCID")


def _is_one_of_several_tasks(environ: Mapping[str, str]) -> bool:
    """Tell whether srun started this process itself, and not a parent that numbers its children."""
    tasks = _read_number(environ, "SLURM_STEP_NUM_TASKS")
    return tasks > 1 and _read_number(environ, "WORLD_SIZE") in (0, tasks)


def _read_number(environ: Mapping[str, str], name: str) -> int:
    """Read a variable as a whole number. One that is unset or empty counts as 0."""
    value = environ.get(name) or "0"
    if not value.isdecimal():
        raise ValueError(f"{name}={value!r} is not a whole number; correct it or unset it")
    return int(value)
