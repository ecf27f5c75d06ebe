"""What surrounds the user's code in a rank: a test's body, an example, or a driven function."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, TypeVar

import torch

from pytest_ddp._common.faults import Fault
from pytest_ddp._compat import notices
from pytest_ddp._config.settings import Settings
from pytest_ddp._probe.injection import injecting
from pytest_ddp._rank import gpu
from pytest_ddp._rank.link import Link
from pytest_ddp.checks.watching import watching

T = TypeVar("T")
#: The result of an example that ended early on this rank, and so says nothing of its replica.
SET_ASIDE = object()


def run_body(action: Callable[[], T], device: torch.device, *, checks: Mapping[str, str]) -> T:
    """Run the user's code under the checks that it asked for, and wait for its GPU."""
    __tracebackhide__ = True
    with watching(checks) as call_off:
        if (result := action()) is SET_ASIDE:
            call_off()
    gpu.finish_work(device)
    return result


class FixtureWatch:
    """Runs `check_sync` from a test's first function-scoped fixture to the end of its body.

    The other checks push modes and patch functions, which must be undone in the reverse order. A
    fixture may do the same and outlast the body, so those start only with the body.
    """

    def __init__(self, checks: Mapping[str, str]) -> None:
        self._waiting = {name: asker for name, asker in checks.items() if name == "check_sync"}
        self._started: set[str] = set()
        #: The body runs inside this, whose exit gives the verdict.
        self.running = ExitStack()

    def start(self) -> None:
        """Start the check, unless it runs already or it is too late."""
        if checks := self._waiting:
            self._waiting, self._started = {}, set(checks)
            self.running.enter_context(watching(checks))

    def left_to_body(self, checks: Mapping[str, str]) -> dict[str, str]:
        """Return those of the checks that no fixture has started. None will from now on."""
        self._waiting = {}
        return {name: asker for name, asker in checks.items() if name not in self._started}

    def abandon(self) -> None:
        """End the check without a verdict, if the body never ran."""
        self._waiting = {}
        with suppress(_NoBody), self.running:
            raise _NoBody


class _NoBody(Exception):
    """Unwinds a watcher as a failed body would."""


def following_fixtures(settings: Settings | None) -> AbstractContextManager[object]:
    """Let `check_sync` see the models that a test's fixtures wrap."""
    stack = ExitStack()
    if settings is not None and settings.check_sync:
        from pytest_ddp.checks.replicas import ddp_models

        with notices.best_effort("check_sync"):  # The check reports that itself.
            stack.enter_context(ddp_models.following_fixtures())
    return stack


def injecting_faults(sent: list[list[Any]], link: Link) -> AbstractContextManager[None]:
    """Inject the faults of a request, and tell the controller of each."""
    if not sent:
        return nullcontext()
    faults = [Fault(kind, step=step, rank=rank) for kind, step, rank in sent]
    return injecting(faults, link.rank, link.tell_of_fault)
