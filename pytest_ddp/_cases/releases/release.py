"""This module defines `OldRelease`, by which a case names a release, and checks its fields."""

import builtins
import dis
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import CodeType
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from pytest_ddp._config.settings import SettingError

Shim = Callable[[Any], object]


@dataclass(frozen=True)
class OldRelease:
    """A release of a case's package, which `--ddp-releases` installs and runs the case on.

    `needs` has the requirements that today's environment does not meet; pip adds no others.
    `shims` maps a module's name to a function that is given that module once it is imported,
    in every Python process of the run. A shim is sent as source, so it imports what it uses.
    """

    version: str
    _: KW_ONLY
    needs: Sequence[str] = ()
    shims: Mapping[str, Shim] = field(default_factory=dict)


def requirements(release: OldRelease) -> list[str]:
    """Return a release's `needs`, normalized and sorted, or raise `SettingError`."""
    needs = release.needs
    if not isinstance(needs, list | tuple) or not all(isinstance(need, str) for need in needs):
        raise SettingError(f"needs must be a list of strings, such as ['six<2'], got {needs!r}")
    try:
        return sorted({str(Requirement(need)) for need in needs})
    except InvalidRequirement as error:
        raise SettingError(f"needs must hold pip requirements, got {needs!r}: {error}") from None


def shim_sources(release: OldRelease) -> dict[str, dict[str, str]]:
    """Return the source of a release's shims by module name, or raise `SettingError`."""
    shims = release.shims
    if not isinstance(shims, Mapping) or not all(
        isinstance(module, str) and re.fullmatch(r"\w+(\.\w+)*", module) for module in shims
    ):
        raise SettingError(f"shims must be a dict from module names to functions, got {shims!r}")
    return {module: _shim_source(shim) for module, shim in shims.items()}


def _shim_source(shim: Shim) -> dict[str, str]:
    """Return a shim's name, file and text, for `startup` to compile in another process."""
    try:
        lines, start = inspect.getsourcelines(shim) if inspect.isfunction(shim) else ([""], 0)
    except OSError:
        lines, start = [""], 0
    if not lines[0].lstrip().startswith("def "):
        raise SettingError(f"a shim must be a plain function written with def, got {shim!r}")
    code = shim.__code__
    if outer_names := sorted({*code.co_freevars, *_global_names(code)} - vars(builtins).keys()):
        raise SettingError(
            f"the shim {code.co_name} uses {', '.join(outer_names)} from outside itself, but runs "
            "without its file; import or define that inside the function"
        )
    # Blank lines keep the function at its own line numbers, for tracebacks.
    text = "\n" * (start - 1) + textwrap.dedent("".join(lines))
    return {"name": code.co_name, "path": code.co_filename, "text": text}


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that a function reads, those of nested functions included."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
