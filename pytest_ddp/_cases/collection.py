"""After collection, this module checks the regression cases and adds their old releases."""

from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from pytest_ddp._cases.declaration import Declaration, declaration_of, installed_version
from pytest_ddp._cases.releases.release import OldRelease, requirements, shim_sources
from pytest_ddp._config.keys import MISSING_PACKAGE, OPTIONS
from pytest_ddp._config.settings import SettingError


def prepare_cases(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    """Check the declarations, and add the tests for old releases. Return the problems found."""
    # Tests that share a marker share its problem, which is reported once.
    problems: dict[str, str] = {}
    checker = _ConsistencyChecker()
    for item in items:
        try:
            if (case := declaration_of(item)) is not None:
                checker.check(item.path, case)
                _note_unless_installed(item, case.package)
        except SettingError as error:
            problems.setdefault(str(error), f"{item.nodeid}: ddp_case marker: {error}")
    if problems or config.getoption("ddp_release_job"):
        return list(problems.values())
    return _add_releases(config, items)


class _ConsistencyChecker:
    """Checks that, within a file, a name means one case and a pin means one `OldRelease`."""

    def __init__(self) -> None:
        self._cases: dict[tuple[Path, str], Declaration] = {}
        self._releases: dict[tuple[Path, str], OldRelease] = {}

    def check(self, path: Path, case: Declaration) -> None:
        """Raise `SettingError` if a case conflicts with an earlier one, or has a bad release."""
        if self._cases.setdefault((path, case.name), case) != case:
            raise SettingError(
                f"two cases in this file are called {case.name!r}; give each a name="
            )
        for release in case.releases:
            pin = f"{case.package}=={release.version}"
            if (path, pin) not in self._releases:
                # These raise if the release's needs or shims are malformed.
                requirements(release)
                shim_sources(release)
            if self._releases.setdefault((path, pin), release) != release:
                raise SettingError(
                    f"this file names {pin} with different needs or shims; define one OldRelease "
                    "for it, and use that in every marker"
                )


def _note_unless_installed(item: pytest.Item, package: str) -> None:
    if installed_version(package) is None:
        item.stash[MISSING_PACKAGE] = package


def _add_releases(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    """Add a test for each old release, if the options ask for it. Return the problems found.

    With `--ddp-only-release`, the matching releases take the place of all other tests.
    """
    patterns = config.getoption("ddp_only_release")
    if not (patterns or config.stash[OPTIONS].releases):
        return []
    from pytest_ddp._cases.releases.item import release_items

    named = release_items(items)
    for pattern in patterns:
        if not any(fnmatchcase(item.name, pattern) for item in named):
            listed = ", ".join(dict.fromkeys(item.name for item in named)) or "none"
            return [f"--ddp-only-release={pattern} matches no release; the tests name {listed}"]
    if patterns:
        config.hook.pytest_deselected(items=list(items))
        items[:] = [item for item in named if any(fnmatchcase(item.name, p) for p in patterns)]
    else:
        items.extend(named)
    return []
