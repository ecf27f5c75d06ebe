"""Turning a feature off, with a warning, when a private API that it needs has moved."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_ddp._common import cautions

#: What code raises once a name or a signature that it relies on has changed.
MOVED = (AttributeError, ImportError, KeyError, TypeError)
_unsent: dict[str, bool] = {}


def describe(feature: str, error: BaseException) -> str:
    """Word the warning that `feature` is off."""
    from torch import __version__

    return (
        f"pytest-ddp has turned off {feature}, since a private API differs in torch {__version__} "
        f"({type(error).__name__}: {error}); upgrade pytest-ddp"
    )


def turn_off(feature: str, error: BaseException) -> None:
    """Note that `feature` is off, for the next report to show."""
    add(describe(feature, error))


def add(text: str) -> None:
    """Note a warning for the next report to show, unless it has been noted before."""
    _unsent.setdefault(text, True)


def take() -> list[str]:
    """Return the warnings that have not been returned before."""
    found = [text for text, unsent in _unsent.items() if unsent]
    _unsent.update(dict.fromkeys(found, False))
    return found


@contextmanager
def optional(feature: str) -> Iterator[None]:
    """Turn `feature` off if the block finds that an API has moved, and go on without it."""
    try:
        yield
    except MOVED as error:
        turn_off(feature, error)


@contextmanager
def required(feature: str) -> Iterator[None]:
    """Skip the test if the block finds that an API has moved: a pass would prove nothing."""
    __tracebackhide__ = True
    try:
        yield
    except MOVED as error:
        import pytest  # Not at the top, since the observer also runs without it.

        if cautions.is_strict():
            pytest.fail(f"--ddp-strict: {describe(feature, error)}")
        pytest.skip(describe(feature, error))
