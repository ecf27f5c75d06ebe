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
from pytest_ddp.controller.watchdog import Attendance
from pytest_ddp.core.placement import Placement, place
from pytest_ddp.core.settings import DEFAULT_TIMEOUT, Settings
from pytest_ddp.keys import OPTIONS
from pytest_ddp.launch.leases import LeaseError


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
        self.pool = Pool(self.starter, self.options)
        self.output = Output(self.config, self.starter.basetemp)
        self._folder_numbers = itertools.count()

    def place(self, settings: Settings) -> Placement:
        return place(settings, self.options, self.starter.sources.inventory)

    def require(self, settings: Settings) -> Placement:
        """Ends the test if it cannot run here."""
        __tracebackhide__ = True
        placement = self.place(settings)
        if placement.obstacle and self.options.require_gpus:
            pytest.fail(f"--ddp-require-gpus: {placement.obstacle}", pytrace=False)
        if placement.obstacle:
            pytest.skip(placement.obstacle)
        return placement

    def acquire(self, item: pytest.Item, settings: Settings, *, driven: bool) -> Group:
        __tracebackhide__ = True
        placement = self.require(settings)
        kind = GroupKind(
            settings.world_size,
            placement.backend,
            placement.gpus,
            settings.env,
            settings.init,
            settings.check_collectives,
            driven,
        )
        timeout = self.time_limit(item, settings).seconds
        # Without records, nobody knows what calls the test has left open.
        single_use = settings.fresh or not settings.check_collectives or settings.env is not None
        try:
            return self.pool.acquire(kind, single_use=single_use, timeout=timeout)
        except LeaseError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def attending(self, group: Group) -> Attendance:
        return Attendance(lambda: self.output.follow(group.ranks))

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
