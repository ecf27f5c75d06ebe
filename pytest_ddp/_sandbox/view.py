"""A private, copy-on-write view of the file system, which the processes of one run share.

The view is a tree below a folder of the plugin's: what the run has made of `/a/b` is at
`TREE/a/b`. Real files are only ever read, so a kill at any instant leaves them as they were.
Besides the run's own files and folders, the tree holds three kinds of symbolic link:

- A *stand-in* points at a real file or folder that the run has not changed. Renaming a real folder
  only moves its stand-in, and so copies nothing.
- A folder's *fallback* points at the real folder that has all the names which the tree lacks.
- A *tombstone* hides one of those names.

Native code and other programs know nothing of the last two. So around the working folder, from
which their relative paths start, each folder gets a stand-in for every name in place of a fallback.
"""

import errno
import fcntl
import getpass
import shutil
import stat
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Literal, NamedTuple

from pytest_ddp._common.unpatched import os

#: A stand-in's target begins with this, which changes nothing for the kernel.
_STAND_IN = "/./."
_FALLBACK, _TOMBSTONE = ".pytest-ddp-fallback", ".pytest-ddp-deleted"
#: A larger folder keeps its fallback, since a link for each name would take seconds in each run.
MOST_STAND_INS = 10_000
#: How much of the working folder is copied for a child process, which may write to any of it.
_FILES_FOR_CHILDREN, _BYTES_FOR_CHILDREN = 1_000, 16 << 20
#: The most that is copied to remember one file or folder as it was.
MOST_BYTES_KEPT = 256 << 20
_MOST_LINKS = 40

#: What an operation needs of a file that is there: its contents, only its name, or its absence.
Need = Literal["contents", "name", "absence"]


class Place(NamedTuple):
    """A path as the run knows it, with links resolved, and where the kernel finds it."""

    path: str
    on_disk: str


def is_below(path: str, folders: Iterable[str]) -> bool:
    """Say whether the path is one of these folders, or inside one."""
    return f"{path}/".startswith(tuple(f"{folder.rstrip('/')}/" for folder in folders))


def is_bookkeeping(node: str) -> bool:
    """Say whether this path in a tree is a stand-in, a fallback or a tombstone."""
    target = _target(node)
    return target.startswith(_STAND_IN) or target == _TOMBSTONE or node.endswith(_FALLBACK)


