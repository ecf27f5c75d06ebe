"""Which of a script's imports can be made ahead of time, without the script's noticing.

Its source tells which libraries it imports before it does anything else. Its first launch shows
which it imports later, and which variables it has set by then. Whatever cannot be told counts as
noticeable, and costs only a slower start.
"""

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ddp._common.modules import modules_in, parse_file
from pytest_ddp._protocol.processes import LIBRARIES, OUTPUT, WITH_TORCH, ImportsSeen

#: Stands for a variable whose name the source does not show.
_ANY_VARIABLE = "*"
_SETTERS = ("environ.setdefault", "environ.update", "environ.pop", "putenv", "load_dotenv")
#: Fewer modules than this take less time than the server that would import them.
_WORTH_A_SERVER = 20


@dataclass
class FirstImports:
    """What a script, with the project's modules that it imports first, begins with."""

    statements: list[str] = field(default_factory=list)
    has_torch: bool = False
    #: Every quoted word in these files' statements that set environment variables.
    variables_set: set[str] = field(default_factory=set)
    #: The libraries would get a module of the project's, which a warm process has not.
    is_shadowing: bool = False


class LaterImports:
    """What the launches of one script have imported after its first imports."""

    def __init__(self) -> None:
        self._modules: dict[str, int] = {}
        #: For each variable that the script sets, the position of the first module that may follow.
        self._changes: dict[str, int] = {}
        #: The names that its source may set, and the state of those files.
        self._written: set[str] = set()
        self._stamps: dict[str, object] = {}
        self._limit = sys.maxsize

    @property
    def is_outdated(self) -> bool:
        return any(_stamp_of(path) != stamp for path, stamp in self._stamps.items())

    @property
    def statements(self) -> list[str]:
        usable = list(self._modules)[: self._limit]
        return [f"__import__({name!r})" for name in usable if len(usable) >= _WORTH_A_SERVER]

    @property
    def has_torch(self) -> bool:
        return bool(self.statements) and self._modules.get("torch", self._limit) < self._limit

    @property
    def changes(self) -> dict[str, int]:
        """A variable that no launch has set yet may be set first thing, by other arguments."""
        return dict.fromkeys(self._written, 0) | self._changes

    def set_before(self, module: str) -> set[str]:
        position = self._modules.get(module, sys.maxsize)
        return {name for name, at in self.changes.items() if at <= position}

    def learn(self, seen: ImportsSeen) -> None:
        if len(set(seen.modules) - self._modules.keys()) >= _WORTH_A_SERVER:
            for name in seen.modules:
                self._modules.setdefault(name, len(self._modules))
        for name, count in seen.changes.items():
            following = (self._modules.get(module, sys.maxsize) for module in seen.modules[count:])
            position = min(len(self._modules), self._changes.get(name, sys.maxsize), *following)
            self._changes[name] = position
            if name == OUTPUT and self._modules:
                self.keep_before(position)
        for path in (path for path in seen.sources if self._modules and path not in self._stamps):
            self._stamps[path] = _stamp_of(path)
            self._written |= _variables_set_in(parse_file(path) or ast.Module([], []))
        if seen.has_import_hooks or _ANY_VARIABLE in self._written:
            self.keep_before(0)

    def keep_before(self, position: int) -> None:
        """Leave the modules from this position on to the script, for good."""
        self._limit = min(self._limit, position)


def _stamp_of(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


def first_imports(argv: Sequence[str], cwd: str, search_path: Sequence[str]) -> FirstImports:
    """Examine what `python` would run, given these arguments and this PYTHONPATH."""
    is_module = argv[0] == "-m"
    first = Path(cwd) if is_module else Path(argv[0]).resolve().parent
    reader = _Reader([first, *(Path(cwd, folder) for folder in search_path)])
    if not is_module:
        reader.read_file(Path(argv[0]))
    elif reader.read_module(argv[1]):
        reader.read_module(f"{argv[1]}.__main__")
    if modules_in(first) & (LIBRARIES | sys.stdlib_module_names):
        return FirstImports(is_shadowing=True)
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
        if (tree := parse_file(path)) is None:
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
        if top in LIBRARIES:
            self.found.statements.append(statement)
            self.found.has_torch |= top in WITH_TORCH
        return top in LIBRARIES or top in sys.stdlib_module_names


def _exists(base: Path) -> bool:
    """Say whether a module or a package of this name is there. wandb makes a folder that is not."""
    return base.with_suffix(".py").is_file() or any(base.glob("*.py"))


def _is_inert(node: ast.AST) -> bool:
    return not any(isinstance(inner, ast.Call) for inner in ast.walk(node))


def _variables_set_in(tree: ast.AST) -> set[str]:
    found = set()
    for node in ast.walk(tree):
        keys: Sequence[ast.expr | None] = ()
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            keys = [node.slice] if "environ" in ast.unparse(node.value) else ()
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_SETTERS):
            keys = [ast.Constant(own.arg) for own in node.keywords]
            for first in node.args[:1]:
                keys = [*keys, *(first.keys if isinstance(first, ast.Dict) else [first])]
            keys = [None] if ast.unparse(node.func).endswith("dotenv") else keys
        values = (getattr(key, "value", None) for key in keys)
        found |= {value if isinstance(value, str) else _ANY_VARIABLE for value in values}
    return found
