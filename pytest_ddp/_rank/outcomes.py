"""Describing how a step ended, as data for the controller."""

import traceback
import warnings
from dataclasses import replace

import pytest

from pytest_ddp._common.errors import is_peer_loss, summarize, text_of, users_line
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import pytest as compat
from pytest_ddp._protocol.replies import RankOutcome, RankWarning, XfailMark
from pytest_ddp._rules.hints import hint_for

_UNITTEST_MARK = XfailMark("unittest.expectedFailure", strict=True)


def stopped(rank: int, place: str) -> RankOutcome:
    """Return the outcome of a step that the controller interrupted at the user's line `place`."""
    return RankOutcome(rank, "stopped", f"stopped at {place}" if place else "stopped")


def from_report(
    rank: int,
    item: pytest.Item,
    report: pytest.TestReport,
    error: BaseException | None,
    at: float,
    *,
    is_example: bool = False,
) -> RankOutcome:
    """Turn pytest's report into an outcome.

    The effect of an xfail marker is undone, since that is judged on the merged result.
    """
    mark = compat.xfail_mark(item)
    if report.when == "call" and _expects_failure(item):
        if isinstance(error, pytest.xfail.Exception):
            return RankOutcome(
                rank, "failed", "failed as expected", xfail=_UNITTEST_MARK, expected=True
            )
        if isinstance(error, pytest.fail.Exception) and text_of(error) == "Unexpected success":
            return RankOutcome(rank, "passed", xfail=_UNITTEST_MARK)
        if report.failed and is_example:
            return replace(
                _failure(rank, report, error), at=at, xfail=_UNITTEST_MARK, expected=True
            )
    if report.passed or (error is None and str(report.longrepr).startswith("[XPASS(strict)]")):
        # A fixture may have added a marker, which pytest itself looks for only later.
        mark = mark or (compat.pending_xfail_mark(item) if report.when == "setup" else None)
        return RankOutcome(rank, "passed", xfail=mark)
    if isinstance(error, pytest.xfail.Exception):
        return RankOutcome(rank, "xfailed", error.msg or "")
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        return RankOutcome(rank, "skipped", reason.removeprefix("Skipped: "), path, line)
    failure = _failure(rank, report, error)
    return replace(failure, at=at, xfail=mark, expected=report.skipped)


def from_error(rank: int, error: BaseException) -> RankOutcome:
    """Describe an error that was raised outside any test."""
    path, line = users_line(error.__cause__) or ("", 0)
    described = traceback.TracebackException.from_exception(error)
    described.stack.clear()
    details = "".join(described.format())
    return RankOutcome(
        rank, "failed", summarize(error), path, line, details=details, at=time.time()
    )


def _failure(rank: int, report: pytest.TestReport, error: BaseException | None) -> RankOutcome:
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        summary, path, line = crash.message, crash.path, crash.lineno
    elif isinstance(error, pytest.FixtureLookupError):
        summary, path, line = f"fixture {error.argname!r} not found", "", 0
    else:
        summary, path, line = summarize(error) if error else str(report.longrepr), "", 0
    path, line = users_line(error) or (path, line)
    return RankOutcome(
        rank,
        "failed",
        summary,
        path,
        line,
        details=compat.serialize_longrepr(report),
        exception_name=type(error).__name__,
        origin="exit" if isinstance(error, pytest.exit.Exception) else "",
        hint=hint_for(error),
        at=time.time(),
        peer_lost=is_peer_loss(error),
    )


def describe_warning(warning: warnings.WarningMessage) -> RankWarning:
    """Turn a warning into a message for the controller."""
    classes = [[kind.__module__, kind.__qualname__] for kind in warning.category.__mro__]
    return RankWarning(str(warning.message), classes, warning.filename, warning.lineno)


def notice(text: str) -> RankWarning:
    """Return a warning of the plugin's own."""
    return describe_warning(warnings.WarningMessage(text, pytest.PytestWarning, __file__, 1))


def _expects_failure(item: pytest.Item) -> bool:
    owners = (getattr(item, "cls", None), getattr(item, "obj", None))
    return compat.is_unittest(item) and any(
        getattr(owner, "__unittest_expecting_failure__", False) for owner in owners
    )
