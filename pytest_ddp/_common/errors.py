"""The errors that the plugin raises, and ways to describe any error."""

import re
import traceback
from dataclasses import dataclass

from pytest_ddp._common.stacks import is_users

_GLOO_LOST_PEER = re.compile(
    "closed by peer|reset by peer|Broken pipe|Socket (unexpectedly )?closed|pair closure"
)


@dataclass(frozen=True)
class RankFailure:
    """How one rank failed."""

    message: str
    #: The traceback or, after a crash or a timeout, the stack.
    traceback: str = ""
    #: None if the rank raised nothing, or what it raised cannot be pickled.
    exception: BaseException | None = None
    #: The cause and the remedy, if the regression suite knows this error.
    hint: str = ""

    def __str__(self) -> str:
        return self.message


class RankError(Exception):
    """Code that `ddp_group` ran failed on at least one rank.

    `rank` is the rank of the first cause. `failures` has every rank that failed for a reason
    of its own; a rank that only lost its peer is not there.
    """

    def __init__(self, message: str, rank: int, failures: dict[int, RankFailure]) -> None:
        super().__init__(message, rank, failures)
        self.rank = rank
        self.failures = failures

    def __str__(self) -> str:
        return str(self.args[0])


class RankTraceback(Exception):
    """Carries a rank's traceback as text, in the chain of an exception."""


def text_of(error: BaseException | None) -> str:
    """Return `str(error)`, which runs the user's code and so may raise."""
    try:
        return str(error)
    except Exception:
        return "<its __str__ raised>"


def summarize(error: BaseException) -> str:
    """Return the error's type and message, as the last line of a traceback has them."""
    text = text_of(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def users_line(error: BaseException | None) -> tuple[str, int] | None:
    """Return the innermost file and line of the user's own code in the error's traceback."""
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__ if error is not None else None)
        if is_users(frame.f_code.co_filename) and not frame.f_locals.get("__tracebackhide__")
    ]
    return lines[-1] if lines else None


def is_peer_loss(error: BaseException | None) -> bool:
    """Say whether the error is, or was raised in the wake of, a broken connection to a rank."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if not isinstance(error, AssertionError) and _tells_of_lost_peer(text_of(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def _tells_of_lost_peer(text: str) -> bool:
    on_nccl = "ncclRemoteError" in text or "NCCL communicator was aborted" in text
    return on_nccl or bool(_GLOO_LOST_PEER.search(text.partition("gloo")[2]))
