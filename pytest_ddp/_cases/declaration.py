"""Parsing a `ddp_case` marker with its `OldRelease`s, and saying what it claims of a version.

Each parser is given the name of the `argument` that it reads, for its `SettingError`.
"""

import builtins
import dis
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from importlib import metadata
from types import CodeType
from typing import Any, Literal

import pytest
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from pytest_ddp._config import values
from pytest_ddp._config.values import SettingError

MARKER = "ddp_case"
_REQUIRED = ("report", "package", "affected")
_ARGUMENTS = (*_REQUIRED, "fixed", "name", "releases")
_EXAMPLE = 'ddp_case(report="https://...", package="torch", affected="2.13")'
#: A commit in the local part of a version, as in 0.2.0.post3+g1a2b3c4 or 2.13.0a0+git1a2b3c4.
_COMMIT = re.compile(r"\bg(it)?[0-9a-f]{3,}\b")

#: What a declaration says of a release. Of "older" and "newer" ones it claims nothing.
Status = Literal["affected", "fixed", "older", "newer"]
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


@dataclass(frozen=True)
class VersionRanges:
    """The versions that lie in any of several pip-style ranges."""

    ranges: tuple[SpecifierSet, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.ranges))

    def __contains__(self, version: Version) -> bool:
        return any(span.contains(version, prereleases=True) for span in self.ranges)

    def admits(self, version: Version) -> bool:
        """Like `in`, but 0.3.0.dev0 counts as 0.3.0 unless the ranges name a pre-release.

        To pip that version is neither "<0.3" nor ">=0.3".
        """
        names_prerelease = any(bound.is_prerelease for bound in self._bounds)
        return (version if names_prerelease else _next_releases(version)[-1]) in self

    def starts_after(self, version: Version) -> bool:
        """Return whether `version` is older than every bound that the ranges name."""
        return all(version < bound for bound in self._bounds)

    @property
    def _bounds(self) -> list[Version]:
        return [Version(bound.version.removesuffix(".*")) for span in self.ranges for bound in span]


@dataclass(frozen=True)
class Declaration:
    """The checked arguments of a `ddp_case` marker."""

    name: str
    report: str
    package: str
    affected: VersionRanges
    fixed: Version | None
    releases: tuple[OldRelease, ...]

    def status(self, version: Version) -> Status:
        """Classify a version.

        One that leads up to `fixed`, such as 0.3.0.dev0 or 0.3rc1 for 0.3, has the fix unless
        `affected` includes it. A range that ends with "<0.3" does not. The same goes for any build
        from a branch that is past `affected`, since tools number those from the last tag.
        """
        fixed = self.fixed and Version(self.fixed.public)
        if fixed and version >= fixed:
            return "fixed"
        if version in self.affected:
            return "affected"
        if fixed in _next_releases(version):
            return "fixed"
        if self.affected.starts_after(version):
            return "older"
        is_from_branch = version.is_devrelease or _COMMIT.search(version.local or "")
        return "fixed" if fixed and is_from_branch else "newer"


def _next_releases(version: Version) -> list[Version]:
    """Return what a version leads up to: 1.0rc1 and 1.0 for 1.0rc1.dev2, and 1.0 for 1.0."""
    if not version.is_prerelease:
        return [version]
    published = Version(version.public.partition(".dev")[0])
    return [published, Version(version.base_version)] if published.pre else [published]


def declaration_of(item: pytest.Item) -> Declaration | None:
    """Return the case that `item` belongs to, or None if it has no `ddp_case` marker.

    The markers of the file, the class and the function are merged, and the closest one wins. Only
    the name is not inherited, so each marker starts a case of its own.
    """
    marked = list(item.iter_markers_with_node(MARKER))
    if not marked:
        return None
    arguments: dict[str, Any] = {}
    for node, marker in reversed(marked):
        if marker.args:
            raise SettingError(
                f"it takes keyword arguments only, got {marker.args[0]!r}; write {_EXAMPLE}"
            )
        arguments |= {"name": _default_name(node), **marker.kwargs}
    return _parse_marker(arguments)


def _parse_marker(arguments: Mapping[str, Any]) -> Declaration:
    """Check a marker's merged arguments, and raise `SettingError` at the first bad one."""
    for name in arguments:
        values.one_of("each argument", name, _ARGUMENTS)
    if missing := [name for name in _REQUIRED if name not in arguments]:
        raise SettingError(f"it lacks {' and '.join(missing)}; write, for example, {_EXAMPLE}")
    fixed = arguments.get("fixed")
    case = Declaration(
        name=_parse_text(arguments, "name", r"\S.*", "one line of text"),
        report=_parse_text(arguments, "report", r"https?://\S+", "the report's http(s) link"),
        package=_parse_text(arguments, "package", r"\w[\w.-]*", "the name that pip installs"),
        affected=parse_ranges("affected", arguments["affected"]),
        fixed=None if fixed is None else _parse_version("fixed", fixed),
        releases=_parse_releases(arguments.get("releases", ())),
    )
    if case.fixed is not None and case.fixed in case.affected:
        raise SettingError(
            f"fixed={fixed!r} is among affected={arguments['affected']!r}; "
            f"end the affected range with '<{fixed}'"
        )
    return case


def parse_ranges(argument: str, value: object) -> VersionRanges:
    """Parse one range of versions, or a list of them."""
    entries = value if isinstance(value, list | tuple) and value else [value]
    return VersionRanges(tuple(_parse_range(argument, entry) for entry in entries))


def _parse_range(argument: str, value: object) -> SpecifierSet:
    """Parse a pip-style range. A bare "2.13" stands for every 2.13.x."""
    if isinstance(value, str) and value.strip(", ") and "===" not in value:
        with suppress(InvalidSpecifier):
            return SpecifierSet(f"=={value}.*" if re.fullmatch(r"[\d.]+", value) else value)
    raise SettingError(
        f"{argument} must be a string with a version or a range, such as '2.13' or '>=1.5,<1.6', "
        f"got {value!r}"
    )


def _parse_version(argument: str, value: object) -> Version:
    if isinstance(value, str):
        with suppress(InvalidVersion):
            return Version(value)
    raise SettingError(
        f"{argument} must be a string with one version, such as '1.6', got {value!r}"
    )


@cache
def installed_version(package: str) -> Version | None:
    """Return the version of a package without importing it, or None if it is not installed."""
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None


def _parse_releases(value: object) -> tuple[OldRelease, ...]:
    """Parse `releases`, in which a bare version stands for an `OldRelease`."""
    if not isinstance(value, list | tuple):
        raise SettingError(f"releases must be a list, such as ['1.5.8', '1.6.3'], got {value!r}")
    releases = tuple(r if isinstance(r, OldRelease) else OldRelease(r) for r in value)
    for release in releases:
        _parse_version("each release", release.version)
    return releases


def _parse_text(arguments: Mapping[str, Any], argument: str, pattern: str, wanted: str) -> str:
    """Return an argument if it matches `pattern`. `wanted` describes the pattern in the error."""
    if not isinstance(value := arguments[argument], str) or not re.fullmatch(pattern, value):
        raise SettingError(f"{argument} must be {wanted}, got {value!r}")
    return value


def _default_name(node: Any) -> str:
    """Return the name of the marked file, class or function, without `test_`."""
    name = node.path.stem if isinstance(node, pytest.File) else getattr(node, "originalname", None)
    return str(name or node.name).removeprefix("test_")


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
