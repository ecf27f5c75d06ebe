"""What a rank has to tell of its checks and features, which goes home with its next outcome.

A feature turns itself off when a private API that it needs has moved. The controller's `CheckLog`
knows what the test asked for, and so decides whether that fails it.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_ddp._common.errors import summarize
from pytest_ddp._compat.torch.changes import shows_change
from pytest_ddp._protocol.replies import Notice, NoticeKind

#: What code raises once a name or a signature that it relies on has changed. So do our own bugs.
MOVED = (AttributeError, ImportError, KeyError, TypeError)
DIAGNOSIS = "the diagnosis of collectives"
PASS_COUNTS = "the counting of forward and backward passes for a diagnosis"
#: Each warning, and whether it has yet to be sent.
_warnings: dict[str, bool] = {}
#: Each notice, and whether it holds for the rest of this process's life.
_notices: dict[Notice, bool] = {}


def note(kind: NoticeKind, text: str = "", *, setting: str = "", lasting: bool = False) -> None:
    """Tell the current test; or, if it is `lasting`, every test that this process runs."""
    _notices[Notice(kind, setting, text)] = lasting


def take() -> list[Notice]:
    """Return the notices for the step that is ending."""
    found = list(_notices)
    for notice in found:
        if not _notices[notice]:
            del _notices[notice]
    return found


def warn_once(text: str) -> None:
    """Note a warning for the next report to show, unless it has been noted before."""
    _warnings.setdefault(text, True)


def take_warnings() -> list[str]:
    """Return the warnings that have not been returned before."""
    found = [text for text, unsent in _warnings.items() if unsent]
    _warnings.update(dict.fromkeys(found, False))
    return found


def turn_off(feature: str, error: BaseException) -> None:
    """Note that `error` has turned off a feature that is on by default."""
    text, is_diagnosis = _describe(feature, error), feature.startswith(DIAGNOSIS)
    if not shows_change(error):
        note("bug", text, lasting=is_diagnosis)
        return
    warn_once(text)
    if is_diagnosis:  # A test may also ask for this one, and it never starts again.
        note("off", text, setting="check_collectives", lasting=True)


def turn_off_check(check: str, error: BaseException) -> None:
    """Note that `error` has ended this run of a check, such as "check_sync"."""
    note("off" if shows_change(error) else "bug", _describe(check, error), setting=check)


@contextmanager
def optional(feature: str) -> Iterator[None]:
    """Turn `feature` off if the block finds that an API has moved, and go on without it."""
    try:
        yield
    except MOVED as error:
        turn_off(feature, error)


@contextmanager
def best_effort(feature: str) -> Iterator[None]:
    """Go on without a warning if the block finds that an API has moved. A bug is still noted."""
    try:
        yield
    except MOVED as error:
        if not shows_change(error):
            note("bug", _describe(feature, error))


@contextmanager
def required(feature: str) -> Iterator[None]:
    """Fail the test if the block finds that an API has moved: a pass would prove nothing."""
    __tracebackhide__ = True
    try:
        yield
    except MOVED as error:
        import pytest  # Not at the top, since the observer also runs without it.

        raise pytest.fail.Exception(_describe(feature, error), pytrace=False) from None


def _describe(feature: str, error: BaseException) -> str:
    from torch import __version__

    if shows_change(error):
        return (
            f"pytest-ddp has turned off {feature}, since a private API differs in torch "
            f"{__version__} ({summarize(error)}); upgrade pytest-ddp"
        )
    return (
        f"a bug in pytest-ddp has stopped {feature} ({summarize(error)}); please report it, with "
        f"this traceback:\n{''.join(traceback.format_exception(error)).rstrip()}"
    )
