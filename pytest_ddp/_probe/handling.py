"""Describing the exception that a thread is handling while it makes a call.

A rank that communicates in a `finally` block may never get to report what it raised, and then that
exception is the real cause. One that an `except` block has dealt with is not.
"""

from types import FrameType

from pytest_ddp._common.errors import summarize, users_line
from pytest_ddp._common.stacks import is_users
from pytest_ddp._common.text import first_line
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import bytecode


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
    return not bytecode.may_swallow(handler, in_handler=True) and not any(
        bytecode.may_swallow(frame, in_handler=False) for frame in outer
    )
