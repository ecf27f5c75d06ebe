"""Warning of a pass that proves less than it seems to, which `--ddp-strict` makes a failure."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_ddp._common.stacks import is_harness, is_rank_loop, is_standard_library

#: Whether `--ddp-strict` is on, for each pytest run in this process. The innermost is last.
_strictness = [False]


class UncheckedWarning(UserWarning):
    """A check compared nothing, or less than it was asked to."""

    def __init__(self, text: str) -> None:
        super().__init__(text)


class Remark(UserWarning):
    """How a check came to its verdict. It is shown, and no filter or option makes it a failure."""


def remark(text: str) -> None:
    """Show a remark among the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.warn(text, Remark, stacklevel=_callers_level())
    # Whoever records warnings, as pytest does, is reached without any filter this way.
    warnings.showwarning(caught[0].message, Remark, caught[0].filename, caught[0].lineno)


@contextmanager
def strictness(on: bool) -> Iterator[None]:
    """Turn `--ddp-strict` on or off within the block."""
    _strictness.append(on)
    try:
        yield
    finally:
        _strictness.pop()


def is_strict() -> bool:
    return _strictness[-1]


def issue(text: str) -> None:
    """Warn at the caller's line; if strict, fail unless a filter names `UncheckedWarning`."""
    __tracebackhide__ = True
    if is_strict() and not _is_accepted(text):
        import pytest  # Not at the top, since checks also run without it.

        pytest.fail(f"--ddp-strict: {text}", pytrace=_callers_level() > 2)
    warnings.warn(text, UncheckedWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """Return the `stacklevel` of the innermost frame outside the plugin, for the caller's use."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and _is_ours_or_pythons(frame.f_code.co_filename):
        if is_rank_loop(frame.f_code.co_filename):  # The user's code has returned already.
            return 2
        frame, level = frame.f_back, level + 1
    return level if frame else 2


def _is_accepted(text: str) -> bool:
    """Say whether the user has dealt with this very warning, and not just with all warnings."""
    for action, pattern, category, *_ in warnings.filters:
        if category is UncheckedWarning and (pattern is None or pattern.match(text)):
            return action != "error"
    return False


def _is_ours_or_pythons(path: str) -> bool:
    return is_harness(path) or is_standard_library(path)
