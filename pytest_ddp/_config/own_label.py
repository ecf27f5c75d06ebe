"""Telling a project that uses this plugin from one that has a `ddp` label of its own."""

import re
from collections.abc import Sequence
from types import FunctionType, ModuleType

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config import options
from pytest_ddp._config.keys import FIXTURES_MODULE, IS_RANK
from pytest_ddp._config.project_scan import FIXTURES, any_file_uses_plugin
from pytest_ddp._config.settings import MARKER_ARGUMENTS

MARKER_HELP = (
    f"ddp({', '.join(f'{name}=' for name in MARKER_ARGUMENTS)}): "
    "run the test on several torch.distributed ranks"
)
HEADER = (
    "ddp: this project has a `ddp` marker of its own, so those tests run as usual; "
    "pass --ddp-world-size=2 to run them on ranks"
)
_FIXTURES = (*FIXTURES, "wandb_server")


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
    if any(compat.uses_fixture(item, name, FIXTURES_MODULE) for name in _FIXTURES):
        return True
    has_our_arguments = (one.kwargs.keys() & MARKER_ARGUMENTS for one in item.iter_markers("ddp"))
    return any(has_our_arguments) or item.get_closest_marker("ddp_case") is not None


def _imports_plugin(module: object) -> bool:
    homes = (
        value.__name__ if type(value) is ModuleType else value.__module__
        for value in vars(module).values()
        if type(value) in (ModuleType, FunctionType, type)
    )
    return any(str(home).partition(".")[0] == "pytest_ddp" for home in homes)
