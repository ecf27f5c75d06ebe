"""The clock of the controller's time limits. It stands still while someone is at a prompt."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_ddp._common.unpatched import time

_stopped_for = 0.0


def seconds() -> float:
    """Return the time, on a scale with no fixed start."""
    return time.monotonic() - _stopped_for


@contextmanager
def stopped() -> Iterator[None]:
    """Leave the time that the block takes out of all later readings."""
    global _stopped_for
    began = seconds()
    try:
        yield
    finally:
        _stopped_for += seconds() - began
