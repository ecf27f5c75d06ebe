"""Where a script's processes come from: warm servers if that is faithful, else new interpreters.

A warm server has made the imports with which the script begins. That is faithful only for the
libraries that it imports before it does anything else. Whatever cannot be told from the source
counts as doing something, and costs only a slower start. Each rank has a warm server of its own, so
that ranks differ in their hash seeds as under torchrun.
"""

import ast
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ddp._common.environment import VIRTUAL_GPUS
from pytest_ddp._common.modules import modules_in
from pytest_ddp._common.unpatched import os
from pytest_ddp._process.client import ForkServerClient, close_all, spawn_clean_server
from pytest_ddp._protocol.processes import VARIABLES_READ_FILE

#: The least number of warm servers that are kept. Each takes as much memory as its imports.
_KEPT = 8
#: The starts of the names that the interpreter and native libraries read as they load, unseen.
_READ_NATIVELY = (
    "ATEN_", "C10_", "CUDA_", "DNNL_", "FSSPEC_", "GLOG_", "GOMP_", "KMP_", "LANG", "LC_", "LD_",
    "MALLOC_", "MKL_", "NPY_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "TMPDIR",
    "TORCH_", "TQDM_", "TZ", VIRTUAL_GPUS,
)  # fmt: skip
#: CUDA reads it only when it is first used, which no warm server has done.
_READ_LATER = "CUDA_VISIBLE_DEVICES"
_PACKAGE_FOLDER = str(Path(__file__).parents[2])
#: Libraries whose import has no effect that a fork would lose or share. These ones import torch.
_WITH_TORCH = frozenset({
    "accelerate", "lightning", "lightning_fabric", "peft", "pytorch_lightning", "torch",
    "torchdata", "torchmetrics", "torchvision",
})  # fmt: skip
_LIBRARIES = _WITH_TORCH | {
    "PIL", "click", "einops", "numpy", "omegaconf", "pandas", "safetensors", "scipy", "tqdm",
    "transformers", "typer", "wandb", "yaml",
}  # fmt: skip


@dataclass
class FirstImports:
    """What a script, with the project's modules that it imports first, begins with."""

    statements: list[str] = field(default_factory=list)
    has_torch: bool = False
    #: Every quoted word in these files' statements that set environment variables.
    variables_set: set[str] = field(default_factory=set)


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
        #: They start new interpreters. All but the last have been killed.
        self._cold: list[ForkServerClient] = []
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
        search_path = [
            entry for entry in environs[0].get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        imports = first_imports(argv, cwd, search_path)
        if may_fork and imports.has_torch and (servers := self._warm_up(imports, environs, cuda)):
            return [(server, None) for server in servers]
        if not (self._cold and self._cold[-1].check()):
            self._cold.append(spawn_clean_server(os.environ))
        return [(self._cold[-1], _command("script"))] * len(environs)

    def close(self) -> None:
        close_all([*(server.client for server in self._warm), *self._cold])
        self._warm, self._cold = [], []

    def _warm_up(
        self, imports: FirstImports, environs: Sequence[Mapping[str, str]], cuda: bool
    ) -> list[ForkServerClient]:
        """Return a warm server for each rank, or none if forks of them would not be faithful."""
        chosen = [
            self._server(rank, imports, environ, cuda) for rank, environ in enumerate(environs)
        ]
        while len(self._warm) > max(_KEPT, len(chosen)):
            self._warm.pop(0).client.close()
        for server in chosen:
            server.client.await_ready()
        # A server also imports what torch would import later, after the script has set variables.
        if any(
            server.client.fork_problem or server.variables_read & imports.variables_set
            for server in chosen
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
        f"del sys.path[0]; from pytest_ddp._rank.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-u", "-c", code, _PACKAGE_FOLDER, *args]


def first_imports(argv: Sequence[str], cwd: str, search_path: Sequence[str]) -> FirstImports:
    """Examine what `python` would run, given these arguments and this PYTHONPATH."""
    is_module = argv[0] == "-m"
    first = Path(cwd) if is_module else Path(argv[0]).resolve().parent
    reader = _Reader([first, *(Path(cwd, folder) for folder in search_path)])
    if not is_module:
        reader.read_file(Path(argv[0]))
    elif reader.read_module(argv[1]):
        reader.read_module(f"{argv[1]}.__main__")
    if modules_in(first) & (_LIBRARIES | sys.stdlib_module_names):
        # The libraries would get the project's module of that name, which a warm process has not.
        return FirstImports(variables_set=reader.found.variables_set)
    return reader.found


class _Reader:
    """Follows imports in the order in which they run. A method returns False where it must stop."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._seen: set[Path] = set()
        self.found = FirstImports()

    def read_file(self, path: Path) -> bool:
        if path in self._seen:
            return True
        self._seen.add(path)
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):
            return False
        self.found.variables_set |= _variables_set_in(tree)
        return all(map(self._read_statement, tree.body))

    def read_module(self, name: str) -> bool:
        """Read a module of the project's, after the packages that hold it."""
        parts = name.split(".")
        folder = next((root for root in self._folders if _exists(root / parts[0])), None)
        if folder is None:
            return False
        for depth in range(1, len(parts) + 1):
            base = folder.joinpath(*parts[:depth])
            files = [
                file for file in (base / "__init__.py", base.with_suffix(".py")) if file.is_file()
            ]
            if files and not self.read_file(files[0]):
                return False
        return True

    def _read_statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.Import):
            return all(
                self._read_import(alias.name, f"import {alias.name}") for alias in node.names
            )
        if isinstance(node, ast.ImportFrom):
            module = node.module or ""
            if node.level or not self._read_import(module, ast.unparse(node)):
                return False
            is_own = any(_exists(root / module.partition(".")[0]) for root in self._folders)
            return not is_own or all(
                self.read_module(f"{module}.{alias.name}") for alias in node.names
            )
        if isinstance(node, ast.FunctionDef):
            return not node.decorator_list and _is_inert(node.args)
        if isinstance(node, ast.Assign):
            return all(isinstance(target, ast.Name) for target in node.targets) and _is_inert(
                node.value
            )
        return isinstance(node, ast.Expr) and _is_inert(node.value)

    def _read_import(self, module: str, statement: str) -> bool:
        top = module.partition(".")[0]
        if any(_exists(folder / top) for folder in self._folders):
            return self.read_module(module)
        if top in _LIBRARIES:
            self.found.statements.append(statement)
            self.found.has_torch |= top in _WITH_TORCH
        return top in _LIBRARIES or top in sys.stdlib_module_names


def _exists(base: Path) -> bool:
    """Say whether a module or a package of this name is there. wandb makes a folder that is not."""
    return base.with_suffix(".py").is_file() or any(base.glob("*.py"))


def _is_inert(node: ast.AST) -> bool:
    return not any(isinstance(inner, ast.Call) for inner in ast.walk(node))


def _variables_set_in(tree: ast.AST) -> set[str]:
    found = set()
    for node in ast.walk(tree):
        is_store = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        is_call = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("environ.setdefault", "environ.update", "environ.pop", "putenv")
        )
        if is_call or (is_store and "environ" in ast.unparse(node)):
            found |= {
                getattr(inner, "value", None)
                for inner in ast.walk(node)
                if isinstance(inner, ast.Constant)
            }
            found |= {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.keyword)}
    return {name for name in found if isinstance(name, str)}
