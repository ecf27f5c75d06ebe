"""What a check says when a pass would prove less than it seems to.

`nothing_compared` fails the test. `issue` warns, and fails under `--ddp-strict`. A warning filter
that names `UncheckedWarning` accepts both, as does `accept=["unchecked"]`.
`cannot_compare` always fails.
"""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NoReturn

from pytest_ddp._common.stacks import is_harness, is_rank_loop, is_standard_library
from pytest_ddp._common.unpatched import os

#: Whether `--ddp-strict` is on, for each pytest run in this process. The innermost is last.
_strictness = [False]
#: The codes that the running tests accept. The innermost test is last.
_accepted: list[Collection[str]] = [()]
#: By process id, what takes the texts of `nothing_compared` to a test in another process.
_forwarders: dict[int, Callable[[str], None]] = {}
#: The functions of pytest's that run a phase and a test.
_PYTESTS_LOOP = ("from_call", "runtestprotocol")
_HOW_TO_ACCEPT = 'To accept that in this test, give its ddp marker accept=["unchecked"].'


class UncheckedWarning(UserWarning):
    """A check compared nothing, or less than it was asked to."""

    def __init__(self, text: str) -> None:
        super().__init__(text)


class Remark(UserWarning):
    """How a check came to its verdict. It is shown, and no filter or option makes it a failure."""


def remark(text: str) -> None:
    """Show a remark among the warnings."""
    _show(text, Remark)


@contextmanager
def strictness(on: bool) -> Iterator[None]:
    """Turn `--ddp-strict` on or off within the block."""
    _strictness.append(on)
    try:
        yield
    finally:
        _strictness.pop()


@contextmanager
def accepting(codes: Collection[str]) -> Iterator[None]:
    """Within the block, let findings with these codes, and no others, fail nothing."""
    _accepted.append(codes)
    try:
        yield
    finally:
        _accepted.pop()


def accepts(code: str) -> bool:
    return code in _accepted[-1]


def is_strict() -> bool:
    return _strictness[-1]


@contextmanager
def forwarded_to(forwarder: Callable[[str], None]) -> Iterator[None]:
    """Leave the verdict on `nothing_compared` to the test that drives this process.

    An error raised here would reach that test as a `RankError`, which it may be expecting.
    """
    pid = os.getpid()
    _forwarders[pid] = forwarder
    try:
        yield
    finally:
        del _forwarders[pid]


def nothing_compared(text: str) -> None:
    """Fail the test, since a check that it asked for compared nothing. `text` has a remedy.

    pytest's own failure is no `Exception`, so `pytest.raises(AssertionError)` lets it through.
    If a filter names `UncheckedWarning`, this only warns, and returns.
    """
    __tracebackhide__ = True
    if accepts("unchecked"):
        return
    if _is_accepted(text):
        warnings.warn(text, UncheckedWarning, stacklevel=_callers_level())
    elif forward := _forwarders.get(os.getpid()):
        forward(text)
    else:
        import pytest  # Not at the top, since checks also run without it.

        pytest.fail(f"{_with_code(text)}\n{_HOW_TO_ACCEPT}", pytrace=_callers_level() > 2)


def cannot_compare(text: str) -> NoReturn:
    """Fail as `nothing_compared` does, for a check that has too little even to go on."""
    __tracebackhide__ = True
    import pytest  # Not at the top, since checks also run without it.

    if forward := _forwarders.get(os.getpid()):
        forward(text)
    pytest.fail(text)


def issue(text: str) -> None:
    """Warn that a check compared less than it was asked to. If strict, fail unless accepted."""
    __tracebackhide__ = True
    if accepts("unchecked"):
        return
    if is_strict() and not _is_accepted(text):
        import pytest  # Not at the top, since checks also run without it.

        pytest.fail(f"--ddp-strict: {_with_code(text)}", pytrace=_callers_level() > 2)
    warnings.warn(text, UncheckedWarning, stacklevel=_callers_level())


def issue_at_size_one(text: str) -> None:
    """Like `issue`, but a blanket `-W error` only shows it: the suite runs so on purpose."""
    __tracebackhide__ = True
    try:
        issue(text)
    except UncheckedWarning:
        if (action := _named_action(text)) == "error":
            raise
        if action != "ignore":
            _show(text, UncheckedWarning)


def _with_code(text: str) -> str:
    first, newline, rest = text.partition("\n")
    return f"{first} [unchecked]{newline}{rest}"


def _show(text: str, category: type[Warning]) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.warn(text, category, stacklevel=_callers_level())
    # Whoever records warnings, as pytest does, is reached without any filter this way.
    warnings.showwarning(caught[0].message, category, caught[0].filename, caught[0].lineno)


def _callers_level() -> int:
    """Return the `stacklevel` of the innermost frame outside the plugin, for the caller's use."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and _is_ours_or_pythons(frame.f_code.co_filename):
        if is_rank_loop(frame.f_code.co_filename) or frame.f_code.co_name in _PYTESTS_LOOP:
            return 2  # The user's code has returned already.
        frame, level = frame.f_back, level + 1
    return level if frame else 2


def _is_accepted(text: str) -> bool:
    """Say whether the user has dealt with this very warning, and not just with all warnings."""
    return _named_action(text) not in (None, "error")


def _named_action(text: str) -> str | None:
    """Return the action of the first filter that names `UncheckedWarning` and matches `text`."""
    for action, pattern, category, *_ in warnings.filters:
        if category is UncheckedWarning and (pattern is None or pattern.match(text)):
            return action
    return None


def _is_ours_or_pythons(path: str) -> bool:
    return is_harness(path) or is_standard_library(path)
