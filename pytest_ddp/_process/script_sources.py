"""Where a script's processes come from: warm servers if that is faithful, else new interpreters.

Each rank has a warm server of its own, so that ranks differ in their hash seeds as under torchrun.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_ddp._common.unpatched import os
from pytest_ddp._process import clean_template
from pytest_ddp._process.client import ForkServerClient
from pytest_ddp._process.first_imports import FirstImports, first_imports
from pytest_ddp._protocol.processes import VARIABLES_READ_FILE

#: The least number of warm servers that are kept. Each takes as much memory as its imports.
_KEPT = 8
#: The starts of the names that the interpreter and native libraries read as they load, unseen.
_READ_NATIVELY = (
    "ATEN_", "C10_", "CUDA_", "DNNL_", "FSSPEC_", "GLOG_", "GOMP_", "KMP_", "LANG", "LC_", "LD_",
    "MALLOC_", "MKL_", "NPY_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "TMPDIR",
    "TORCH_", "TQDM_", "TZ",
)  # fmt: skip
#: CUDA reads it only when it is first used, which no warm server has done.
_READ_LATER = "CUDA_VISIBLE_DEVICES"
_PACKAGE_FOLDER = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class _WarmServer:
    """A server, with what it has imported and under which variables."""

    client: ForkServerClient
    rank: int
    statements: list[str]
    environ: Mapping[str, str]

    @property
    def variables_read(self) -> set[str]:
        """The variables that Python code has asked for during the imports. It must be ready."""
        path = Path(self.client.scratch, VARIABLES_READ_FILE)
        return set(json.loads(path.read_text())) if path.exists() else set()

    def suits(self, rank: int, statements: list[str], environ: Mapping[str, str]) -> bool:
        """Say whether the imports would have gone the same way for this process."""
        if (rank, statements) != (self.rank, self.statements):
            return False
        names = {name for name in {*environ, *self.environ} if name.startswith(_READ_NATIVELY)}
        names = (names - {_READ_LATER}) | self.variables_read
        return all(environ.get(name) == self.environ.get(name) for name in names)


class ScriptSources:
    """Starts the processes of scripts, and owns the servers that do so."""

    def __init__(self) -> None:
        self._cold: ForkServerClient | None = None
        #: The most recently used is last.
        self._warm: list[_WarmServer] = []

    def start(
        self,
        argv: Sequence[str],
        environs: Sequence[Mapping[str, str]],
        cwd: str,
        *,
        may_fork: bool,
        cuda: bool,
    ) -> list[tuple[ForkServerClient, list[str] | None]]:
        """Return, for each rank, a server and the command that it should run; None is a fork."""
        search_path = [one for one in environs[0].get("PYTHONPATH", "").split(os.pathsep) if one]
        imports = first_imports(argv, cwd, search_path)
        if may_fork and imports.has_torch and (servers := self._warm_up(imports, environs, cuda)):
            return [(server, None) for server in servers]
        if self._cold is None or not self._cold.check():
            self._close_cold()
            self._cold = clean_template.start(os.environ, forks=False, cuda=False)
        return [(self._cold, _command("rank"))] * len(environs)

    def close(self) -> None:
        for server in self._warm:
            server.client.ask_to_stop()
        while self._warm:
            self._warm.pop().client.close()
        self._close_cold()

    def _close_cold(self) -> None:
        if self._cold is not None:
            self._cold.close()
            self._cold = None

    def _warm_up(
        self, imports: FirstImports, environs: Sequence[Mapping[str, str]], cuda: bool
    ) -> list[ForkServerClient]:
        """Return a warm server for each rank, or none if forks of them would not be faithful."""
        chosen = [self._server(rank, imports, one, cuda) for rank, one in enumerate(environs)]
        while len(self._warm) > max(_KEPT, len(chosen)):
            self._warm.pop(0).client.close()
        for server in chosen:
            server.client.await_ready()
        # A server also imports what torch would import later, after the script has set variables.
        if any(
            one.client.fork_problem or one.variables_read & imports.variables_set for one in chosen
        ):
            return []
        return [server.client for server in chosen]

    def _server(
        self, rank: int, imports: FirstImports, environ: Mapping[str, str], cuda: bool
    ) -> _WarmServer:
        """Find or start a server, and make it the most recently used."""
        for server in self._warm:
            if server.client.check() and server.suits(rank, imports.statements, environ):
                self._warm.remove(server)
                break
        else:
            server = _WarmServer(ForkServerClient(), rank, imports.statements, environ)
            command = _command("warm", "\n".join(imports.statements), "cuda" if cuda else "")
            server.client.spawn_server(command, environ, quiet=True)
        self._warm.append(server)
        return server


def _command(module: str, *args: str) -> list[str]:
    """Return the command for an interpreter with torchrun's flags, and none of pytest's path."""
    code = (
        "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; import pytest_ddp; "
        f"del sys.path[0]; from pytest_ddp._scripts.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-u", "-c", code, _PACKAGE_FOLDER, *args]
