"""Turning a feature off, with a warning, when a private API that it needs has moved."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

#: What code raises once a name or a signature that it relies on has changed.
MOVED = (AttributeError, ImportError, KeyError, TypeError)
_unsent: dict[str, bool] = {}


def describe(feature: str, error: BaseException) -> str:
    from torch import __version__

    return (
        f"pytest-ddp has turned off {feature}, since a private API differs in torch {__version__} "
        f"({type(error).__name__}: {error}); upgrade pytest-ddp"
    )


def turn_off(feature: str, error: BaseException) -> None:
    _unsent.setdefault(describe(feature, error), True)


def take() -> list[str]:
    """Each notice once."""
    found = [text for text, unsent in _unsent.items() if unsent]
    _unsent.update(dict.fromkeys(found, False))
    return found


@contextmanager
def optional(feature: str) -> Iterator[None]:
    """For what the run can do without."""
    try:
        yield
    except MOVED as error:
        turn_off(feature, error)


@contextmanager
def required(feature: str) -> Iterator[None]:
    """For what a test has asked for by name. Passing without it would prove nothing."""
    __tracebackhide__ = True
    try:
        yield
    except MOVED as error:
        pytest.skip(describe(feature, error))
