"""This module parses a `ddp_case` marker, and says what it claims of a given release.

Each parser is given the name of the `argument` that it reads, for its `SettingError`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any, Literal

import pytest
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from pytest_ddp._cases.releases.release import OldRelease
from pytest_ddp._config import settings
from pytest_ddp._config.settings import SettingError

MARKER = "ddp_case"
_REQUIRED = ("report", "package", "affected")
_ARGUMENTS = (*_REQUIRED, "fixed", "name", "releases")
_EXAMPLE = 'ddp_case(report="https://...", package="torch", affected="2.13")'
#: A commit in the local part of a version, as in 0.2.0.post3+g1a2b3c4 or 2.13.0a0+git1a2b3c4.
_COMMIT = re.compile(r"\bg(it)?[0-9a-f]{3,}\b")

#: What a declaration says of a release. Of "older" and "newer" ones it claims nothing.
Status = Literal["affected", "fixed", "older", "newer"]


@dataclass(frozen=True)
class VersionRanges:
    """The versions that lie in any of several pip-style ranges."""

    ranges: tuple[SpecifierSet, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.ranges))

    def __contains__(self, version: Version) -> bool:
        return any(each.contains(version, prereleases=True) for each in self.ranges)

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
        return [Version(bound.version.removesuffix(".*")) for each in self.ranges for bound in each]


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
        settings.one_of("each argument", name, _ARGUMENTS)
    if missing := [name for name in _REQUIRED if name not in arguments]:
        raise SettingError(f"it lacks {' and '.join(missing)}; write, for example, {_EXAMPLE}")
    fixed = arguments.get("fixed")
    case = Declaration(
        name=_parse_text("name", arguments["name"], r"\S.*", "one line of text"),
        report=_parse_text(
            "report", arguments["report"], r"https?://\S+", "the report's http(s) link"
        ),
        package=_parse_text(
            "package", arguments["package"], r"\w[\w.-]*", "the name that pip installs"
        ),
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
    return VersionRanges(tuple(_parse_range(argument, each) for each in entries))


def _parse_range(argument: str, value: object) -> SpecifierSet:
    """Parse a pip-style range. A bare "2.13" stands for every 2.13.x."""
    if isinstance(value, str) and value.strip(", ") and "===" not in value:
        try:
            return SpecifierSet(f"=={value}.*" if re.fullmatch(r"[\d.]+", value) else value)
        except InvalidSpecifier:
            pass
    raise SettingError(
        f"{argument} must be a string with a version or a range, such as '2.13' or '>=1.5,<1.6', "
        f"got {value!r}"
    )


def _parse_version(argument: str, value: object) -> Version:
    if isinstance(value, str):
        try:
            return Version(value)
        except InvalidVersion:
            pass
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


def _parse_text(argument: str, value: object, pattern: str, wanted: str) -> str:
    """Return `value` if it matches `pattern`. `wanted` describes the pattern in the error."""
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise SettingError(f"{argument} must be {wanted}, got {value!r}")
    return value


def _default_name(node: Any) -> str:
    """Return the name of the marked file, class or function, without `test_`."""
    name = node.path.stem if isinstance(node, pytest.File) else getattr(node, "originalname", None)
    return str(name or node.name).removeprefix("test_")
