"""Starting a group's ranks, and telling each who it is."""

import itertools
import os

import pytest

from pytest_ddp.compat import coverage
from pytest_ddp.compat import pytest as compat
from pytest_ddp.controller.group import Group, GroupKind, StepResult
from pytest_ddp.controller.sources import Sources
from pytest_ddp.controller.watchdog import Deadline
from pytest_ddp.core.environment import loopback_variables
from pytest_ddp.core.messages import Join, Recollect
from pytest_ddp.core.seats import local_seats
from pytest_ddp.keys import CURRENT_ITEM, SETTINGS
from pytest_ddp.launch.launcher import START_TIMEOUT
from pytest_ddp.launch.rendezvous import reserve_port


class Starter:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        config = session.config
        self.sources = Sources(config)
        self.basetemp = compat.basetemp(config)
        self._numbers = itertools.count()
        self._coverage = coverage.describe(contexts=config.getoption("cov_context", "") == "test")

    def new_group(self, kind: GroupKind, *, single_use: bool) -> Group:
        # A library may read its rank as it is imported, which the template has behind it.
        source = self.sources.clean() if kind.env else self.sources.best()
        return Group(kind, source, single_use=single_use)

    def start(self, group: Group, timeout: float) -> StepResult:
        """Start the ranks, and wait until they are connected."""
        source, kind, number = group.source, group.kind, next(self._numbers)
        port = group.resources.enter_context(reserve_port()).getsockname()[1]
        store_path = os.path.join(source.launcher.scratch, f"store-{number}")
        group.remove_at_close(store_path)
        recollect = self._recollect(group.single_use) if source.collects_again else None
        joins = []
        for seat in local_seats(kind.world_size, kind.env, group.lease.gpus if group.lease else ()):
            rank = seat.rank
            variables = seat.variables | loopback_variables(port, store_is_hosted=False)
            group.ranks.append(source.start(rank, variables))
            basetemp = str(self.basetemp / f"ddp-{number}-rank{rank}") if self.basetemp else None
            joins.append(
                Join(
                    rank=rank,
                    local_rank=seat.local_rank,
                    world_size=kind.world_size,
                    device=seat.device,
                    backend=kind.backend,
                    init=kind.init,
                    check_collectives=kind.check_collectives,
                    launcher=variables,
                    store_path=store_path,
                    basetemp=basetemp,
                    coverage=self._coverage,
                    recollect=recollect,
                )
            )
        return group.step(joins, Deadline.after(max(timeout, START_TIMEOUT)))

    def _recollect(self, single_use: bool) -> Recollect:
        config, items = self._session.config, self._session.items
        wanted = [
            item
            for item in items
            if (SETTINGS in item.stash and not single_use)
            or item is config.stash.get(CURRENT_ITEM, None)
        ]
        return Recollect(
            args=[os.fspath(arg) for arg in config.invocation_params.args],
            files=sorted({str(item.path) for item in wanted}),
            workerinput=getattr(config, "workerinput", None),
        )
