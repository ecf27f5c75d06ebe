"""Telling a project that uses this plugin from one that has a `ddp` label of its own.

The evidence is in the collected tests, and in the source of the test files that were not collected.
"""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from glob import glob
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config import options
from pytest_ddp._config.keys import FIXTURES_MODULE, IS_RANK
from pytest_ddp._config.settings import MARKER_ARGUMENTS

MARKER_HELP = (
    f"ddp({', '.join(f'{name}=' for name in MARKER_ARGUMENTS)}): "
    "run the test on several torch.distributed ranks"
)
HEADER = (
    "ddp: this project has a `ddp` marker of its own, so those tests run as usual; "
    "pass --ddp-world-size=2 to run them on ranks"
)
FIXTURES = frozenset({"ddp", "ddp_group", "ddp_tmp_path"})
_USE_IN_SOURCE = re.compile(r"pytest_ddp|\bddp_group\b|mark\.ddp\b|[(,]\s{0,99}ddp\s{0,9}[,):]")


def is_projects_own(config: pytest.Config, items: Sequence[pytest.Item]) -> bool:
    """Say whether the project has registered the marker, and shows no sign of meaning ours."""
    lines = [line for line in config.getini("markers") if re.match(r"\s*ddp\s*([:(]|$)", line)]
    own_lines = [line for line in lines if line != MARKER_HELP]
    if not own_lines or IS_RANK in config.stash or options.any_is_set(config):
        return False
    if any(
        re.search("pytest.ddp", line) for line in [*own_lines, *config.getini("required_plugins")]
    ):
        return False
    modules = {getattr(item, "module", None) for item in items} - {None}
    if any(map(_uses_plugin, items)) or any(map(_imports_plugin, modules)):
        return False
    # The answer must not depend on which files were selected, as by `--lf`.
    is_labelled = any(item.get_closest_marker("ddp") for item in items)
    return not (is_labelled and any_file_uses_plugin(config))


def calls_spawn(item: pytest.Item) -> bool:
    """Guess whether a test calls `pytest_ddp.spawn`, so that its ranks can be quick to start."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    return code is not None and "spawn" in code.co_names and _imports_plugin(item.module)  # type: ignore[attr-defined]


def _uses_plugin(item: pytest.Item) -> bool:
    if any(
        compat.uses_fixture(item, name, FIXTURES_MODULE) for name in (*FIXTURES, "wandb_server")
    ):
        return True
    has_our_arguments = (mark.kwargs.keys() & MARKER_ARGUMENTS for mark in item.iter_markers("ddp"))
    return any(has_our_arguments) or item.get_closest_marker("ddp_case") is not None


def _imports_plugin(module: object) -> bool:
    homes = (
        value.__name__ if type(value) is ModuleType else value.__module__
        for value in vars(module).values()
        if type(value) in (ModuleType, FunctionType, type)
    )
    return any(str(home).partition(".")[0] == "pytest_ddp" for home in homes)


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
        for pattern in config.getini("testpaths")
        for top in glob(os.path.join(config.rootpath, pattern))
    ]
    for top in tops or [str(config.rootpath)]:
        for folder, inner, names in os.walk(top):
            is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
            inner[:] = [
                name
                for name in inner
                if not (is_environment or any(fnmatch(name, pattern) for pattern in skipped))
            ]
            yield from (
                Path(folder, name)
                for name in names
                if any(fnmatch(name, pattern) for pattern in patterns)
            )


def _names_plugin(node: ast.AST) -> bool:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return "pytest_ddp" in ast.unparse(node)
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("mark.ddp"):
        return any(keyword.arg in MARKER_ARGUMENTS for keyword in node.keywords)
    return False


def _parametrized_names(nodes: list[ast.AST]) -> set[str]:
    calls = (node for node in nodes if isinstance(node, ast.Call) and node.args)
    names = (
        ast.unparse(call.args[0])
        for call in calls
        if ast.unparse(call.func).endswith("parametrize")
    )
    return {word for text in names for word in re.findall(r"\w+", text)}