class FileView:
    """One process's handle on a view. The `shared` folders are used as they really are.

    That does not hold for the `private` folders inside those.
    """

    def __init__(
        self, folder: str, shared: Iterable[str] = (), private: Iterable[str] = ()
    ) -> None:
        self._private = tuple(private)
        self._folder, self.tree = folder, f"{folder}/files"
        self._shared = tuple(f"{path}/" for path in shared)
        self._working_folders: set[str] = set()
        self._fills_above = True
        self._thread = threading.local()

    def create(self) -> None:
        """Make the tree, unless it is there. A new one shows the file system as it is."""
        os.makedirs(self.tree, exist_ok=True)
        with self._locked():
            if not os.listdir(self.tree):
                os.symlink("/", f"{self.tree}/{_FALLBACK}")

    def is_shared(self, path: str) -> bool:
        shared = self._shared
        for folder in self._private:
            if is_below(path, [folder]):
                shared = tuple(inner for inner in shared if inner.startswith(f"{folder}/"))
        return f"{path}/".startswith(shared)

    def before_real_change(self, path: str) -> None:
        """Hear that a shared path is about to change. Only a node has a use for it."""

    def note_need(self, path: str, *, is_listed: bool = False) -> None:
        """Hear that the run needs a file or a folder. Only a node has a use for it."""

    def note_making(self, path: str) -> None:
        """Hear that the run makes or changes a file or a folder. Only a node has a use for it."""

    def has_own_names(self, folder: Place) -> bool:
        """Say whether only `names` can list this folder."""
        return self._holds(folder.on_disk)

    def path_of(self, on_disk: str) -> str:
        """Return the name by which the run knows a path, which may be in the tree."""
        return on_disk[len(self.tree) :] or "/" if self._holds(on_disk) else on_disk

    def find(self, path: str, *, follow: bool = True) -> Place:
        """Find an absolute path, to read it. `follow` is for a link at its end."""
        with self._locked(fcntl.LOCK_SH):
            return self._resolve(path, follow)

    def names(self, folder: Place) -> list[str]:
        """List a folder."""
        with self._locked(fcntl.LOCK_SH):
            names = os.listdir(folder.on_disk)
            if not self._holds(folder.on_disk):
                return list(names)
            hidden = {name for name in names if _target(f"{folder.on_disk}/{name}") == _TOMBSTONE}
            if fallback := _fallback_of(folder.on_disk):
                with suppress(FileNotFoundError):
                    names += os.listdir(fallback)
            return [name for name in dict.fromkeys(names) if name not in {*hidden, _FALLBACK}]

    @contextmanager
    def changing(self, path: str, need: Need, *, follow: bool = True) -> Iterator[str]:
        """Yield a path on disk at which the block may make or change this file or folder."""
        with self._locked():
            place = self._resolve(path, follow)
            mode = _mode(place.on_disk)
            if not (self.is_shared(place.path) or (mode and _is_special(mode))):
                if mode and need == "absence" and not stat.S_ISDIR(mode):
                    raise _error(errno.EEXIST)
                with self._node(place) as node:
                    if mode:
                        self._copy_in(place, with_contents=need == "contents")
                    else:
                        _discard(node)
                    yield node
                return
        if not mode or (stat.S_ISREG(mode) and need != "absence"):
            self.before_real_change(place.path)
        yield place.on_disk  # Without the lock, since opening a pipe waits for its other end.

    def remove(self, place: Place, *, is_folder: bool) -> None:
        """Delete a file, or an empty folder."""
        with self._locked():
            place = self._resolve(place.path, follow=False)
            self._require_removable(place, is_folder)
            with self._node(place) as node:
                _discard(node)

    def rename(self, source: Place, target: Place) -> None:
        """Do what `os.replace` does."""
        with self._locked():
            source, target = (self._resolve(end.path, follow=False) for end in (source, target))
            is_folder = stat.S_ISDIR(os.lstat(source.on_disk).st_mode)
            if source.path == target.path:
                return
            if is_below(target.path, [source.path]):
                raise _error(errno.EINVAL)
            if _mode(target.on_disk):
                self._require_removable(target, is_folder)
            with self._node(source) as old, self._node(target) as new:
                if self.is_shared(target.path):  # A stand-in means nothing there.
                    self._copy_all_in(source)
                elif not _mode(old):
                    os.symlink(_STAND_IN + source.on_disk, old)
                if is_folder:
                    _discard(new)
                _move(old, new)

    def open_up(self, path: str) -> str:
        """Return a folder's path on disk, from which native code finds what the run would."""
        with self._locked():
            place = self._resolve(path, follow=True)
            if self.is_shared(place.path) or not stat.S_ISDIR(_mode(place.on_disk)):
                return place.on_disk
            self._working_folders.add(place.path)
            node = self._make_folders(place.path)
            for folder, _, _ in os.walk(node):
                self._fill(folder)
            return node

    def by_way_of_tree(self, path: str) -> str:
        """Return the tree's path for one below a working folder, and any other as it is."""
        is_near = is_below(path, self._working_folders - {"/"}) and not self.is_shared(path)
        return self.tree + path if is_near else path

    def copy_small_files(self, path: str) -> None:
        """Copy the top of a folder into the tree, so that another program can change it there."""
        with self._locked():
            files_left, bytes_left = _FILES_FOR_CHILDREN, _BYTES_FOR_CHILDREN
            folders = deque([self._resolve(path, follow=True).path])
            while folders and not self.is_shared(folder := folders.popleft()):
                with suppress(PermissionError, FileNotFoundError):
                    names = self.names(self._resolve(folder, follow=True))
                    if (files_left := files_left - len(names)) < 0:
                        return
                    node = self._make_folders(folder)
                    for name in (
                        name for name in names if not name.startswith((".", "__pycache__"))
                    ):
                        place = Place(f"{folder.rstrip('/')}/{name}", self._entry(node, name))
                        status = os.lstat(place.on_disk)
                        if stat.S_ISDIR(status.st_mode) and not self.is_shared(place.path):
                            folders.append(place.path)
                        elif stat.S_ISREG(status.st_mode) and status.st_size <= bytes_left:
                            bytes_left -= status.st_size
                            self._copy_in(place)

    def keep(self, path: str) -> None:
        """Hold a path in the view as it is now, before a run outside the view changes it."""
        with self._locked():
            place = self._resolve(path, follow=False)
            if _mode(place.on_disk):
                if _size(path) <= MOST_BYTES_KEPT:
                    self._copy_all_in(place)
            elif place.on_disk == path and stat.S_ISDIR(_mode(os.path.dirname(path))):
                folder = self._make_folders(os.path.dirname(path))
                os.symlink(_TOMBSTONE, f"{folder}/{os.path.basename(path)}")

    def keep_for_child(self, path: str) -> None:
        """Hold the names and the small files at the top of a folder, which a child may change."""
        self._working_folders, self._fills_above = {path}, False
        self.copy_small_files(path)

    def hide(self, path: str) -> None:
        """Take a file, or a folder with all that it holds, out of the view."""
        with self._locked():
            if _mode((place := self._resolve(path, follow=False)).on_disk):
                with self._node(place) as node:
                    _discard(node)

    @contextmanager
    def _locked(self, how: int = fcntl.LOCK_EX) -> Iterator[None]:
        """Keep other threads and processes from seeing a change that is half made."""
        if getattr(self._thread, "has_lock", False):
            yield
            return
        lock = os.open(f"{self._folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, how)
            self._thread.has_lock = True
            yield
        finally:
            self._thread.has_lock = False
            fcntl.flock(lock, fcntl.LOCK_UN)  # A fork may have a copy of the descriptor.
            os.close(lock)

    def _holds(self, on_disk: str) -> bool:
        return f"{on_disk}/".startswith(f"{self.tree}/")

    def _resolve(self, path: str, follow: bool) -> Place:
        """Walk the path name by name, as the kernel does, since any link may lead into the view."""
        root = Place("", "/" if self.is_shared("") else self.tree)
        names, walked, links = _names_in(self.path_of(path)), [root], 0
        while names:
            if (name := names.pop()) == "..":
                del walked[max(1, len(walked) - 1) :]
                continue
            whole = f"{walked[-1].path}/{name}"
            on_disk = whole if self.is_shared(whole) else self._entry(walked[-1].on_disk, name)
            if whole in self._private:  # The way to it may have led through a shared folder.
                on_disk = reduce(self._entry, reversed(_names_in(whole)), self.tree)
            if not ((names or follow) and (target := _target(on_disk))):
                walked.append(Place(whole, on_disk))
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise _error(errno.ELOOP)
            if target.startswith("/"):
                del walked[1:]
            names += _names_in(self.path_of(target))
        return Place(walked[-1].path or "/", walked[-1].on_disk)

    def _entry(self, folder: str, name: str) -> str:
        """Return where a name in a folder is on disk."""
        entry = f"{folder}/{name}"
        if not self._holds(folder):
            return entry
        if (target := _target(entry)) == _TOMBSTONE:
            return f"{self._folder}/{_TOMBSTONE}"
        if target.startswith(_STAND_IN):
            return target.removeprefix(_STAND_IN)
        fallback = "" if target or _mode(entry) else _fallback_of(folder)
        return f"{fallback.rstrip('/')}/{name}" if fallback else entry

    @contextmanager
    def _node(self, place: Place) -> Iterator[str]:
        """Yield the place's path in the tree. If the block leaves nothing there, it is deleted."""
        if self.is_shared(place.path):
            yield place.on_disk
            return
        parent, name = os.path.split(place.path)
        folder = self._make_folders(parent)
        node = f"{folder}/{name}".rstrip("/")
        is_deleted = not _mode(place.on_disk)
        try:
            yield node
            is_deleted = True
        finally:
            fallback = _fallback_of(folder)
            if is_deleted and fallback and not _mode(node) and _mode(f"{fallback}/{name}"):
                os.symlink(_TOMBSTONE, node)

    def _make_folders(self, path: str) -> str:
        """Give a folder, and each above it, a folder of its own in the tree. Return that."""
        node = self.tree
        self._fill(node)
        for name in reversed(_names_in(path)):
            on_disk, node = self._entry(node, name), f"{node}/{name}"
            if not stat.S_ISDIR(os.stat(on_disk).st_mode):
                raise _error(errno.ENOTDIR)
            if on_disk != node:
                _discard(node)
                os.mkdir(node)
                os.symlink(on_disk, f"{node}/{_FALLBACK}")
            self._fill(node)
        return node

    def _fill(self, node: str) -> None:
        """Replace the fallback by stand-ins, in a folder above or below a working folder."""
        path, working = self.path_of(node), self._working_folders
        is_above = self._fills_above and any(is_below(cwd, [path]) for cwd in working)
        if (is_above or is_below(path, working)) and (fallback := _fallback_of(node)):
            with suppress(PermissionError, FileNotFoundError):
                if len(names := os.listdir(fallback)) <= MOST_STAND_INS:
                    for name in set(names).difference(os.listdir(node)):
                        os.symlink(f"{_STAND_IN}{fallback.rstrip('/')}/{name}", f"{node}/{name}")
                    _drop_fallback(node)

    def _copy_in(self, place: Place, *, with_contents: bool = True) -> None:
        """Give the run its own copy of a file or a link, or its own folder of a folder's names."""
        if stat.S_ISDIR(mode := _mode(place.on_disk)):
            self._make_folders(place.path)
        elif not self._holds(place.on_disk):
            parent, name = os.path.split(place.path)
            node, copy = f"{self._make_folders(parent)}/{name}", f"{self._folder}/copy"
            _discard(copy)
            if _is_special(mode):
                os.symlink(_STAND_IN + place.on_disk, copy)
            elif with_contents or stat.S_ISLNK(mode):
                shutil.copy2(place.on_disk, copy, follow_symlinks=False)
            else:
                os.close(os.open(copy, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode)))
            os.replace(copy, node)

    def _copy_all_in(self, place: Place) -> None:
        """Copy a file, or a folder with all that it holds, so that it needs nothing real."""
        if self.is_shared(place.path):
            return
        self._copy_in(place)
        if stat.S_ISDIR(_mode(node := self.tree + place.path)):
            for name in self.names(Place(place.path, node)):
                self._copy_all_in(Place(f"{place.path}/{name}", self._entry(node, name)))
            _drop_fallback(node)

    def _require_removable(self, place: Place, is_folder: bool) -> None:
        if stat.S_ISDIR(os.lstat(place.on_disk).st_mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.names(place):
            raise _error(errno.ENOTEMPTY)


def _names_in(path: str) -> list[str]:
    """Return the names in a path, the last first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _target(link: str) -> str:
    """Return what a link points at; nothing if it is no link."""
    try:
        return str(os.readlink(link))
    except OSError:
        return ""


def _fallback_of(node: str) -> str:
    return _target(f"{node}/{_FALLBACK}")


def _drop_fallback(node: str) -> None:
    for name in os.listdir(node):
        if name == _FALLBACK or _target(f"{node}/{name}") == _TOMBSTONE:
            os.unlink(f"{node}/{name}")


def _mode(on_disk: str) -> int:
    """Return the type and the permissions of a path, without following it; 0 if it is absent."""
    try:
        return int(os.lstat(on_disk).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _is_special(mode: int) -> bool:
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode))


def _size(path: str) -> int:
    """Count the bytes of a file or a folder, and stop soon after `MOST_BYTES_KEPT`."""
    total, pending = 0, [path]
    while pending and total <= MOST_BYTES_KEPT:
        with suppress(FileNotFoundError):
            status = os.lstat(entry := pending.pop())
            total += max(status.st_size, 1 << 14)  # A small file takes as long to copy as that.
            if stat.S_ISDIR(status.st_mode):
                pending += [f"{entry}/{name}" for name in os.listdir(entry)]
    return total


def _discard(node: str) -> None:
    """Remove what the tree has at this path. No link is followed."""
    if stat.S_ISDIR(mode := _mode(node)):
        shutil.rmtree(node)
    elif mode:
        os.unlink(node)


def _move(old: str, new: str) -> None:
    """Rename. The view may be on another disk than a shared folder, where the real file is not."""
    try:
        os.replace(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _discard(new)
        shutil.move(old, new)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


_CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR",
)  # fmt: skip
_CACHES_IN_HOME = ("~/.cache", "~/Library/Caches", "~/.triton", "~/.nv")
#: Folders of these names are caches wherever they are.
CACHE_NAMES = ("__pycache__", ".pytest_cache", ".hypothesis")


def _compiler_cache() -> str:
    """Return torch.compile's folder, which by default goes by the temporary folder."""
    with suppress(KeyError, OSError):  # The user has no name, as in some containers.
        default = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        return str(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default))
    return ""


def cache_folders(project: str) -> list[str]:
    """Return the caches that exist. Runs share them, so that a model is fetched or compiled once.

    A folder that holds the project, or the working folder, is no cache.
    """
    named = [
        *map(os.environ.get, _CACHE_VARIABLES),
        *map(os.path.expanduser, _CACHES_IN_HOME),
        _compiler_cache(),
    ]
    found = {os.path.realpath(path) for path in named if path and os.path.isdir(path)}
    users = [os.path.realpath(path) for path in (project, os.getcwd(), os.path.expanduser("~"))]
    return sorted(path for path in found if not any(is_below(own, [path]) for own in users))
