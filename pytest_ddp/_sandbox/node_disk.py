"""The files of a virtual node: a `FileView` that differs from the other nodes' in two ways.

- Its temporary folder is a real folder of its own, so that native code can use it too. The path of
  another node's leads to its own, and so does a new name in `/tmp`.
- With no shared disk, the first node works on the run's files, and each other node has a private
  view of them. Before the first changes a file, it has the others keep that as it was.

A node also logs each file that it misses while another node has it, to explain a failure by.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from pytest_ddp._common.text import name_ranks
from pytest_ddp._common.unpatched import os
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._sandbox.view import FileView, Place, is_below

_LOG, _MOST_BYTES_LOGGED = "missed", 1 << 18
_TEMPORARY = (
    "Each node has its own temporary folders.\nRemedy: let one rank of each node make it (local "
    "rank 0, and not just rank 0), or put it in a folder that the nodes share."
)
_UNSHARED = (
    "With shared_disk=False each node has its own disk.\nRemedy: let one rank of each node write "
    "it (local rank 0), or let the rank that has it read it and broadcast what it holds."
)
#: A missing file, in other words than those of Python's own error.
_NATIVE_MISS = re.compile(r"No such file or directory(?!: ')|does not exist|unable to open")


class _Miss(NamedTuple):
    """A line of the log: a rank has needed a file that its node lacks, and the `other` has."""

    rank: int
    node: str
    other: str
    path: str
    #: Where the file is on disk once the node has made it.
    own: str
    is_temporary: bool
    #: The rank is making it, so any lack has been no harm.
    is_made: bool

    def is_named_in(self, text: str) -> bool:
        return bool(re.search(rf"[/'\"]{re.escape(os.path.basename(self.path))}(?![\w.-])", text))


def view_of(sandbox: Sandbox) -> FileView:
    """Return the view that a process in this sandbox has."""
    return NodeView(sandbox) if sandbox.node else FileView(sandbox.folder, sandbox.writable)


class NodeView(FileView):
    """One process's handle on its node's files."""

    def __init__(self, sandbox: Sandbox) -> None:
        assert sandbox.node is not None
        node = self._disk = sandbox.node
        own = node.views[node.name]
        super().__init__(own, sandbox.writable, node.private if own != sandbox.folder else ())
        self._sandbox = sandbox
        self._last_logged: _Miss | None = None
        self._any_temporary = re.compile(
            rf"{re.escape(sandbox.temporary)}/({'|'.join(node.views)})(?![^/-])"
        )
        self._others = {
            name: FileView(folder, node.common, node.private)
            for name, folder in node.views.items()
            if name != node.name
        }

    def path_of(self, on_disk: str) -> str:
        path = super().path_of(on_disk)
        if found := self._any_temporary.match(path):
            return self._sandbox.own_temporary + path[found.end() :]
        for root, own in self._disk.roots.items():
            if path.startswith(f"{root}/"):
                rest = path[len(root) :]
                # What is really there, as pytest's folders and perhaps the project are, is shared.
                if _is_absent(f"{root}/{rest.split('/')[1]}"):
                    return own + rest
        return path

    def has_own_names(self, folder: Place) -> bool:
        return folder.path in self._disk.roots or super().has_own_names(folder)

    def names(self, folder: Place) -> list[str]:
        own = self._disk.roots.get(folder.path)
        return list(dict.fromkeys([*super().names(folder), *(os.listdir(own) if own else ())]))

    def by_way_of_tree(self, path: str) -> str:
        path = self.path_of(path)
        if is_below(path, self._private) and not self.is_shared(path):
            for folder in (os.path.dirname(path), path):
                self.open_up(folder)
        return super().by_way_of_tree(path)

    def before_real_change(self, path: str) -> None:
        for other in self._others.values():
            if other.tree != self.tree and not other.is_shared(path):
                with suppress(OSError):
                    other.keep(path)

    def note_need(self, path: str, *, is_listed: bool = False) -> None:
        with suppress(OSError):
            if _is_absent((place := self.find(path)).on_disk):
                self._log_if_elsewhere(place.path)
            elif is_listed:
                folder = self._disk.roots.get(place.path, place.path)
                theirs = {n for _, there in self._elsewhere(folder) for n in os.listdir(there)}
                for name in sorted(theirs.difference(self.names(place)) if theirs else ())[-3:]:
                    if not name.startswith("."):
                        self._log_if_elsewhere(f"{folder}/{name}")

    def note_making(self, path: str) -> None:
        self.note_need(os.path.dirname(path))
        with suppress(OSError):
            if _is_absent((place := self.find(path)).on_disk):
                self._log_if_elsewhere(place.path, is_made=True)

    def _elsewhere(self, path: str) -> Iterator[tuple[str, str]]:
        """Yield each other node that has its own file at this path, and where that is on disk."""
        temporary = self._any_temporary.match(path)
        for name, other in self._others.items():
            if temporary:
                places = [f"{self._sandbox.temporary}/{name}{path[temporary.end() :]}"]
            elif other.tree == self.tree:
                continue
            else:
                is_first = self._disk.views[name] == self._sandbox.folder
                places = [other.tree + path, *[path] * (is_first and not self.is_shared(path))]
            yield from ((name, place) for place in places if os.access(place, os.F_OK))

    def _log_if_elsewhere(self, path: str, *, is_made: bool = False) -> None:
        if not (found := next(self._elsewhere(path), None)):
            return
        own = path if self.is_shared(path) else self.tree + path
        disk, is_temporary = self._disk, bool(self._any_temporary.match(path))
        miss = _Miss(
            disk.rank, disk.name, found[0], self._as_typed(path), own, is_temporary, is_made
        )
        if miss == self._last_logged:  # It may be polling.
            return
        self._last_logged = miss
        log = os.open(
            f"{self._sandbox.folder}/{_LOG}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
        )
        if os.fstat(log).st_size < _MOST_BYTES_LOGGED:
            os.write(log, f"{json.dumps(miss)}\n".encode())
        os.close(log)

    def _as_typed(self, path: str) -> str:
        """Name a temporary file as on a cluster, where its path is the same on each node."""
        roots = ((root, own) for root, own in self._disk.roots.items() if is_below(path, [own]))
        return next((root + path.removeprefix(own) for root, own in roots), path)


def _is_absent(on_disk: str) -> bool:
    try:
        os.lstat(on_disk)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def forget_misses(folder: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{folder}/{_LOG}")


def explain_misses(folder: str, failures: Mapping[int, str]) -> str:
    """Name a file that a node has looked for in vain, and never got, while another had it.

    That is the cause if the text of that rank's failure names the file, and otherwise only may be.
    """
    misses: list[_Miss] = []
    with suppress(FileNotFoundError), open(f"{folder}/{_LOG}", encoding="utf-8") as log:
        misses = [_Miss(*json.loads(line)) for line in log if line.endswith("\n")]
    made = {miss.own for miss in misses if miss.is_made}
    lacking = [miss for miss in misses if miss.own not in made and not os.access(miss.own, os.F_OK)]
    if not lacking:
        return ""
    named = [miss for miss in lacking if miss.is_named_in(failures.get(miss.rank, ""))]
    last = (named or lacking)[-1]
    ranks = sorted({miss.rank for miss in lacking if miss.own == last.own})
    return (
        f"{'The cause is' if named else 'The cause may be'} the layout of the nodes: "
        f"{name_ranks(ranks)} on {last.node} did not find {last.path}, which is on {last.other}. "
        f"{_TEMPORARY if last.is_temporary else _UNSHARED}"
    )


def explain_native_miss(sandbox: Sandbox, failure: str) -> str:
    """Say if a rank's failure is about a file that its node has, but only for Python's calls."""
    view = view_of(sandbox)
    for path in re.findall(r"/[^\s'\"<>:,]+", failure) if _NATIVE_MISS.search(failure) else ():
        for needed in (path, os.path.dirname(path)):
            with suppress(OSError):
                if _is_absent(needed) and not _is_absent(view.find(needed).on_disk):
                    return (
                        f"The cause may be a limit of virtual nodes: this node has {needed}, but "
                        "native code and other programs do not find it by that path.\nRemedy: give "
                        "them a path from tempfile, or one that is relative to the working folder."
                    )
    return ""
