"""Describing how a step ended, as data for the controller."""

import re
import traceback
import warnings
from dataclasses import replace
from time import time

import pytest

from pytest_ddp._analyze.hints import hint_for
from pytest_ddp._common.errors import ReplicasDiffer
from pytest_ddp._common.stacks import is_users
from pytest_ddp._compat import pytest as compat
from pytest_ddp._protocol.messages import Outcome, RankWarning, XfailMark
from pytest_ddp._protocol.verdict import DIAGNOSIS

_LOST_PEER = re.compile(
    r"gloo.*(closed by peer|reset by peer|Broken pipe|Socket (unexpectedly )?closed|pair closure)"
    r"|ncclRemoteError",
    re.DOTALL,
)
_UNITTEST_MARK = XfailMark("unittest.expectedFailure", strict=True)


def is_peer_loss(error: BaseException | None) -> bool:
    """Whether the error is, or was raised in the wake of, a broken connection to another rank."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if not isinstance(error, AssertionError) and _LOST_PEER.search(_text(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def summarize(error: BaseException) -> str:
    text = _text(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def users_place(error: BaseException | None) -> tuple[str, int] | None:
    """The innermost line of the user's own code in the error's traceback."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__ if error else None)
        if is_users(frame.f_code.co_filename) and not frame.f_locals.get("__tracebackhide__")
    ]
    return places[-1] if places else None


def stopped(rank: int, place: str) -> Outcome:
    return Outcome(rank, "stopped", f"stopped at {place}" if place else "stopped")


def from_report(
    rank: int, item: pytest.Item, report: pytest.TestReport, error: BaseException | None, at: float
) -> Outcome:
    """The report with the xfail marker's effect undone: that is judged on the merged result."""
    mark = compat.xfail_mark(item)
    if report.when == "call" and _expects_failure(item):
        if isinstance(error, pytest.xfail.Exception):
            return Outcome(rank, "failed", "failed as expected", xfail=_UNITTEST_MARK)
        if _text(error).startswith("Unexpected success"):
            return Outcome(rank, "passed", xfail=_UNITTEST_MARK)
        mark = _UNITTEST_MARK if report.failed else mark  # An example of a property.
    if report.passed or str(report.longrepr).startswith("[XPASS(strict)]"):
        return Outcome(rank, "passed", xfail=mark)
    if isinstance(error, pytest.xfail.Exception):
        return Outcome(rank, "xfailed", error.msg or "")
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        return Outcome(rank, "skipped", reason.removeprefix("Skipped: "), path, line)
    failure = finding(rank, error) or _failure(rank, report, error)
    return replace(failure, at=at, xfail=mark, expected=report.skipped)


def finding(rank: int, error: BaseException | None) -> Outcome | None:
    """A fault of the ranks together is reported like a diagnosis, with no traceback."""
    if not isinstance(error, ReplicasDiffer):
        return None
    summary, _, details = str(error).partition("\n")
    return Outcome(rank, "failed", summary, details=details, exception_name=DIAGNOSIS, fatal=True)


def _failure(rank: int, report: pytest.TestReport, error: BaseException | None) -> Outcome:
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        summary, path, line = crash.message, crash.path, crash.lineno
    elif isinstance(error, pytest.FixtureLookupError):
        summary, path, line = f"fixture {error.argname!r} not found", "", 0
    else:
        summary, path, line = summarize(error) if error else str(report.longrepr), "", 0
    path, line = users_place(error) or (path, line)
    return Outcome(
        rank,
        "failed",
        summary,
        path,
        line,
        details=compat.serialize_longrepr(report),
        exception_name=type(error).__name__,
        hint=hint_for(error),
        at=time(),
        peer_lost=is_peer_loss(error),
    )


def describe_warning(warning: warnings.WarningMessage) -> RankWarning:
    classes = [[kind.__module__, kind.__qualname__] for kind in warning.category.__mro__]
    return RankWarning(str(warning.message), classes, warning.filename, warning.lineno)


def notice(text: str) -> RankWarning:
    return describe_warning(warnings.WarningMessage(text, pytest.PytestWarning, __file__, 1))


def _expects_failure(item: pytest.Item) -> bool:
    owners = (getattr(item, "cls", None), getattr(item, "obj", None))
    return compat.is_unittest(item) and any(
        getattr(owner, "__unittest_expecting_failure__", False) for owner in owners
    )


def _text(error: BaseException | None) -> str:
    try:
        return str(error)
    except Exception:
        return "<its __str__ raised>"
