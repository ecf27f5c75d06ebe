"""Private parts of pytest's debugging and capturing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest


def make_debuggers_with(make: Callable[..., Any]) -> None:
    """In a rank, let `--trace` and `pytest.set_trace` get their debugger from `make`."""
    from _pytest.debugging import pytestPDB

    pytestPDB._init_pdb = staticmethod(make)  # type: ignore[method-assign]


@contextmanager
def real_terminal(config: pytest.Config) -> Iterator[None]:
    """Give descriptors 0 to 2 back to whatever pytest was started with."""
    capture: Any = config.pluginmanager.getplugin("capturemanager")
    if capture is None:
        yield
        return
    with capture.global_and_fixture_disabled():
        capture.suspend_global_capture(in_=True)  # Capturing's next resumption undoes this too.
        yield
