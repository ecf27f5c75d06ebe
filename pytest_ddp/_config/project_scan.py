"""Reading from a project's files whether it uses this plugin, for files that were not collected."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from glob import glob
from pathlib import Path

import pytest

from pytest_ddp._config.settings import MARKER_ARGUMENTS

FIXTURES = frozenset({"ddp", "ddp_group", "ddp_tmp_path"})
_USE_IN_SOURCE = re.compile(r"pytest_ddp|\bddp_group\b|mark\.ddp\b|[(,]\s{0,99}ddp\s{0,9}[,):]")


def source_shows_use(path: Path) -> bool:
    """Guess quickly from one file's text whether it needs ranks. It errs towards yes."""
    with suppress(OSError):
        return bool(_USE_IN_SOURCE.search(path.read_text(errors="ignore")))
    return False


def any_file_uses_plugin(config: pytest.Config) -> bool:
    """Say whether any test file imports the plugin, or uses its fixtures or marker arguments."""
    taken: set[str] = set()
    defined: set[str] = set()
    for path in filter(source_shows_use, _test_files(config)):
        with suppress(OSError, SyntaxError, ValueError):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            if any(map(_names_plugin, nodes)):
                return True
            functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
            defined |= {function.name for function in functions}
            tests = (function for function in functions if function.name.startswith("test"))
            arguments = {argument.arg for test in tests for argument in test.args.args}
            taken |= (arguments & FIXTURES) - _parametrized_names(nodes)
    return bool(taken - defined)


def _test_files(config: pytest.Config) -> Iterator[Path]:
    patterns, skipped = (
        [*config.getini("python_files"), "conftest.py"],
        config.getini("norecursedirs"),
    )
    tops = [
        top
        for one in config.getini("testpaths")
        for top in glob(os.path.join(config.rootpath, one))
    ]
    for top in tops or [str(config.rootpath)]:
        for folder, inner, names in os.walk(top):
            is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
            inner[:] = [
                n for n in inner if not (is_environment or any(fnmatch(n, p) for p in skipped))
            ]
            yield from (Path(folder, n) for n in names if any(fnmatch(n, p) for p in patterns))


def _names_plugin(node: ast.AST) -> bool:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return "pytest_ddp" in ast.unparse(node)
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("mark.ddp"):
        return any(keyword.arg in MARKER_ARGUMENTS for keyword in node.keywords)
    return False


def _parametrized_names(nodes: list[ast.AST]) -> set[str]:
    calls = (node for node in nodes if isinstance(node, ast.Call) and node.args)
    names = (ast.unparse(c.args[0]) for c in calls if ast.unparse(c.func).endswith("parametrize"))
    return {word for text in names for word in re.findall(r"\w+", text)}
