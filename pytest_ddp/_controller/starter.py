"""Starting a group's ranks, and telling each who it is."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_ddp._common.environment import loopback_variables
from pytest_ddp._compat import coverage
from pytest_ddp._config.keys import CURRENT_ITEM, SETTINGS, file_key
from pytest_ddp._controller.group import Group, StepResult
from pytest_ddp._controller.waiter import Deadline
from pytest_ddp._multinode.cluster import Cluster
from pytest_ddp._process.assignments import RankAssignment, local_assignments
from pytest_ddp._process.client import START_TIMEOUT
from pytest_ddp._process.rendezvous import hosted_store, reserve_port
from pytest_ddp._process.sources import Source, Sources
from pytest_ddp._protocol.messages import Join, Recollect


@dataclass(frozen=True)
class _Plan:
    seats: list[RankAssignment]
    sources: list[Source]
    store: str | list[Any]


class Starter:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        config = session.config
        self.sources = Sources(config)
        #: Set if a launcher has started pytest several times.
        self.cluster: Cluster | None = None
        self._numbers = itertools.count()
        self._coverage = coverage.describe(contexts=config.getoption("cov_context", "") == "test")

    def start(self, group: Group, timeout: float) -> StepResult:
        """Start the ranks, and wait until they are connected."""
        kind, number = group.kind, next(self._numbers)
        port = group.resources.enter_context(reserve_port()).getsockname()[1]
        plan = self._spread(group) if kind.spread else self._local(group, number)
        joins = []
        for seat, source in zip(plan.seats, plan.sources, strict=True):
            rank, base = seat.rank, source.basetemp
            variables = seat.variables | self._rendezvous(group, rank, port)
            group.ranks.append(source.start(rank, variables))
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
                    store=plan.store,
                    relay_port=source.relay_port,
                    basetemp=str(base / f"ddp-{number}-rank{rank}") if base else None,
                    coverage=self._coverage,
                    recollect=self._recollect(source, group.single_use),
                )
            )
        return group.step(joins, Deadline.after(max(timeout, START_TIMEOUT)))

    def _local(self, group: Group, number: int) -> _Plan:
        kind = group.kind
        # A library may read its rank as it is imported, which the template has behind it.
        source = self.sources.clean() if kind.env else self.sources.best()
        store = os.path.join(source.launcher.scratch, f"store-{number}")
        group.remove_at_close(store)
        seats = local_assignments(
            kind.world_size, kind.env, group.lease.gpus if group.lease else ()
        )
        return _Plan(seats, [source] * kind.world_size, store)

    def _spread(self, group: Group) -> _Plan:
        cluster, size = self.cluster, group.kind.world_size
        assert cluster is not None
        port = group.resources.enter_context(hosted_store(on_loopback=cluster.on_loopback))
        sources = [self.sources.best(), *cluster.sources[: size - 1]]
        return _Plan(
            cluster.seats(size, on_gpus=group.kind.gpus > 0), sources, [cluster.host, port]
        )

    def _rendezvous(self, group: Group, rank: int, port: int) -> dict[str, str]:
        if self.cluster is None or self.cluster.on_loopback or not group.kind.spread:
            return loopback_variables(port, store_is_hosted=False)
        return self.cluster.rendezvous(rank, port)

    def _recollect(self, source: Source, single_use: bool) -> Recollect | None:
        if source.args is None:
            return None
        config, items = self._session.config, self._session.items
        wanted = [
            item
            for item in items
            if (SETTINGS in item.stash and not single_use)
            or item is config.stash.get(CURRENT_ITEM, None)
        ]
        return Recollect(
            args=source.args,
            files=sorted({file_key(item) for item in wanted}),
            workerinput=getattr(config, "workerinput", None),
        )
