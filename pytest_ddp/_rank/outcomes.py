"""Describing how the user's code ended, as data for the controller. It imports no pytest."""

import traceback
import warnings

from pytest_ddp._common.errors import is_peer_loss, summarize, users_line
from pytest_ddp._common.stacks import is_harness
from pytest_ddp._common.unpatched import time
from pytest_ddp._protocol.replies import RankOutcome, RankWarning
from pytest_ddp._rules.hints import hint_for


def failure(rank: int, error: BaseException | None, *, with_traceback: bool = True) -> RankOutcome:
    """Return the outcome of code that has just raised this error."""
    path, line = users_line(error) or ("", 0)
    details = ""
    if with_traceback and error is not None:
        described = traceback.TracebackException.from_exception(error)
        described.stack[:] = [frame for frame in described.stack if not is_harness(frame.filename)]
        details = "".join(described.format())
    return RankOutcome(
        rank,
        "failed",
        "" if error is None else summarize(error),
        path,
        line,
        details=details,
        exception_name=type(error).__name__,
        hint=hint_for(error),
        at=time.time(),
        peer_lost=is_peer_loss(error),
    )


def describe_warning(warning: warnings.WarningMessage) -> RankWarning:
    """Turn a warning into a message for the controller."""
    classes = [[kind.__module__, kind.__qualname__] for kind in warning.category.__mro__]
    return RankWarning(str(warning.message), classes, warning.filename, warning.lineno)
