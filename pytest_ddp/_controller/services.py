"""What every use of ranks needs from the session: a group, a time limit, a place for output."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import OPTIONS
from pytest_ddp._config.settings import DEFAULT_TIMEOUT, Settings
from pytest_ddp._controller.group import Group, GroupKind
from pytest_ddp._controller.output import Output
from pytest_ddp._controller.pool import Pool
from pytest_ddp._controller.starter import Starter
from pytest_ddp._controller.waiter import Attendance
from pytest_ddp._gpu.leases import LeaseError
from pytest_ddp._gpu.placement import Placement, place
from pytest_ddp._multinode.cluster import Cluster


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
        self.output = Output(self.config, self.starter.sources.basetemp)
        self._folder_numbers = itertools.count()

    def cluster_for(self, settings: Settings, *, driven: bool) -> Cluster | None:
        """Functions are pickled, and drawn environments imitate nodes, so both stay local."""
        return None if driven or settings.env else self.starter.cluster

    def place(self, settings: Settings, *, driven: bool) -> Placement:
        cluster, size = self.cluster_for(settings, driven=driven), settings.world_size
        if cluster is None:
            return place(settings, self.options, self.starter.sources.inventory)
        if size > cluster.size:
            obstacle = f"the test needs {size} ranks; there are {cluster.description}"
            return Placement("gloo", 0, "", obstacle)
        return place(settings, self.options, cluster.inventory(size))

    def require(self, settings: Settings, *, driven: bool) -> Placement:
        """Ends the test if it cannot run here."""
        __tracebackhide__ = True
        placement = self.place(settings, driven=driven)
        if placement.obstacle and placement.gpus and self.options.require_gpus:
            pytest.fail(f"--ddp-require-gpus: {placement.obstacle}", pytrace=False)
        if placement.obstacle:
            raise compat.skip_of_the_test(placement.obstacle)
        return placement

    def require_any_gpu(self, settings: Settings, *, driven: bool) -> None:
        """Before a `skipif` on torch.cuda can make a runner with no GPU at all look green."""
        __tracebackhide__ = True
        if self.options.require_gpus and not self.starter.sources.inventory.gpus:
            self.require(settings, driven=driven)

    def acquire(self, item: pytest.Item, settings: Settings, *, driven: bool) -> Group:
        __tracebackhide__ = True
        placement = self.require(settings, driven=driven)
        kind = GroupKind(
            settings.world_size,
            placement.backend,
            placement.gpus,
            settings.env,
            settings.init,
            settings.check_collectives,
            driven,
            spread=self.cluster_for(settings, driven=driven) is not None,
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

    def new_shared_folder(self, item: pytest.Item, kind: GroupKind) -> str:
        """A name only: the ranks make the folder if the test asks for it. Empty if they cannot."""
        cluster, sources = self.starter.cluster, self.starter.sources
        if cluster and kind.spread and not cluster.apart.isdisjoint(range(kind.world_size)):
            return ""
        name = re.sub(r"\W", "_", item.name)[:30]
        base = sources.basetemp or Path(sources.best().launcher.scratch)
        return str(base / f"ddp-shared-{next(self._folder_numbers)}-{name}")
