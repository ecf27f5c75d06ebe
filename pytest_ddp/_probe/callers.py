"""Reading from the stack where a call comes from, and which exception is being handled there."""

from enum import Enum, auto
from functools import lru_cache
from itertools import takewhile
from types import FrameType
from typing import Any

from pytest_ddp._common.errors import summarize, users_line
from pytest_ddp._common.stacks import (
    Frame,
    is_harness,
    is_rank_loop,
    is_standard_library,
    is_users,
    trainer_of,
)
from pytest_ddp._common.text import first_line
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import stdlib
from pytest_ddp._compat.torch import files


class Owner(Enum):
    """Whose code a file holds."""

    USER = auto()
    HARNESS = auto()
    #: The rank's own loop. Further out lie the frames of the process that it was forked from.
    RANK_LOOP = auto()
    #: torch.distributed's public functions and what they are wrapped in.
    C10D = auto()
    #: DDP, FSDP or the autograd engine, which may make a call on behalf of a model.
    WRAPPER = auto()
    LIBRARY = auto()
    #: Our wrappers around torch's functions, which a stack leaves out.
    PASSAGE = auto()


# Looking a member up on its enum is slow, and `frames_from` runs for every call.
_USER, _HARNESS, _RANK_LOOP, _PASSAGE = Owner.USER, Owner.HARNESS, Owner.RANK_LOOP, Owner.PASSAGE
#: The files of the harness that have been met so far.
_harness_files: set[str] = set()


@lru_cache(maxsize=4096)
def owner_of(path: str) -> Owner:
    """Say whose code the file at `path` holds."""
    if path.startswith(files.PASSAGES):
        return Owner.PASSAGE
    if is_harness(path):
        _harness_files.add(path)
    if is_rank_loop(path):
        return Owner.RANK_LOOP
    if path.startswith(files.WRAPPERS):
        return Owner.WRAPPER
    if path in files.C10D:
        return Owner.C10D
    if is_users(path) and not path.startswith(files.TORCH):
        return Owner.USER
    return Owner.HARNESS if is_harness(path) else Owner.LIBRARY


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """Return the frames from this one outwards as far as the user's reach, less the harness's."""
    frames, seen_user = [], False
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if owner is _RANK_LOOP or (owner is _HARNESS and seen_user):
            break
        if owner is not _HARNESS and owner is not _PASSAGE:
            frames.append(frame)
            seen_user = seen_user or owner is _USER
        frame = frame.f_back
    return frames


def fingerprint(frame: FrameType | None) -> tuple[Any, ...]:
    """Return what is equal for calls from the same instructions, up to a frame of the harness."""
    parts: list[Any] = []
    while frame is not None and frame.f_code.co_filename in _harness_files:
        frame = frame.f_back  # A send or a recv is called through a replacement of ours.
    while frame is not None and (code := frame.f_code).co_filename not in _harness_files:
        parts += code.co_filename, code.co_firstlineno, frame.f_lasti
        frame = frame.f_back
    return tuple(parts)


def is_plain(caller: FrameType | None, frames: list[FrameType]) -> bool:
    """Say whether the caller's `fingerprint` covers all its frames, and none is a wrapper's."""
    covered = len(fingerprint(caller)) == 3 * len(frames)
    owners = {owner_of(frame.f_code.co_filename) for frame in frames}
    return covered and Owner.USER in owners and Owner.WRAPPER not in owners


def stack_of(frames: list[FrameType]) -> tuple[Frame, ...]:
    """Describe these frames, outermost first."""
    return tuple(
        Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        for frame in reversed(frames)
    )


def object_collective(stack: tuple[Frame, ...]) -> str:
    """Name the function, such as all_gather_object, that made the call for pickled objects."""
    names = (frame.function for frame in stack if owner_of(frame.path) is Owner.C10D)
    return next((name for name in names if "_object" in name), "")


def without_plumbing(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Leave out the frames that every call of a collective, or of a module, passes through."""
    plain = (frame for frame in stack if owner_of(frame.path) is not Owner.C10D)
    return tuple(frame for frame in plain if frame.path != files.MODULE)


def users_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """Return the innermost frame that is the user's own."""
    return next((frame for frame in reversed(stack) if owner_of(frame.path) is Owner.USER), None)


def trainer_in(stack: tuple[Frame, ...]) -> str:
    """Name the common trainer that is at work inside the user's innermost frame, if any."""
    inner = takewhile(lambda frame: owner_of(frame.path) is not Owner.USER, reversed(stack))
    return next(filter(None, (trainer_of(frame.path) for frame in inner)), "")


def is_direct(stack: tuple[Frame, ...]) -> bool:
    """Say whether the user called torch.distributed, and not a library that then made the call."""
    site = users_frame(stack)
    inner = takewhile(lambda frame: frame is not site, reversed(stack))
    called = [frame for frame in inner if not is_standard_library(frame.path)][-1:]
    return all(owner_of(frame.path) is Owner.C10D for frame in called)


def site_of(frame: FrameType | None) -> Frame | None:
    """Return the user's line that led to `frame`.

    Where no file is the user's own, as for installed tests, the outermost line serves.
    """
    stack = stack_of(frames_from(frame))
    return users_frame(stack) or next(iter(stack), None)


def describe(error: BaseException) -> str:
    """Return the error's first line, with the user's line that raised it."""
    text, where = first_line(summarize(error)), users_line(error)
    return f"{text} ({os.path.basename(where[0])}:{where[1]})" if where else text


def escapes(error: BaseException, frames: list[FrameType]) -> bool:
    """Say whether no `except` block among the caller's frames, innermost first, can end `error`."""
    # An exception's traceback begins at the outermost frame that it has reached.
    handler = error.__traceback__.tb_frame if error.__traceback__ else None
    if handler not in frames or isinstance(error, GeneratorExit):
        return False
    # Libraries' handlers are left out: contextlib's, for one, seems to swallow and does not.
    outer = [f for f in frames[frames.index(handler) + 1 :] if is_users(f.f_code.co_filename)]
    return not stdlib.may_swallow(handler, in_handler=True) and not any(
        stdlib.may_swallow(frame, in_handler=False) for frame in outer
    )
