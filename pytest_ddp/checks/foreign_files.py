"""The files that a child process or native code writes, for `assert_survives_preemption`.

No rank sees such a write, so no kill can be aimed at it. But the kernel tells which file a run has
changed last. If that is one of these, cutting it in half gives what a kill in that write would have
left. A file that was renamed into place needs no such trial, unless it came from outside the job's
folders: that move is a copy on most clusters.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from pytest_ddp._common import cautions, disks
from pytest_ddp._common.folder_log import Change, FolderLog
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.jobs import PREEMPTION
from pytest_ddp._pytest.jobs import JobRunner
from pytest_ddp._rules.dependence import is_log_or_cache
from pytest_ddp._rules.history import (
    accesses,
)
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp._run.steering import Steering
from pytest_ddp._sandbox.view import is_below
from pytest_ddp._state.job_files import family
from pytest_ddp.trace import Trace

#: It survives a kill by its own journal.
_SQLITE = b"SQLite format 3"


class Logging(Steering):
    """Keeps the `log` up to date while a run goes on."""

    log: FolderLog | None = None

    def begin_request(self, request_id: int, world_size: int) -> None:
        super().begin_request(request_id, world_size)
        if self.log is not None and self.temporary:
            self.log.watch(Path(self.temporary))

    def act(self, ranks: Sequence[RankProcess], ledger: Ledger, finished: Collection[int]) -> None:
        if self.log is not None:
            self.log.catch_up()

    @contextmanager
    def logging(self, root: Path) -> Iterator[list[Change]]:
        """Yield the changes below `root`. They are complete once the block has ended."""
        with closing(FolderLog(root)) as self.log:
            yield self.log.changes


class ForeignFiles:
    """Made just after the whole run, which `began` at that time since the epoch."""

    def __init__(
        self, runner: JobRunner, whole: Trace, changes: Sequence[Change], began: float
    ) -> None:
        self._runner = runner
        kinds = "write", "replace", "rename", "link"
        seen = {family(access.path) for _, access in accesses(whole) if access.kind in kinds}
        renamed = {path for path, kind in dict(changes).items() if kind == "renamed"}
        #: One file of each series, by the series.
        self.files: dict[str, Path] = {}
        for path in filter(self._series, disks.entries(runner.home)):
            is_known = any(self._series(p) in seen or p in renamed for p in (path, *path.parents))
            if not is_known and _has_data(path) and path.stat().st_mtime >= began:
                self.files[self._series(path)] = path
        self._examined: set[str] = set()

    def written_last(self, changes: Sequence[Change]) -> Path | None:
        """Return the file to cut in half, if a run has ended with a write to one of these."""
        for path, kind in reversed(changes):
            if series := self._series(path):
                is_write = kind in ("written", "moved in")
                if not is_write or series not in self.files or not _has_data(path):
                    return None
                self._examined.add(series)
                return path
        return None

    def require_examined(self, read: Collection[str]) -> None:
        """`read` are the paths that the resumed runs have read."""
        __tracebackhide__ = True
        left = {series: path for series, path in self.files.items() if series not in self._examined}
        needed = [path.name for series, path in left.items() if series in set(map(family, read))]
        if names := needed or [path.name for path in left.values() if may_hold_weights(str(path))]:
            (cautions.nothing_compared if needed else cautions.issue)(
                f"{PREEMPTION} could not kill the job while it writes {abbreviate_list(names)}, "
                "since a child process or native code does that; let it write under another name, "
                "and then os.replace() the file in the rank"
            )

    def _series(self, on_disk: Path) -> str:
        """Name a file as the job does, and without its numbers. Empty if it is not watched."""
        tree = rf"{re.escape(str(self._runner.home))}/sandbox/(disk-[^/]+/)?files(?=/)"
        named, is_in_view = re.subn(tree, "", str(on_disk), count=1)
        watched = self._runner.watched.values() if is_in_view else [str(self._runner.folder)]
        return (
            family(named) if is_below(named, watched) and not is_log_or_cache(str(on_disk)) else ""
        )


def may_hold_weights(path: str) -> bool:
    """Say whether this file is there, and is neither text nor a known kind of log."""
    if not Path(path).is_file() or is_log_or_cache(path):
        return False
    with open(path, "rb") as file:
        return b"\0" in file.read(4096)  # Any binary format has one in its header.


def _has_data(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE)) not in (b"", _SQLITE)
