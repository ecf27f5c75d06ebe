"""Finding the files that an earlier session of a test may have left, and that could hide a race.

A rank that reads a file too early finds it all the same, if the last session has left it there.
"""

import hashlib
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._rules.races import changes_files
from pytest_ddp._run.steering import Steering
from pytest_ddp._sandbox.view import FileView, is_below
from pytest_ddp.trace.calls import TEST_SCOPE
from pytest_ddp.trace.events import FileAccessed

_REPLACING = ("create", "replace", "rename")
#: On a module or the like, the paths that its fixtures have made in the ranks.
_MADE_BY_FIXTURES = pytest.StashKey[set[str]]()


def made_by(run: Steering) -> list[str]:
    """Return the outermost paths that the run has made."""
    changes = _first_changes([run])
    return _outermost({path for path, event in changes.items() if not event.existed})


def changed_by(run: Steering) -> list[str]:
    """Return the outermost paths that the run has made, changed or removed."""
    changes = [event for _, event in run.accesses() if changes_files(event)]
    return _outermost({path for event in changes for path in (event.path, event.source) if path})


def hide_what_wide_fixtures_made(
    item: pytest.Item, runs: Sequence[Steering], originals: Path
) -> None:
    """Hide what the ranks' wider fixtures made for an earlier test: repeats set them up too."""
    chain = item.listchain()
    for path, event in _first_changes(runs).items():
        if event.scope != TEST_SCOPE and not event.existed:
            chain[event.scope - 1].stash.setdefault(_MADE_BY_FIXTURES, set()).add(path)
    view = FileView(str(originals))
    made = {path for node in chain for path in node.stash.get(_MADE_BY_FIXTURES, ())}
    for path in _outermost(made):
        with suppress(OSError):  # The repeats then find it.
            view.create()
            view.hide(path)


def remember(item: pytest.Item, runs: Sequence[Steering]) -> None:
    """Note in pytest's cache what the test has made, for later sessions."""
    made = {path for run in runs for path in made_by(run) if _may_be_left(item, path)}
    known = sorted(path for path in made | _remembered(item) if os.path.lexists(path))
    if known and (store := getattr(item.config, "cache", None)):
        store.set(_cache_key(item), known)


def candidates(item: pytest.Item, runs: Sequence[Steering], originals: Path) -> list[list[str]]:
    """Return sets of paths without which to explore the test too, the widest first.

    They were there before the runs, and git does not track them. The test has made them in an
    earlier session, or has now replaced them, or has asked whether they exist, as if to make one.
    """
    users: defaultdict[str, set[int]] = defaultdict(set)
    looked_for, before = set(), FileView(str(originals))
    project = [os.path.realpath(path) for path in (item.config.rootpath, os.getcwd())]
    for rank, event in (pair for run in runs for pair in run.accesses()):
        for path in (event.path, *map(str, Path(event.path).parents)):
            users[path].add(rank)
        is_data = not event.path.endswith(".py") and is_below(event.alias or event.path, project)
        if event.kind == "look" and is_data:
            looked_for.add(event.path)

    @cache
    def is_candidate(path: str) -> bool:
        if len(users[path]) < 2 or not _may_be_left(item, path):
            return False
        was = before.find(path, follow=False).on_disk if os.path.isdir(before.tree) else path
        return os.path.lexists(was) and not _is_tracked(path)

    changes = _first_changes(runs).items()
    own = _remembered(item) | {path for path, event in changes if event.kind in _REPLACING}
    files = {path for path in looked_for if not os.path.isdir(path)}
    sets = (own | looked_for, own | files, own)
    outermost = (tuple(_outermost(set(filter(is_candidate, paths)))) for paths in sets)
    return [list(paths) for paths in dict.fromkeys(outermost) if paths]


def _first_changes(runs: Sequence[Steering]) -> dict[str, FileAccessed]:
    changes: dict[str, FileAccessed] = {}
    accesses = (event for run in runs for _, event in run.accesses())
    for event in sorted(accesses, key=lambda event: event.time):
        if changes_files(event):
            changes.setdefault(event.path, event)
    return changes


def _outermost(paths: set[str]) -> list[str]:
    return sorted(path for path in paths if paths.isdisjoint(map(str, Path(path).parents)))


def _may_be_left(item: pytest.Item, path: str) -> bool:
    """Say whether it outlasts a session, and holds neither the working folder nor the test."""
    needed = (os.path.realpath(own) for own in (item.config.rootpath, os.getcwd(), item.path))
    basetemp = compat.basetemp(item.config)
    is_temporary = basetemp is not None and is_below(path, [str(basetemp)])
    return not is_temporary and not any(is_below(own, [path]) for own in needed)


def _is_tracked(path: str) -> bool:
    """Say whether a new checkout would have it."""
    command = ["git", "--literal-pathspecs", "ls-files", "--", os.path.basename(path)]
    with suppress(OSError, subprocess.TimeoutExpired):
        folder = os.path.dirname(path)
        return bool(subprocess.run(command, cwd=folder, capture_output=True, timeout=30).stdout)
    return False


def _remembered(item: pytest.Item) -> set[str]:
    store = getattr(item.config, "cache", None)
    return set(store.get(_cache_key(item), [])) if store else set()


def _cache_key(item: pytest.Item) -> str:
    return f"ddp/explore/{hashlib.sha256(os.fsencode(item.nodeid)).hexdigest()[:16]}"
