"""Telling the user's frames from the harness's, and reading faulthandler's dumps."""

import functools
import inspect
import linecache
import re
import sysconfig
import zlib
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from pytest_ddp._common.unpatched import os

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n", re.MULTILINE)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CASES = os.path.join(_PACKAGE, "regressions", "")
_RANK_LOOPS = (
    os.path.join(_PACKAGE, "_rank", "worker.py"),
    os.path.join(_PACKAGE, "_rank", "script.py"),
)
_RUNNERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy", "hypothesis"))
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_DISTRIBUTED = os.path.join("", "torch", "distributed", "")
#: By a part of their files' paths, the libraries that run a whole training loop for a script.
_TRAINERS = {
    os.path.join("", "transformers", "trainer.py"): "Trainer",
    os.path.join("", "lightning", "pytorch", ""): "Lightning",
    os.path.join("", "pytorch_lightning", ""): "Lightning",
}
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class Frame(NamedTuple):
    """One line of a stack."""

    path: str
    line: int
    function: str


def short_place(frame: Frame | None) -> str:
    """Return a frame's file and line as a report shows them, such as `train.py:41`."""
    return f"{os.path.basename(frame.path)}:{frame.line}" if frame else ""


def users_place() -> str:
    """Return the innermost line of the user's code on this stack, as in "train.py:41", or ""."""
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def positions_from(frame: FrameType | None) -> list[tuple[FrameType, int, int]]:
    """List this frame and its callers within the rank, each with its instruction and its line."""
    found = []
    while frame is not None and not is_rank_loop(frame.f_code.co_filename):
        found.append((frame, frame.f_lasti, frame.f_lineno or 0))
        frame = frame.f_back
    return found


def site_id(stack: Iterable[Frame], kind: str) -> str:
    """Return a short name for doing one kind of thing from one stack, the same in every run.

    Folders are left out, since a test may write its script into a new one each time.
    """
    text = " ".join([kind, *map(short_place, stack)])
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def is_harness(path: str) -> bool:
    """Say whether this file is the plugin's, pytest's or Hypothesis's."""
    if path.startswith(_PACKAGE):
        return not path.startswith(_CASES)
    return is_pytests(path)


def is_pytests(path: str) -> bool:
    """Say whether this file is pytest's or Hypothesis's."""
    return not path.startswith(_PACKAGE) and any(runner in path for runner in _RUNNERS)


def is_standard_library(path: str) -> bool:
    """Say whether this file is part of Python itself."""
    return path.startswith(_STDLIB) and not any(folder in path for folder in _INSTALLED)


@functools.lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    """Say whether this file is the project's own, and not a library's or generated."""
    if path.startswith(_PACKAGE):
        return path.startswith(_CASES)
    library = path.startswith((_STDLIB, "<")) or any(folder in path for folder in _INSTALLED)
    return not library and "torchinductor_" not in path


def trainer_of(path: str) -> str:
    """Name the common trainer that this file is part of, if any."""
    return next((name for part, name in _TRAINERS.items() if part in path), "")


def parse_dump(dump: str) -> list[list[Frame]]:
    """Return each thread's frames without the harness's, outermost first. The main thread leads."""
    threads = []
    for block in reversed(_THREAD.split(dump)[1:]):
        frames = [Frame(path, int(line), name) for path, line, name in _FRAME.findall(block)]
        # Below the rank's own loop lie the frames of the process that it was forked from.
        inner = next((i for i, f in enumerate(frames) if is_rank_loop(f.path)), len(frames))
        threads.append(_without_harness(frames[:inner])[::-1])
    return threads


def innermost_users(threads: list[list[Frame]]) -> Frame | None:
    """Return the main thread's innermost frame of the user's, or else its innermost of all."""
    frames = threads[0] if threads else []
    candidates = [f for f in frames if is_users(f.path)] or frames
    return candidates[-1] if candidates else None


def format_stacks(threads: list[list[Frame]]) -> str:
    """Lay out the main thread's stack, and that of any other thread that is in the user's code."""
    parts = []
    for index, frames in enumerate(threads):
        if index == 0 and frames:
            parts.append("Stack (most recent call last):\n" + _format(frames))
        elif any(is_users(frame.path) for frame in frames):
            parts.append("Another thread:\n" + _format(frames))
    return "\n".join(parts)


def is_rank_loop(path: str) -> bool:
    """Say whether this file is where a rank's own work begins: its requests, or its script."""
    return path in _RANK_LOOPS


def _without_harness(frames: list[Frame]) -> list[Frame]:
    """Drop the harness's frames from a stack whose innermost frame is first.

    Hypothesis's wrappers take the file and the name of the function that they wrap
    (`reflection.impersonate`). They show by calling into the harness on the way to that function.
    """
    kept: list[Frame] = []
    for index, frame in enumerate(frames):
        calls_harness = index > 0 and is_harness(frames[index - 1].path)
        wraps = any((inner.path, inner.function) == (frame.path, frame.function) for inner in kept)
        if not (is_harness(frame.path) or (calls_harness and wraps)):
            kept.append(frame)
    return kept


def _format(frames: list[Frame]) -> str:
    lines = []
    for frame in frames:
        lines.append(f'  File "{frame.path}", line {frame.line}, in {frame.function}')
        if source := linecache.getline(frame.path, frame.line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines)


def is_in_collective(threads: list[list[Frame]]) -> bool:
    """Say whether the main thread stands in torch.distributed, and so seems to wait for a rank."""
    return bool(threads and threads[0]) and _DISTRIBUTED in threads[0][-1].path
