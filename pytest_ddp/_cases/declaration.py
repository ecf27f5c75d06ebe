"""What a `ddp_case` marker says, and what that means for one release."""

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

Status = Literal["affected", "fixed", "older", "newer"]


@dataclass(frozen=True)
class Versions:
    """Those in any of the ranges."""

    ranges: tuple[SpecifierSet, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.ranges))

    def __contains__(self, version: Version) -> bool:
        return any(each.contains(version, prereleases=True) for each in self.ranges)

    def start_after(self, version: Version) -> bool:
        bounds = (bound.version.removesuffix(".*") for each in self.ranges for bound in each)
        return all(version < Version(bound) for bound in bounds)


@dataclass(frozen=True)
class Declaration:
    name: str
    report: str
    package: str
    affected: Versions
    fixed: Version | None
    releases: tuple[OldRelease, ...]

    def status(self, version: Version) -> Status:
        """Of "older" and "newer" releases the declaration claims nothing."""
        if self.fixed is not None and version >= self.fixed:
            return "fixed"
        if version in self.affected:
            return "affected"
        return "older" if self.affected.start_after(version) else "newer"


def declared(item: pytest.Item) -> Declaration | None:
    """The case that `item` belongs to. A closer marker's arguments win."""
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
    return parse(arguments)


def parse(arguments: Mapping[str, Any]) -> Declaration:
    for name in arguments:
        settings.one_of("each argument", name, _ARGUMENTS)
    if missing := [name for name in _REQUIRED if name not in arguments]:
        raise SettingError(f"it lacks {' and '.join(missing)}; write, for example, {_EXAMPLE}")
    fixed = arguments.get("fixed")
    case = Declaration(
        name=_text("name", arguments["name"], r"\S.*", "one line of text"),
        report=_text("report", arguments["report"], r"https?://\S+", "the report's http(s) link"),
        package=_text("package", arguments["package"], r"\w[\w.-]*", "the name that pip installs"),
        affected=versions("affected", arguments["affected"]),
        fixed=None if fixed is None else one_version("fixed", fixed),
        releases=_releases(arguments.get("releases", ())),
    )
    if case.fixed is not None and case.fixed in case.affected:
        raise SettingError(
            f"fixed={fixed!r} is among affected={arguments['affected']!r}; "
            f"end the affected range with '<{fixed}'"
        )
    return case


def versions(source: str, value: object) -> Versions:
    several = value if isinstance(value, list | tuple) and value else [value]
    return Versions(tuple(_range(source, each) for each in several))


def _range(source: str, value: object) -> SpecifierSet:
    """A pip-style range. A bare "2.13" stands for every 2.13.x."""
    if isinstance(value, str) and value.strip(", ") and "===" not in value:
        try:
            return SpecifierSet(f"=={value}.*" if re.fullmatch(r"[\d.]+", value) else value)
        except InvalidSpecifier:
            pass
    raise SettingError(
        f"{source} must be a string with a version or a range, such as '2.13' or '>=1.5,<1.6', "
        f"got {value!r}"
    )


def one_version(source: str, value: object) -> Version:
    if isinstance(value, str):
        try:
            return Version(value)
        except InvalidVersion:
            pass
    raise SettingError(f"{source} must be a string with one version, such as '1.6', got {value!r}")


@cache
def installed(package: str) -> Version | None:
    """Without importing the package."""
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None


def _releases(value: object) -> tuple[OldRelease, ...]:
    if not isinstance(value, list | tuple):
        raise SettingError(f"releases must be a list, such as ['1.5.8', '1.6.3'], got {value!r}")
    releases = tuple(r if isinstance(r, OldRelease) else OldRelease(r) for r in value)
    for release in releases:
        one_version("each release", release.version)
    return releases


def _text(source: str, value: object, pattern: str, wanted: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise SettingError(f"{source} must be {wanted}, got {value!r}")
    return value


def _default_name(node: Any) -> str:
    name = node.path.stem if isinstance(node, pytest.File) else getattr(node, "originalname", None)
    return str(name or node.name).removeprefix("test_")
