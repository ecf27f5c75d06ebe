"""Noticing that collection reads a variable which a launcher sets, such as RANK.

What a module computes from such a variable as it is imported holds for one rank only. So a fork of
the process that imported it cannot stand for the other ranks.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from pytest_ddp._common import modules, stacks
from pytest_ddp._common.environment import RANK_VARIABLES, changes_since, without_launcher
from pytest_ddp._common.text import abbreviate_list

_ALL = "the whole environment"
#: Libraries that go through the whole environment as they load, and keep no rank from it.
_RANK_BLIND = frozenset({
    "accelerate", "coverage", "dask", "datasets", "fsspec", "git", "httpx", "huggingface_hub",
    "hypothesis", "joblib", "matplotlib", "numpy", "requests", "sentry_sdk", "torch", "tqdm",
    "transformers", "wandb",
})  # fmt: skip
#: Libraries that are known to read a variable as they load, only to decide which rank may log.
_KNOWN_READERS = {"lightning": "RANK", "lightning_fabric": "RANK", "torchmetrics": "LOCAL_RANK"}
_QUOTED_VARIABLE = re.compile(f"""["']({"|".join(sorted(RANK_VARIABLES))})["']""")


@dataclass(frozen=True)
class Read:
    """One reader's look at one variable."""

    #: The user's file and line, or a library's name.
    reader: str
    variable: str


class LauncherReads:
    """Watches `os.environ`, which `os.getenv` and `os.path.expandvars` also go through."""

    def __init__(self) -> None:
        self.reads: list[Read] = []
        #: Called at each new read.
        self.on_read: Callable[[], None] = lambda: None
        #: Once the watch is over: the earlier value of each variable that changed during it.
        self.changed_variables: dict[str, str | None] = {}
        #: What `modules.apply_seeds` needs, for another process to repeat the imports' draws.
        self.seeds = modules.seeds_before_imports()
        self._before = dict(os.environ)
        # A rank lacks what an outer launcher has set here, so those variables differ as well.
        self._watched = RANK_VARIABLES | (self._before.keys() - without_launcher(os.environ).keys())
        self._mappings = [
            one for one in (os.environ, getattr(os, "environb", None)) if one is not None
        ]
        self._plain_class = type(os.environ)
        self._blind_copiers: set[CodeType] = set()

    @property
    def may_change_marks(self) -> bool:
        """Whether a rank may skip other tests than this process, or expect others to fail."""
        return any(read.reader not in _KNOWN_READERS for read in self.reads)

    def describe(self) -> str:
        """Say who read what, as in `conftest.py:3 read RANK; lightning read RANK, LOCAL_RANK`."""
        by_reader: dict[str, list[str]] = {}
        for read in sorted(self.reads, key=lambda one: one.reader in _KNOWN_READERS):
            by_reader.setdefault(read.reader, []).append(read.variable)
        parts = [f"{who} read {abbreviate_list(names)}" for who, names in by_reader.items()]
        return "; ".join(parts[:4]) + (f"; and {len(parts) - 4} more" if parts[4:] else "")

    def start(self) -> None:
        """Begin to watch, and note what was probably read before."""
        self._note_earlier_imports()
        plain: Any = self._plain_class
        reads = self

        class WatchedEnviron(plain):  # type: ignore[misc]
            """The same mapping, but it tells of each look."""

            def __getitem__(self, key: Any) -> Any:
                if isinstance(key, str | bytes) and os.fsdecode(key) in reads._watched:
                    reads._note(os.fsdecode(key))
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[Any]:
                reads._note(_ALL)
                return super().__iter__()  # type: ignore[no-any-return]

        # The objects stay the same, since many modules have bound them already.
        for mapping in self._mappings:
            if type(mapping) is not dict:
                mapping.__class__ = WatchedEnviron

    def stop(self) -> None:
        """Stop watching. It may be called more than once."""
        if not self._mappings:
            return
        while self._mappings:
            if type(mapping := self._mappings.pop()) is not dict:
                mapping.__class__ = self._plain_class
        if self.reads:
            now, before = without_launcher(os.environ), without_launcher(self._before)
            self.changed_variables = changes_since(now, to=before)
            self.seeds |= modules.seeds_after_imports()

    def _note(self, variable: str) -> None:
        frame = _first_outside_standard_library(inspect.currentframe())
        if frame is None or stacks.is_harness(frame.f_code.co_filename):
            return
        library = str(frame.f_globals.get("__name__")).partition(".")[0]
        if variable == _ALL and library in _RANK_BLIND:
            self._blind_copiers.add(frame.f_code)
        if frame.f_code in self._blind_copiers:  # Copying looks each variable up by name, too.
            return
        if asker := _project_frame_in_same_import(frame):
            place = f"{os.path.basename(asker.f_code.co_filename)}:{asker.f_lineno}"
            self._add(Read(place, variable))
        elif not library.startswith(("pytest_", "xdist", "execnet")):
            self._add(Read(library, variable))

    def _add(self, read: Read) -> None:
        if read not in self.reads and Read(read.reader, _ALL) not in self.reads:
            self.reads.append(read)
            self.on_read()

    def _note_earlier_imports(self) -> None:
        """Count the modules that a plugin, or a program that calls `pytest.main`, has imported."""
        for name, module in list(sys.modules.items()):
            if name in _KNOWN_READERS:
                self._add(Read(name, _KNOWN_READERS[name]))
            path = vars(module).get("__file__") if inspect.ismodule(module) else None
            if isinstance(path, str) and path.endswith(".py") and stacks.is_users(path):
                with suppress(OSError):
                    for variable in _QUOTED_VARIABLE.findall(Path(path).read_text(errors="ignore")):
                        self._add(Read(os.path.basename(path), variable))


def _first_outside_standard_library(frame: FrameType | None) -> FrameType | None:
    """Return the frame of the code that wanted the variable."""
    while frame is not None and (
        frame.f_code.co_filename == __file__
        or frame.f_code.co_filename.startswith("<frozen ")
        or stacks.is_standard_library(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return frame


def _project_frame_in_same_import(frame: FrameType | None) -> FrameType | None:
    """Return the project's frame that led to this one, unless it only imported a library."""
    while frame is not None and not stacks.is_users(frame.f_code.co_filename):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return None
        frame = frame.f_back
    return frame
