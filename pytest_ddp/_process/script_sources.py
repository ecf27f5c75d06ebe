"""Where a script's processes come from: warm servers if that is faithful, else new interpreters.

Warm servers form chains. The first has imported torch, a fork of it the imports with which the
script begins, and a fork of that the libraries which the script was seen to import later. Ranks and
scripts share a server if its imports would have gone the same way for them. Unless a hash seed is
set, each rank has a chain of its own, so that ranks differ in their hash seeds as under torchrun.
"""

import json
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_ddp._common.environment import NODE_NAME, VIRTUAL_GPUS
from pytest_ddp._common.unpatched import os
from pytest_ddp._process.client import ForkServerClient, close_all, spawn_clean_server
from pytest_ddp._process.script_imports import FirstImports, LaterImports, first_imports
from pytest_ddp._protocol.processes import VARIABLES_READ_FILE, ImportMore, ImportsSeen

#: The least number of warm servers that are kept, of those that have imported torch and in all.
#: Each takes as much memory as its own imports.
_KEPT_FIRST, _KEPT = 8, 20
#: The starts of the names that the interpreter and native libraries read as they load, unseen.
_READ_NATIVELY = (
    "ATEN_", "C10_", "CUDA_", "DNNL_", "FSSPEC_", "GLOG_", "GOMP_", "KMP_", "LANG", "LC_", "LD_",
    "MALLOC_", "MKL_", "NPY_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "TMPDIR",
    "TORCH_", "TQDM_", "TZ",
)  # fmt: skip
#: CUDA reads it only when it is first used, which no warm server has done.
_READ_LATER = "CUDA_VISIBLE_DEVICES"
#: These libraries read the rank as they load, so no rank waits for another's server with them.
_READS_THE_RANK = re.compile("lightning|torchmetrics")
_PACKAGE_FOLDER = str(Path(__file__).parents[2])


@dataclass(eq=False)
class _WarmServer:
    """A server, with what it has imported and under which variables."""

    client: ForkServerClient
    #: The server that it is a fork of. One that has none imports only torch.
    parent: "_WarmServer | None"
    statements: list[str]
    rank: int
    environ: Mapping[str, str]

    @cached_property
    def variables_read(self) -> dict[str, int]:
        """Each variable that its imports have asked for, with the last statement that did."""
        self.client.await_ready()
        path = Path(self.client.scratch, VARIABLES_READ_FILE)
        return dict(json.loads(path.read_text())) if path.exists() else {}

    @property
    def problem(self) -> str:
        self.client.await_ready()
        return self.client.fork_problem

    def may_suit(self, rank: int, environ: Mapping[str, str]) -> bool:
        """Say what can be told before it is ready."""
        names = {name for name in {*environ, *self.environ} if _is_read_natively(name)}
        has_seed = environ.get("PYTHONHASHSEED", "").isdecimal()
        has_same_gpus = (VIRTUAL_GPUS in environ) == (VIRTUAL_GPUS in self.environ)
        return (has_seed or rank == self.rank) and has_same_gpus and self.agrees(names, environ)

    def agrees(self, names: Iterable[str], environ: Mapping[str, str]) -> bool:
        return all(environ.get(name) == self.environ.get(name) for name in names)


def _is_read_natively(name: str) -> bool:
    return name.startswith(_READ_NATIVELY) and name != _READ_LATER


