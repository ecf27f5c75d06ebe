"""A launcher's variables, such as RANK: what they say of this pytest, and who reads them.

`detect` recognises that a launcher has started this very pytest as one of several. `LauncherReads`
notices that collection reads such a variable. What a module computes from one as it is imported
holds for one rank only, so a fork of the process that imported it cannot stand for the other ranks.
"""

import inspect
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from pytest_ddp._common import modules, stacks
from pytest_ddp._common.environment import RANK_VARIABLES, changes_since, without_launcher
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._config.values import SettingError

#: Slurm numbers its batch, extern and interactive steps from here up. Newer releases print those
#: numbers as signed, so that an interactive step is -6.
_SPECIAL_STEPS = 0xFFFFFFF0
_ALL = "the whole environment"
#: Libraries that go through the whole environment as they load, and keep no rank from it.
_RANK_BLIND = frozenset({
    "accelerate", "coverage", "dask", "datasets", "fsspec", "git", "httpx", "huggingface_hub",
    "hypothesis", "joblib", "matplotlib", "numpy", "requests", "sentry_sdk", "torch", "tqdm",
    "transformers", "wandb",
})  # fmt: skip
#: Libraries that are known to read a variable as they load, only to decide which rank may log.
_KNOWN_READERS = {"lightning": "RANK", "lightning_fabric": "RANK", "torchmetrics": "LOCAL_RANK"}
#: `torch.cuda.is_available()` reads the first, and `device_count()` the second.
_GPU_VARIABLES = ("PYTORCH_NVML_BASED_CUDA_CHECK", "CUDA_VISIBLE_DEVICES")
_QUOTED_VARIABLE = re.compile(f"""["']({"|".join(sorted(RANK_VARIABLES))})["']""")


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
    # torchrun's other variables are also in a test's ranks, and in programs that imitate it.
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
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR") if not environ.get(name)]:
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


@dataclass(frozen=True)
class Read:
    """One reader's look at one variable."""

    #: The user's file and line, or a library's name.
    reader: str
    variable: str


class LauncherReads:
    """Watches `os.environ`, which `os.getenv` and `os.path.expandvars` also go through."""

    def __init__(self) -> None:
        self.reads: list[Read] = []
        #: Whether anything may have asked which GPUs there are.
        self.has_counted_gpus = False
        #: Called at each new read.
        self.on_read: Callable[[], None] = lambda: None
        #: Once the watch is over: the earlier value of each variable that changed during it.
        self.changed_variables: dict[str, str | None] = {}
        #: What `modules.apply_seeds` needs, for another process to repeat the imports' draws.
        self.seeds = modules.seeds_before_imports()
        self._before = dict(os.environ)
        names = self._before.keys() - without_launcher(os.environ).keys()
        #: What an outer launcher has set here. A rank lacks that, so it differs as well.
        self.leftovers = {name: self._before[name] for name in names}
        self._watched = RANK_VARIABLES | names
        self._mappings = [
            mapping
            for mapping in (os.environ, getattr(os, "environb", None))
            if mapping is not None
        ]
        self._plain_class = type(os.environ)
        self._blind_copiers: set[CodeType] = set()

    @property
    def may_change_marks(self) -> bool:
        """Whether a rank may skip other tests than this process, or expect others to fail."""
        return any(read.reader not in _KNOWN_READERS for read in self.reads)

    def describe(self) -> str:
        """Say who read what, as in `conftest.py:3 read RANK; lightning read RANK, LOCAL_RANK`."""
        by_reader: dict[str, list[str]] = {}
        for read in sorted(self.reads, key=lambda read: read.reader in _KNOWN_READERS):
            by_reader.setdefault(read.reader, []).append(read.variable)
        parts = [f"{who} read {abbreviate_list(names)}" for who, names in by_reader.items()]
        return "; ".join(parts[:4]) + (f"; and {len(parts) - 4} more" if parts[4:] else "")

    def start(self) -> None:
        """Begin to watch, and note what was probably read before."""
        self._note_earlier_imports()
        plain: Any = self._plain_class
        reads = self

        class WatchedEnviron(plain):  # type: ignore[misc]
            """The same mapping, but it tells of each look."""

            def __getitem__(self, key: Any) -> Any:
                if isinstance(key, str | bytes) and os.fsdecode(key) in reads._watched:
                    reads._note(os.fsdecode(key))
                reads.has_counted_gpus |= key in _GPU_VARIABLES
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[Any]:
                reads._note(_ALL)
                return super().__iter__()  # type: ignore[no-any-return]

        # The objects stay the same, since many modules have bound them already.
        for mapping in self._mappings:
            if type(mapping) is not dict:
                mapping.__class__ = WatchedEnviron

    def stop(self) -> None:
        """Stop watching. It may be called more than once."""
        if not self._mappings:
            return
        while self._mappings:
            if type(mapping := self._mappings.pop()) is not dict:
                mapping.__class__ = self._plain_class
        if self.reads:
            now, before = without_launcher(os.environ), without_launcher(self._before)
            self.changed_variables = changes_since(now, to=before)
            self.seeds |= modules.seeds_after_imports()

    def _note(self, variable: str) -> None:
        frame = _first_outside_standard_library(inspect.currentframe())
        if frame is None or stacks.is_harness(frame.f_code.co_filename):
            return
        library = str(frame.f_globals.get("__name__")).partition(".")[0]
        if variable == _ALL and library in _RANK_BLIND:
            self._blind_copiers.add(frame.f_code)
        if frame.f_code in self._blind_copiers:  # Copying looks each variable up by name, too.
            return
        if asker := _project_frame_in_same_import(frame):
            place = f"{os.path.basename(asker.f_code.co_filename)}:{asker.f_lineno}"
            self._add(Read(place, variable))
        elif not library.startswith(("pytest_", "xdist", "execnet")):
            self._add(Read(library, variable))

    def _add(self, read: Read) -> None:
        if read not in self.reads and Read(read.reader, _ALL) not in self.reads:
            self.reads.append(read)
            self.on_read()

    def _note_earlier_imports(self) -> None:
        """Count the modules that a plugin, or a program that calls `pytest.main`, has imported."""
        for name, module in list(sys.modules.items()):
            if name in _KNOWN_READERS:
                self._add(Read(name, _KNOWN_READERS[name]))
            path = vars(module).get("__file__") if inspect.ismodule(module) else None
            if isinstance(path, str) and path.endswith(".py") and stacks.is_users(path):
                with suppress(OSError):
                    for variable in _QUOTED_VARIABLE.findall(Path(path).read_text(errors="ignore")):
                        self._add(Read(os.path.basename(path), variable))


def _first_outside_standard_library(frame: FrameType | None) -> FrameType | None:
    """Return the frame of the code that wanted the variable."""
    while frame is not None and (
        frame.f_code.co_filename == __file__
        or frame.f_code.co_filename.startswith("<frozen ")
        or stacks.is_standard_library(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return frame


def _project_frame_in_same_import(frame: FrameType | None) -> FrameType | None:
    """Return the project's frame that led to this one, unless it only imported or ran pytest."""
    while frame is not None and not stacks.is_users(path := frame.f_code.co_filename):
        if path.startswith("<frozen importlib") or stacks.is_pytests(path):
            return None
        frame = frame.f_back
    return frame
