"""Choosing the frames that a prompt shows, and those in which stepping may stop."""

from collections.abc import Iterable, Sequence
from types import FrameType, TracebackType

from pytest_ddp._common.stacks import is_harness, is_rank_loop, is_users

#: A frame with the line to show, as pdb lists them.
Entry = tuple[FrameType, int]


def without_harness(stack: Sequence[Entry]) -> list[Entry]:
    """Leave out the plugin's frames, and all that lie below the rank's own work."""
    paths = [frame.f_code.co_filename for frame, _ in stack]
    first = max((number for number, path in enumerate(paths) if is_rank_loop(path)), default=0)
    own = [entry for entry in stack[first:] if not is_harness(entry[0].f_code.co_filename)]
    start = next((n for n, (frame, _) in enumerate(own) if is_users(frame.f_code.co_filename)), 0)
    return own[start:] or list(stack)


def users_position(stack: Sequence[Entry]) -> int:
    """Return the position of the user's innermost frame, or else of the innermost of all."""
    own = (number for number, (frame, _) in enumerate(stack) if is_users(frame.f_code.co_filename))
    return max(own, default=len(stack) - 1)


def is_worth_a_stop(frame: FrameType, first_path: str) -> bool:
    """Say whether this code runs for the user, and not for the harness.

    `first_path` is the file in which the debugger began, which may be an installed one.
    """
    current: FrameType | None = frame
    while current is not None:
        path = current.f_code.co_filename
        if is_harness(path):
            return False
        if path == first_path or is_users(path):
            return True
        current = current.f_back
    return True


def as_traceback(innermost_first: Iterable[tuple[FrameType, int, int]]) -> TracebackType | None:
    """Make a traceback of frames, each with its instruction and its line."""
    traceback = None
    for frame, instruction, line in innermost_first:
        traceback = TracebackType(traceback, frame, instruction, line)
    return traceback
