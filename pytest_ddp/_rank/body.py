"""What surrounds the user's code in a rank: a test's body, an example, or a driven function."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import TypeVar

import torch

from pytest_ddp._probe.probe import Probe
from pytest_ddp._rank import gpu

T = TypeVar("T")

#: The result of an example that ended early on this rank, and so says nothing of its replica.
SET_ASIDE = object()


def run_body(
    action: Callable[[], T], probe: Probe, device: torch.device, checks: Mapping[str, list[str]]
) -> T:
    """Run the user's code, record it for the checks that it asked for, and wait for its GPU."""
    __tracebackhide__ = True
    with suppress(_Unfinished), probe.running_body(checks):
        if (result := action()) is SET_ASIDE:
            raise _Unfinished
    gpu.finish_work(device)
    return result


class FixtureWatch:
    """Records for `check_sync` from a test's first function-scoped fixture to the end of its body.

    The other checks patch many functions, and patches must be undone in the reverse order. A
    fixture may patch the same ones and outlast the body, so those checks start only with the body.
    """

    def __init__(self, probe: Probe, checks: Mapping[str, list[str]]) -> None:
        self._probe = probe
        self._waiting = {
            name: arguments for name, arguments in checks.items() if name == "check_sync"
        }
        self._started: set[str] = set()
        #: The body runs inside this, whose exit ends the recording.
        self.running = ExitStack()

    def start(self) -> None:
        """Start the recording, unless it runs already or it is too late."""
        if checks := self._waiting:
            self._waiting, self._started = {}, set(checks)
            self.running.enter_context(self._probe.recording(checks))

    def left_to_body(self, checks: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Return those of the checks that no fixture has started. None will from now on."""
        self._waiting = {}
        return {name: arguments for name, arguments in checks.items() if name not in self._started}

    def abandon(self) -> None:
        """End the recording as incomplete, if the body never ran."""
        self._waiting = {}
        with suppress(_Unfinished), self.running:
            raise _Unfinished


class _Unfinished(Exception):
    """Unwinds the recorders as a failed body would, so that no rule judges their records."""
