"""What every use of ranks needs from the session: a group, a time limit, a place for output."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_ddp.controller.group import Group, GroupKind
from pytest_ddp.controller.output import Output
from pytest_ddp.controller.pool import Pool
from pytest_ddp.controller.starter import Starter
from pytest_ddp.core.settings import DEFAULT_TIMEOUT, Settings
from pytest_ddp.keys import OPTIONS
from pytest_ddp.launch.devices import place


@dataclass(frozen=True)
class TimeLimit:
    seconds: float = DEFAULT_TIMEOUT
    #: False under pytest-timeout's `func_only`.
    covers_fixtures: bool = True

    @property
    def fixtures(self) -> float:
        return self.seconds if self.covers_fixtures else max(self.seconds, DEFAULT_TIMEOUT)


#: What pytest-timeout would allow a test.
PYTEST_TIMEOUT = pytest.StashKey[TimeLimit]()


class Services:
    def __init__(self, session: pytest.Session) -> None:
        self.config = session.config
        self.options = self.config.stash[OPTIONS]
        self.starter = Starter(session)
        self.pool = Pool(self.starter, self.options.max_world_size)
        self.output = Output(self.config, self.starter.basetemp)
        self._folder_numbers = itertools.count()

    def backend_for(self, settings: Settings) -> str:
        """Skips the test if this machine cannot run it."""
        __tracebackhide__ = True
        placement = place(settings.backend, settings.world_size)
        if placement.obstacle:
            pytest.skip(placement.obstacle)
        return placement.backend

    def acquire(self, item: pytest.Item, settings: Settings, *, driven: bool) -> Group:
        __tracebackhide__ = True
        kind = GroupKind(
            settings.world_size,
            self.backend_for(settings),
            settings.init,
            settings.check_collectives,
            driven,
        )
        timeout = self.time_limit(item, settings).seconds
        # Without records, nobody knows what calls the test has left open.
        single_use = settings.fresh or not settings.check_collectives
        return self.pool.acquire(kind, single_use=single_use, timeout=timeout)

    def time_limit(self, item: pytest.Item, settings: Settings | None) -> TimeLimit:
        if settings is None:
            return TimeLimit(self.options.timeout or DEFAULT_TIMEOUT)
        if settings.timeout is not None:
            return TimeLimit(settings.timeout)
        return item.stash.get(PYTEST_TIMEOUT, TimeLimit())

    def new_shared_folder(self, item: pytest.Item) -> Path:
        """A name only: the ranks make the folder if the test asks for it."""
        name = re.sub(r"\W", "_", item.name)[:30]
        base = self.starter.basetemp or Path(self.starter.sources.best().launcher.scratch)
        return base / f"ddp-shared-{next(self._folder_numbers)}-{name}"
