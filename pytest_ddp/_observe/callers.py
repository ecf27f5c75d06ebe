"""Reading from the stack where a call comes from."""

from enum import Enum, auto
from functools import lru_cache
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from pytest_ddp._common.stacks import Frame, is_harness, is_rank_loop, is_standard_library, is_users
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


class Caller(NamedTuple):
    """The frames that led to a call."""

    #: Innermost first, without the harness's.
    frames: list[FrameType]
    #: Equal for two calls that come from the same lines.
    key: tuple[Any, ...]
    #: Whether one of the frames is a `WRAPPER`'s.
    in_wrapper: bool


_USER, _HARNESS, _RANK_LOOP, _WRAPPER = Owner.USER, Owner.HARNESS, Owner.RANK_LOOP, Owner.WRAPPER


@lru_cache(maxsize=4096)
def owner_of(path: str) -> Owner:
    """Say whose code the file at `path` holds."""
    if is_rank_loop(path):
        return Owner.RANK_LOOP
    if path.startswith(files.WRAPPERS):
        return Owner.WRAPPER
    if path in files.C10D:
        return Owner.C10D
    if is_users(path) and not path.startswith(files.TORCH):
        return Owner.USER
    return Owner.HARNESS if is_harness(path) else Owner.LIBRARY


def trace(frame: FrameType | None) -> Caller:
    """Follow the stack outwards from `frame`, as far as the user's code reaches."""
    frames: list[FrameType] = []
    key: list[Any] = []
    seen_user = in_wrapper = False
    while frame is not None:
        path = frame.f_code.co_filename
        owner = owner_of(path)
        if owner is _RANK_LOOP or (owner is _HARNESS and seen_user):
            break
        if owner is not _HARNESS:
            frames.append(frame)
            key += path, frame.f_lineno
            if owner is _USER:
                seen_user = True
            elif owner is _WRAPPER:
                in_wrapper = True
        frame = frame.f_back
    return Caller(frames, tuple(key), in_wrapper)


def stack_of(caller: Caller) -> tuple[Frame, ...]:
    """Describe the caller's frames, outermost first."""
    return tuple(
        Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        for frame in reversed(caller.frames)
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
    stack = stack_of(trace(frame))
    return users_frame(stack) or next(iter(stack), None)
