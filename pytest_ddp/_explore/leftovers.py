"""Finding the files that an earlier session of a test may have left, and that could hide a race.

A rank that reads a file too early finds it all the same, if the last session has left it there.
"""

import filecmp
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_ddp._analyze.races import changes_files
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._controller.steering import Steering
from pytest_ddp._observe.events import FileAccessed
from pytest_ddp._sandbox.view import View, is_below


def made_by(run: Steering) -> list[str]:
    """Return the outermost paths that the run has made."""
    changes = _first_changes([run])
    return _outermost({path for path, event in changes.items() if not event.existed})


def changed_by(run: Steering) -> list[str]:
    """Return the outermost paths that the run has made, changed or removed."""
    changes = [event for _, event in run.accesses() if changes_files(event)]
    return _outermost({path for one in changes for path in (one.path, one.source) if path})


def remember(item: pytest.Item, runs: Sequence[Steering]) -> None:
    """Note in pytest's cache what the test has made in the project, for later sessions."""
    made = {path for run in runs for path in made_by(run) if _is_in_project(item, path)}
    if made and (cache := getattr(item.config, "cache", None)):
        known = sorted(path for path in made | _remembered(item) if os.path.lexists(path))
        cache.set(_cache_key(item), known)


def candidates(item: pytest.Item, runs: Sequence[Steering], originals: Path) -> list[list[str]]:
    """Return sets of paths without which to explore the test too, the widest first.

    They were there before the runs. The test has made them in an earlier session, or has now
    written the same bytes over them, or has asked whether they exist, as it would to make them.
    """
    users: defaultdict[str, set[int]] = defaultdict(set)
    looked_for, before = set(), View(str(originals))
    for rank, event in (pair for run in runs for pair in run.accesses()):
        for path in (event.path, *map(str, Path(event.path).parents)):
            users[path].add(rank)
        if event.kind == "look" and not event.path.endswith(".py"):
            looked_for.add(event.path)

    def as_it_was(path: str) -> str:
        return before.find(path, follow=False).on_disk if os.path.isdir(before.tree) else path

    def usable(paths: set[str]) -> list[str]:
        shared = (path for path in paths if len(users[path]) > 1 and _is_in_project(item, path))
        return _outermost({path for path in shared if os.path.lexists(as_it_was(path))})

    rewritten = {
        path
        for path, event in _first_changes(runs).items()
        if event.kind in ("create", "replace", "rename") and _are_equal(as_it_was(path), path)
    }
    own = _remembered(item) | rewritten
    files = {path for path in looked_for if not os.path.isdir(path)}
    sets = (tuple(usable(paths)) for paths in (own | looked_for, own | files, own))
    return [list(paths) for paths in dict.fromkeys(sets) if paths]


def _first_changes(runs: Sequence[Steering]) -> dict[str, FileAccessed]:
    changes: dict[str, FileAccessed] = {}
    for event in sorted((one for run in runs for _, one in run.accesses()), key=lambda e: e.time):
        if changes_files(event):
            changes.setdefault(event.path, event)
    return changes


def _outermost(paths: set[str]) -> list[str]:
    return sorted(path for path in paths if paths.isdisjoint(map(str, Path(path).parents)))


def _is_in_project(item: pytest.Item, path: str) -> bool:
    """Say whether it is in the project or the working folder, and holds neither, nor the test."""
    roots = [os.path.realpath(one) for one in (item.config.rootpath, os.getcwd())]
    if any(is_below(one, [path]) for one in (*roots, os.path.realpath(item.path))):
        return False
    basetemp = compat.basetemp(item.config)
    return is_below(path, roots) and not (basetemp and is_below(path, [str(basetemp)]))


def _are_equal(one: str, other: str) -> bool:
    with suppress(OSError):
        return one != other and filecmp.cmp(one, other, shallow=False)
    return False


def _remembered(item: pytest.Item) -> set[str]:
    cache = getattr(item.config, "cache", None)
    return set(cache.get(_cache_key(item), [])) if cache else set()


def _cache_key(item: pytest.Item) -> str:
    return f"ddp/explore/{hashlib.sha256(os.fsencode(item.nodeid)).hexdigest()[:16]}"
