"""How a case names an old release."""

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
    needs = release.needs
    if not isinstance(needs, list | tuple) or not all(isinstance(need, str) for need in needs):
        raise SettingError(f"needs must be a list of strings, such as ['six<2'], got {needs!r}")
    try:
        return sorted({str(Requirement(need)) for need in needs})
    except InvalidRequirement as error:
        raise SettingError(f"needs must hold pip requirements, got {needs!r}: {error}") from None


def shim_sources(release: OldRelease) -> dict[str, dict[str, str]]:
    shims = release.shims
    if not isinstance(shims, Mapping) or not all(
        isinstance(module, str) and re.fullmatch(r"\w+(\.\w+)*", module) for module in shims
    ):
        raise SettingError(f"shims must be a dict from module names to functions, got {shims!r}")
    return {module: _source(shim) for module, shim in shims.items()}


def _source(shim: Shim) -> dict[str, str]:
    """With the function's own file and lines, for tracebacks."""
    try:
        lines, start = inspect.getsourcelines(shim) if inspect.isfunction(shim) else ([""], 0)
    except OSError:
        lines, start = [""], 0
    if not lines[0].lstrip().startswith("def "):
        raise SettingError(f"a shim must be a plain function written with def, got {shim!r}")
    code = shim.__code__
    if borrowed := sorted({*code.co_freevars, *_globals(code)} - vars(builtins).keys()):
        raise SettingError(
            f"the shim {code.co_name} uses {', '.join(borrowed)} from outside itself, but runs "
            "without its file; import or define that inside the function"
        )
    text = "\n" * (start - 1) + textwrap.dedent("".join(lines))
    return {"name": code.co_name, "path": code.co_filename, "text": text}


def _globals(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant)
