"""Keeping the files that one run has made from the next, for which they would hide a race."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from pytest_ddp._analyze.races import changes_files
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._controller.steering import Steering
from pytest_ddp._observe.calls import TEST_SCOPE


def made_by(run: Steering) -> list[Path]:
    """Return the outermost paths that the test has made in this run, and that are still there."""
    existed: dict[str, bool] = {}
    for _, event in sorted(run.accesses(), key=lambda pair: pair[1].time):
        if changes_files(event):
            existed.setdefault(event.path, event.existed or event.scope != TEST_SCOPE)
    new = {Path(path) for path, was_there in existed.items() if not was_there}
    return sorted(path for path in new if new.isdisjoint(path.parents) and os.path.lexists(path))


def changes_older_files(run: Steering) -> bool:
    """Say whether the run has changed, moved or removed anything that it had not made itself."""
    made: set[Path] = set()
    for _, event in sorted(run.accesses(), key=lambda pair: pair[1].time):
        if changes_files(event):
            if not event.existed:
                made.add(Path(event.path))
            for path in map(Path, filter(None, (event.path, event.source))):
                if made.isdisjoint((path, *path.parents)):
                    return True
    return False


class Leftovers:
    """Moves such files out of the way. Outside pytest's temporary folder, none is ever deleted."""

    def __init__(self, config: pytest.Config) -> None:
        self._basetemp = compat.basetemp(config)
        roots = [self._basetemp]
        if not hasattr(config, "workerinput"):  # Another worker's test may be using the others.
            roots += [config.rootpath, Path(os.getcwd()), Path(tempfile.gettempdir())]
        self._roots = [root.resolve() for root in roots if root]

    def out_of_reach(self, paths: Iterable[Path]) -> list[Path]:
        """Return those that stay where they are, as a cache in the home folder does."""
        return [path for path in paths if not any(root in path.parents for root in self._roots)]

    @contextmanager
    def set_aside(self, *runs: Steering) -> Iterator[None]:
        """Take away what the runs have made, and put it back after the block."""
        moved: dict[Path, Path] = {}
        try:
            for path in sorted({path for run in runs for path in self._within_reach(run)}):
                with suppress(OSError):
                    moved[path] = self._move_away(path)
            yield
        finally:
            for path, place in moved.items():
                with suppress(OSError):
                    self._discard(path)
                    shutil.move(place, path)

    def clear_after(self, run: Steering) -> None:
        """Take away for good what a repeated run has made."""
        for path in self._within_reach(run):
            with suppress(OSError):
                self._discard(path)

    def _within_reach(self, run: Steering) -> list[Path]:
        return [path for path in made_by(run) if not self.out_of_reach([path])]

    def _discard(self, path: Path) -> None:
        if os.path.lexists(path):
            place = self._move_away(path)
            if self._basetemp and self._basetemp in path.parents:
                shutil.rmtree(place.parent, ignore_errors=True)

    def _move_away(self, path: Path) -> Path:
        parent = self._basetemp and self._basetemp / "ddp-set-aside"
        if parent:
            parent.mkdir(exist_ok=True)
        return Path(shutil.move(path, Path(tempfile.mkdtemp(dir=parent), path.name)))
