"""Recognising that a launcher started this very pytest as one of several."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from pytest_ddp._config.settings import SettingError

#: Slurm numbers its batch, extern and interactive steps from here up. Newer releases print those
#: numbers as signed, so that an interactive step is -6.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Launch:
    """What a launcher has told this process about itself and the others."""

    launcher: str
    rank: int
    size: int
    #: Names this process's node.
    node: str = ""
    #: Where process 0 is; empty if the launcher does not say.
    host: str = ""
    #: 0 if the launcher gives none.
    port: int = 0
    #: Equal in all processes of the launch, and unlike any other's.
    job: str = ""
    #: `host` is Slurm's name for the node.
    is_slurm_name: bool = False
    on_one_node: bool = False
    #: torchrun's own store holds `port`.
    has_store: bool = False


def detect(environ: Mapping[str, str], mode: str, *, at_terminal: bool = False) -> Launch | None:
    """Read the launch from the variables; None for a pytest that is on its own.

    The innermost launcher decides, even if it started just one process.
    """
    if mode == "none":
        return None
    found = _from_variables(environ) if mode == "env" else _innermost(environ)
    # `srun --pty` gives task 0 a shell. The variable alone may be inherited from such a shell.
    in_shell = at_terminal and "SLURM_PTY_PORT" in environ
    if found is None or found.size == 1 or (in_shell and found.launcher == "srun"):
        return None
    if not 0 <= found.rank < found.size:
        raise SettingError(
            f"{found.launcher} gives this process rank {found.rank} of {found.size}; correct its "
            "variables, or pass --ddp-launcher=none"
        )
    if found.on_one_node and not found.has_store:
        return replace(found, host="127.0.0.1", is_slurm_name=False)
    return found


def has_terminal() -> bool:
    """Say whether this process runs at a terminal, wherever its output has been redirected."""
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
        return True
    return os.isatty(1)


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list such as `rack[1-2]n[01-04],login`."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", nodes)
    return re.sub(r"\[([^,\]-]*)[^\]]*\]", r"\1", first[0] if first else "")


def _innermost(environ: Mapping[str, str]) -> Launch | None:
    """Ask the launchers in the order in which they nest, from the inside out."""
    # torchrun's other variables are also in our own ranks, and in scripts that imitate it.
    if "TORCHELASTIC_ERROR_FILE" in environ and "TORCHELASTIC_RUN_ID" in environ:
        # The count of restarts is no part of the job's name, since each node keeps its own.
        job = environ["TORCHELASTIC_RUN_ID"]
        launch = _read(environ, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", job)
        return replace(
            launch,
            node=f"node {environ.get('GROUP_RANK')} ({launch.node})",
            has_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    if "OMPI_COMM_WORLD_RANK" in environ:
        rank, size, local = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        key = environ.get("OMPI_MCA_orte_precondition_transports", "")
        return _read(environ, "mpirun", rank, size, local, environ.get("PMIX_NAMESPACE", "") + key)
    if "MPI_LOCALNRANKS" in environ and "PMI_RANK" in environ:
        launch = _read(environ, "mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "")
        # Hydra names no job, but on one node its processes descend from one proxy.
        return replace(launch, job=_hydra_proxy()) if launch.on_one_node else launch
    return _srun(environ)


def _hydra_proxy() -> str:
    """Return the id of the nearest ancestor that Hydra did not start; empty if none is in sight.

    That need not be the parent, since a wrapper such as `timeout` may stand in between.
    """
    import psutil

    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if "MPI_LOCALNRANKS" not in ancestor.environ():
                return str(ancestor.pid)
    return ""


def _srun(environ: Mapping[str, str]) -> Launch | None:
    """Read a step of srun's. A batch script has SLURM_PROCID too, but no step of several tasks."""
    if "SLURM_STEP_NUM_TASKS" not in environ or _is_special_step(environ):
        return None
    job = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    launch = _read(environ, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", job)
    return replace(
        launch,
        node=environ.get("SLURMD_NODENAME", launch.node),
        host=environ.get("MASTER_ADDR") or first_host(environ.get("SLURM_STEP_NODELIST", "")),
        on_one_node=environ.get("SLURM_STEP_NUM_NODES") == "1",
    )


def _is_special_step(environ: Mapping[str, str]) -> bool:
    """Say whether this is a step that Slurm makes for itself, such as salloc's shell."""
    is_negative = re.fullmatch(r"-\d+", environ.get("SLURM_STEP_ID", "")) is not None
    return is_negative or _number(environ, "SLURM_STEP_ID") >= _SPECIAL_STEPS


def _from_variables(environ: Mapping[str, str]) -> Launch:
    """Read a launch that the user has described by hand, for `--ddp-launcher=env`."""
    if missing := [n for n in ("RANK", "WORLD_SIZE", "MASTER_ADDR") if not environ.get(n)]:
        raise SettingError(
            f"--ddp-launcher=env needs {' and '.join(missing)}; export that, or use auto"
        )
    return _read(environ, "the environment", "RANK", "WORLD_SIZE", "", "")


def _read(
    environ: Mapping[str, str], launcher: str, rank: str, size: str, local_size: str, job: str
) -> Launch:
    """Read a launch, given the names of the variables that hold its rank and its sizes."""
    return Launch(
        launcher,
        _number(environ, rank),
        _number(environ, size) or 1,
        socket.gethostname(),
        environ.get("MASTER_ADDR") or first_host(environ.get("SLURM_JOB_NODELIST", "")),
        _number(environ, "MASTER_PORT"),
        job,
        is_slurm_name=not environ.get("MASTER_ADDR"),
        on_one_node=_number(environ, local_size) == _number(environ, size),
    )


def _number(environ: Mapping[str, str], name: str) -> int:
    value = environ.get(name) or "0"
    if not value.isdecimal():
        raise SettingError(
            f"{name} must be a whole number, got {value!r}; correct it, or pass --ddp-launcher=none"
        )
    return int(value)
