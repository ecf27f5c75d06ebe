"""Reading from a script's source which of its imports can be made for it ahead of time.

That is faithful only for the libraries that it imports before it does anything else. Whatever
cannot be told from the source counts as doing something, and costs only a slower start.
"""

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ddp._common.modules import modules_in

#: Libraries whose import has no effect that a fork would lose or share. These ones import torch.
_WITH_TORCH = frozenset({
    "accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "torch", "torchdata",
    "torchmetrics", "torchvision",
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
        folder = next((one for one in self._folders if _exists(one / parts[0])), None)
        if folder is None:
            return False
        for depth in range(1, len(parts) + 1):
            base = folder.joinpath(*parts[:depth])
            files = [
                one for one in (base / "__init__.py", base.with_suffix(".py")) if one.is_file()
            ]
            if files and not self.read_file(files[0]):
                return False
        return True

    def _read_statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.Import):
            return all(self._read_import(one.name, f"import {one.name}") for one in node.names)
        if isinstance(node, ast.ImportFrom):
            module = node.module or ""
            if node.level or not self._read_import(module, ast.unparse(node)):
                return False
            is_own = any(_exists(one / module.partition(".")[0]) for one in self._folders)
            return not is_own or all(self.read_module(f"{module}.{one.name}") for one in node.names)
        if isinstance(node, ast.FunctionDef):
            return not node.decorator_list and _is_inert(node.args)
        if isinstance(node, ast.Assign):
            return all(isinstance(one, ast.Name) for one in node.targets) and _is_inert(node.value)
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
                getattr(one, "value", None)
                for one in ast.walk(node)
                if isinstance(one, ast.Constant)
            }
            found |= {one.arg for one in ast.walk(node) if isinstance(one, ast.keyword)}
    return {name for name in found if isinstance(name, str)}
