"""Which changes to files call for another run of `watch`."""

import json
import os
import sys
import tempfile
from collections.abc import Generator, Iterable
from contextlib import suppress
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import watchfiles

from pytest_ddp._cli.file_log import Log, Stamp, forget_bytecode, stamp
from pytest_ddp._cli.kept_imports import is_installed, is_users

_SOURCES = (".py", ".ini", ".toml", ".cfg")
_IGNORED_FOLDERS = frozenset({"__pycache__", "node_modules"})
#: Editors' backups, swap files and locks. Vim writes 4913 to try a folder.
_IGNORED_ENDINGS = (".pyc", "~", "#", ".swp", ".swx", "___jb_tmp___", "___jb_old___", "/4913")
#: After so many runs in a row that only their predecessors may have caused, it waits.
_MOST_REPEATS = 2
#: Linked files are polled, and a linked folder may hold a whole data set.
_MOST_LINKED = 1000


class Changes:
    """Watches the project's folders, and tells the user's edits from what the tests write."""

    def __init__(self) -> None:
        self._folders: set[Path] = set()
        self._events: Generator[set[Any]] | None = None
        self._pending: set[str] = set()
        self._read: set[str] = set()
        #: Files elsewhere that the last run read by way of a link in the project, as it found them.
        self._linked: dict[str, Stamp] = {}
        #: What changed during the last run, which was not seen to touch it.
        self._unread: set[str] | None = None
        #: What does so in every run, such as the file that this command's output goes to.
        self._outputs: set[str] = set()
        self._repeats = 0
        self._watch([os.getcwd(), *_editable_installs()])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def poll(self) -> set[str]:
        """Between runs: wait a moment, and return the files that have changed."""
        linked = {path for path, then in self._linked.items() if stamp(path) != then}
        self._linked |= {path: stamp(path) for path in linked}
        if changed := (self._take() - self._outputs) | linked:
            self._repeats = 0
        return changed

    def during(self, log: Log) -> tuple[set[str], set[str]]:
        """After a run: return the changes that it has missed, and those that may be its own.

        What tests write, they write before they read it. So a file that changed after it was read
        was edited, unless the run was seen to write it.
        """
        self._read = {path for path in log.read if is_users(path) and os.path.isfile(path)}
        scratch = os.path.realpath(tempfile.gettempdir()) + os.sep
        modules = (p for p in self._read - log.wrote if p.endswith(".py"))
        self._watch(
            [*log.folders, *(os.path.dirname(p) for p in modules if not p.startswith(scratch))]
        )
        targets = {real for name, real in log.linked.items() if self._is_ours(name)}
        outside = (p for p in (targets & self._read) - log.wrote if not self._is_ours(p))
        self._linked = {path: log.read[path] for path in islice(outside, _MOST_LINKED)}
        changed = self._take()
        read = {p for p in log.read if (p in changed or p.endswith(".py")) and self._is_ours(p)}
        missed = {p for p in read - log.wrote if stamp(p) != log.read[p] and not os.path.isdir(p)}
        edited = {path for path in missed if path.endswith(_SOURCES)}
        for path in edited:
            forget_bytecode(path)
        unread = {path for path in changed - log.wrote - log.read.keys() if os.path.isfile(path)}
        missed |= {path for path in unread if path.endswith(_SOURCES)}
        earlier, self._unread = self._unread, unread - missed
        self._outputs = self._unread if earlier is None else self._unread & earlier
        self._repeats = self._repeats + 1 if missed and not edited else 0
        if self._repeats > _MOST_REPEATS:
            return set(), missed
        return missed, self._unread - (earlier or set())

    def _take(self) -> set[str]:
        assert self._events is not None
        paths, self._pending = self._pending | _paths(next(self._events)), set()
        changed = {path for path in paths if self._matters(path)}
        for path in changed:
            if path.endswith(".py"):
                forget_bytecode(path)
        return changed

    def _is_ours(self, path: str) -> bool:
        return any(folder in Path(path).parents for folder in self._folders)

    def _matters(self, path: str) -> bool:
        if path in self._read:
            return True
        if is_installed(path) or path.endswith(_IGNORED_ENDINGS):
            return False
        below = (Path(path).relative_to(f) for f in self._folders if f in Path(path).parents)
        return any(
            not any(part.startswith(".") or part in _IGNORED_FOLDERS for part in relative.parts)
            for relative in below
        )

    def _watch(self, paths: Iterable[str]) -> None:
        """Watch these folders too. The new watcher starts before the old one ends."""
        tools = os.path.realpath(os.path.dirname(sys.executable)), os.path.realpath(sys.prefix)
        wanted = {os.path.realpath(path) for path in paths} - set(tools)
        if self._events is not None:
            wanted = {path for path in wanted if is_users(path)}
        folders = {path for path in self._folders | set(map(Path, wanted)) if path.is_dir()}
        outermost = {path for path in folders if folders.isdisjoint(path.parents)}
        if outermost == self._folders:
            return
        events = watchfiles.watch(
            *outermost,
            watch_filter=None,
            step=20,
            rust_timeout=40,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        self._pending |= _paths(next(events))
        if self._events is not None:
            self._pending |= _paths(next(self._events))
        self.close()
        self._events, self._folders = events, outermost


def _paths(events: Iterable[tuple[object, str]]) -> set[str]:
    return {path for _, path in events}


def _editable_installs() -> list[str]:
    """Return their folders, since a script or a rank may import one that pytest itself does not."""
    folders = []
    for distribution in distributions():
        with suppress(ValueError, KeyError, TypeError):
            origin = json.loads(distribution.read_text("direct_url.json") or "")
            if origin["dir_info"]["editable"]:
                folders.append(unquote(urlparse(origin["url"]).path))
    return folders