class ScriptSources:
    """Starts the processes of scripts, and owns the servers that do so."""

    def __init__(self) -> None:
        #: They start new interpreters. All but the last have been killed.
        self._cold: list[ForkServerClient] = []
        #: The most recently used is last, and each comes before its parent.
        self._warm: list[_WarmServer] = []
        #: By a script's name and its working folder.
        self._later: dict[tuple[str, ...], LaterImports] = {}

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
        search_path = [
            entry for entry in environs[0].get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        first = first_imports(argv, cwd, search_path)
        if may_fork and not first.is_shadowing:
            # A rank takes its node's name only once it is forked.
            environs = [{k: v for k, v in own.items() if k != NODE_NAME} for own in environs]
            servers = self._warm_up(first, self._later_of(argv, cwd), environs, cuda)
            self._close_unused(servers)
            if servers:
                return [(server.client, None) for server in servers]
        if not (self._cold and self._cold[-1].check()):
            self._cold.append(spawn_clean_server(os.environ))
        return [(self._cold[-1], _command("script"))] * len(environs)

    def learn(self, argv: Sequence[str], cwd: str, seen: Iterable[ImportsSeen]) -> None:
        """Take note of what the ranks of a launch have imported."""
        for of_a_rank in seen:
            self._later_of(argv, cwd).learn(of_a_rank)

    def close(self) -> None:
        close_all([server.client for server in self._warm if server.parent])
        close_all([*(server.client for server in self._warm if not server.parent), *self._cold])
        self._warm, self._cold = [], []

    def _later_of(self, argv: Sequence[str], cwd: str) -> LaterImports:
        key = cwd, *argv[: 2 if argv[0] == "-m" else 1]
        if key not in self._later or self._later[key].is_outdated:
            self._later[key] = LaterImports()
        return self._later[key]

    def _warm_up(
        self,
        first: FirstImports,
        later: LaterImports,
        environs: Sequence[Mapping[str, str]],
        cuda: bool,
    ) -> list[_WarmServer]:
        """Return a warm server for each rank, or none if forks of them would not be faithful."""
        for name in filter(_is_read_natively, later.changes):
            if later.changes[name] or not first.has_torch:
                later.keep_before(later.changes[name])
        if not (first.has_torch or later.has_torch):
            return []
        servers = self._servers([None] * len(environs), [], environs, cuda)
        if any(server.problem for server in servers):
            return []
        read = {name for server in servers for name in server.variables_read}
        servers = self._servers(servers, first.statements, environs, cuda)
        read |= {name for server in servers for name in server.variables_read}
        # A server also imports what torch would import later, after the script has set variables.
        early = set() if first.has_torch else later.set_before("torch._dynamo")
        if any(server.problem for server in servers) or read & (first.variables_set | early):
            return []
        while later.statements:
            extended = self._servers(servers, later.statements, environs, cuda)
            if (position := _first_conflict(extended, later.changes)) is None:
                return extended if first.has_torch or later.has_torch else []
            later.keep_before(position)
        return servers if first.has_torch else []

    def _servers(
        self,
        parents: Sequence[_WarmServer | None],
        statements: list[str],
        environs: Sequence[Mapping[str, str]],
        cuda: bool,
    ) -> list[_WarmServer]:
        """Find or start for each rank a server that has gone on from its parent."""
        chosen: list[_WarmServer] = []
        for rank, (parent, environ) in enumerate(zip(parents, environs, strict=True)):
            if parent and not statements:
                chosen.append(parent)
                continue
            alike = (s for s in self._warm if s.parent is parent and s.statements == statements)
            running = [s for s in alike if s.may_suit(rank, environ) and s.client.check()]
            # Once one is seen not to suit, the other ranks start theirs side by side.
            known = [server for server in running if server.client.is_ready]
            if not (known or _READS_THE_RANK.search(" ".join(statements))):
                known = running[:1]
            suiting = (server for server in known if server.agrees(server.variables_read, environ))
            chosen.append(
                next(suiting, None) or self._start(parent, statements, rank, environ, cuda)
            )
        return chosen

    def _start(
        self,
        parent: _WarmServer | None,
        statements: list[str],
        rank: int,
        environ: Mapping[str, str],
        cuda: bool,
    ) -> _WarmServer:
        client = ForkServerClient()
        if parent is None:
            client.spawn_server(_command("warm", "cuda" if cuda else ""), environ, quiet=True)
        else:
            client.scratch = tempfile.mkdtemp(prefix="pytest-ddp-")
            request = ImportMore(statements, client.scratch, cuda)
            client.start_below(parent.client, environ, client.scratch, request)
        self._warm.insert(0, server := _WarmServer(client, parent, statements, rank, environ))
        return server

    def _close_unused(self, in_use: Collection[_WarmServer]) -> None:
        """Make these the most recently used, and close the oldest if there are too many."""
        recent: list[_WarmServer] = []
        while in_use:
            recent += in_use
            in_use = [server.parent for server in in_use if server.parent]
        recent = list(dict.fromkeys(recent))
        older = [server for server in self._warm if server not in recent]
        self._warm = [*older, *recent]
        while older and (
            len(self._warm) > _KEPT or sum(not s.parent for s in self._warm) > _KEPT_FIRST
        ):
            self._warm.remove(server := older.pop(0))
            server.client.close()


def _first_conflict(servers: Iterable[_WarmServer], changes: Mapping[str, int]) -> int | None:
    """Return the position from which the script must make its later imports itself, if any."""
    positions = []
    for server in servers:
        read = server.variables_read
        positions += [at for name, at in changes.items() if read.get(name, -1) >= at]
        positions += [0] * bool(server.problem)
    return min(positions, default=None)


def _command(module: str, *args: str) -> list[str]:
    """Return the command for an interpreter with torchrun's flags, and none of pytest's path."""
    code = (
        "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; import pytest_ddp; "
        f"del sys.path[0]; from pytest_ddp._rank.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-u", "-c", code, _PACKAGE_FOLDER, *args]
