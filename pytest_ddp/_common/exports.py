"""Re-exporting names without importing their modules, which load torch."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazily(package: str) -> tuple[list[str], Callable[[str], Any]]:
    """Return the `__all__` and the `__getattr__` of `package`.

    It exports the names that it imports as `from module import name as name`, under
    `if TYPE_CHECKING:`. So type checkers and the running code read the same list.
    """
    init: Any = sys.modules[package]
    modules = {
        alias.name: str(node.module)
        for node in ast.walk(ast.parse(init.__spec__.loader.get_data(init.__file__)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname == alias.name
    }

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return sorted(modules), find
