"""Where ranks can run: on this machine, and on those of a launcher if there is one."""

import itertools
import re
from pathlib import Path

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import OPTIONS
from pytest_ddp._config.settings import Settings
from pytest_ddp._gpu.placement import Placement, place
from pytest_ddp._multinode.cluster import Cluster
from pytest_ddp._process.sources import Sources
from pytest_ddp._run.group import GroupKind


class Hosts:
    """Chooses the machines, the backend and the devices for a test.

    A `driven` test takes `ddp_group`, and runs outside its ranks.
    """

    def __init__(self, session: pytest.Session) -> None:
        self._options = session.config.stash[OPTIONS]
        #: Where this machine's ranks come from.
        self.sources = Sources(session)
        #: Set if a launcher has started pytest several times.
        self.cluster: Cluster | None = None
        self._folder_numbers = itertools.count()

    def place(self, settings: Settings, *, driven: bool) -> Placement:
        """Say on what a test would run, or why it cannot."""
        cluster, size = self._cluster_for(settings, driven=driven), settings.world_size
        if cluster is None:
            return place(settings, self._options, self.sources.inventory)
        if size > cluster.size:
            obstacle = f"the test needs {size} ranks; there are {cluster.description}"
            return Placement("gloo", 0, "", obstacle)
        return place(settings, self._options, cluster.inventory(size))

    def require(self, settings: Settings, *, driven: bool) -> GroupKind:
        """Return the kind of group that a test needs. Skip or fail it if there can be none."""
        __tracebackhide__ = True
        placement = self.place(settings, driven=driven)
        if placement.obstacle and placement.gpus and self._options.require_gpus:
            pytest.fail(f"--ddp-require-gpus: {placement.obstacle}", pytrace=False)
        if placement.obstacle:
            raise compat.skip_of_the_test(placement.obstacle)
        return GroupKind(
            settings.world_size,
            placement.backend,
            placement.gpus,
            settings.env,
            settings.init,
            settings.check_collectives,
            driven,
            spread=self._cluster_for(settings, driven=driven) is not None,
            hash_seeds=settings.hash_seeds,
            sandbox=settings.sandbox,
            wandb_variables=self.sources.wandb_variables if settings.reaches_wandb else {},
        )

    def require_any_gpu(self, settings: Settings, *, driven: bool) -> None:
        """Fail a test on a runner with no GPU at all, before its `skipif` makes that look green."""
        __tracebackhide__ = True
        if self._options.require_gpus and not self.sources.inventory.gpus:
            self.require(settings, driven=driven)

    def new_shared_folder(self, item: pytest.Item, kind: GroupKind) -> str:
        """Name the test's `ddp_tmp_path`, for the ranks to make. Empty if they share no folder."""
        cluster, sources = self.cluster, self.sources
        if cluster and kind.spread and not cluster.unshared.isdisjoint(range(kind.world_size)):
            return ""
        name = re.sub(r"\W", "_", item.name)[:30]
        base = sources.basetemp or Path(sources.best().server.scratch)
        base = Path(kind.sandbox.basetemp) if kind.sandbox else base
        return str(base / f"ddp-shared-{next(self._folder_numbers)}-{name}")

    def _cluster_for(self, settings: Settings, *, driven: bool) -> Cluster | None:
        """Functions are pickled, and drawn environments imitate nodes, so both stay local."""
        return None if driven or settings.env else self.cluster
