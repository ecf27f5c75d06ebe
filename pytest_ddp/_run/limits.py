"""How long a test may take."""

from dataclasses import dataclass, replace

import pytest

from pytest_ddp._common import clock
from pytest_ddp._compat import plugins
from pytest_ddp._config.keys import OPTIONS
from pytest_ddp._config.settings import DEFAULT_TIMEOUT, Settings


@dataclass(frozen=True)
class Deadline:
    """A moment on the monotonic clock by which a step must end."""

    at: float
    #: The limit that the user set, for the report.
    seconds: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(clock.seconds() + seconds, seconds)


@dataclass(frozen=True)
class TimeLimit:
    """The seconds that a test has."""

    seconds: float = DEFAULT_TIMEOUT
    #: False under pytest-timeout's `func_only`.
    covers_fixtures: bool = True

    @property
    def for_fixtures(self) -> float:
        """The seconds for setting its fixtures up, and again for tearing them down."""
        return self.seconds if self.covers_fixtures else max(self.seconds, DEFAULT_TIMEOUT)


def time_limit(item: pytest.Item, settings: Settings | None) -> TimeLimit:
    """Return the limit from our marker or option, else pytest-timeout's, else the default.

    `settings` is None for an ordinary test, in whose teardown idle ranks may end a wider scope.
    """
    if settings is None:
        return TimeLimit(item.config.stash[OPTIONS].timeout or DEFAULT_TIMEOUT)
    if settings.timeout is not None:
        return TimeLimit(settings.timeout + settings.extra_seconds)
    limit = TimeLimit(*plugins.timeout_of(item) or ())
    return replace(limit, seconds=limit.seconds + settings.extra_seconds)
