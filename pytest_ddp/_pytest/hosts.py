"""Where a group's ranks run, on this machine or on a launcher's, and starting them there."""

import itertools
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_ddp._common.environment import loopback_variables
from pytest_ddp._compat import coverage
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import CURRENT_ITEM, OPTIONS, SETTINGS
from pytest_ddp._config.settings import Settings
from pytest_ddp._gpu.placement import Placement, place
from pytest_ddp._multinode.cluster import Cluster
from pytest_ddp._process.assignments import RankAssignment, local_assignments, reserve_port
from pytest_ddp._process.sources import Source, Sources, recollect
from pytest_ddp._protocol.requests import Join, Recollect
from pytest_ddp._pytest.prompts import debugger_options
from pytest_ddp._pytest.sandboxes import coverage_in
from pytest_ddp._run.group import GroupKind, RankGroup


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


@dataclass(frozen=True)
class _Plan:
    """Who each rank is, where each comes from, and where they meet."""

    assignments: list[RankAssignment]
    #: None for a rank on this machine whose source depends on its variables.
    sources: list[Source | None]
    #: For each rank, as in `Join.store`.
    stores: list[str | list[Any]]


class Starter:
    """Starts the processes of each new group."""

    def __init__(self, session: pytest.Session, hosts: Hosts) -> None:
        self._session = session
        self._hosts = hosts
        self._numbers = itertools.count()
        self._lasting_port: socket.socket | None = None
        self._coverage = coverage.describe(session.config)

    def start(self, group: RankGroup) -> None:
        """Start the ranks, without waiting for them."""
        kind, number = group.kind, next(self._numbers)
        port, own = self._reserve_port(group), self._sources_by_rank(group)
        plan = (self._spread if kind.spread else self._local)(group, number, own)
        all_variables = [
            a.variables | self._rendezvous(group, a.rank, port) for a in plan.assignments
        ]
        for rank, variables in enumerate(all_variables):
            if plan.sources[rank] is None:  # First for all, so that they collect side by side.
                own[rank].prepare(rank, variables)
        joins = []
        for rank, (assignment, variables) in enumerate(
            zip(plan.assignments, all_variables, strict=True)
        ):
            source = plan.sources[rank] or own[rank].for_rank(rank, variables)
            base = Path(kind.sandbox.basetemp) if kind.sandbox else source.basetemp
            group.ranks.append(source.start(rank, variables))
            group.ranks[-1].is_remote = kind.spread and rank > 0
            joins.append(
                Join(
                    rank=rank,
                    local_rank=assignment.local_rank,
                    world_size=kind.world_size,
                    device=assignment.device,
                    backend=kind.backend,
                    init=kind.init,
                    check_collectives=kind.check_collectives,
                    variables=variables,
                    store=plan.stores[rank],
                    relay_port=source.relay_port,
                    basetemp=str(base / f"ddp-{number}-rank{rank}") if base else None,
                    coverage=coverage_in(kind.sandbox, self._coverage),
                    recollect=self._recollect(source, group.single_use),
                    debugger=debugger_options(self._session.config),
                    sandbox=kind.sandbox,
                    wandb_variables=kind.wandb_variables,
                )
            )
        group.send_joins(joins)

    def close(self) -> None:
        if self._lasting_port is not None:
            self._lasting_port.close()

    def _sources_by_rank(self, group: RankGroup) -> list[Sources]:
        seeds, sources = group.kind.hash_seeds, self._hosts.sources
        ranks = range(group.kind.world_size)
        return [sources.with_hash_seed(seeds, rank) if seeds else sources for rank in ranks]

    def _reserve_port(self, group: RankGroup) -> int:
        """Return the group's MASTER_PORT. Templates may have read it, and then it never changes."""
        if self._hosts.sources.rank_templates is None and not group.kind.hash_seeds:
            holder = group.resources.enter_context(reserve_port())
        else:
            holder = self._lasting_port = self._lasting_port or reserve_port()
        return int(holder.getsockname()[1])

    def _local(self, group: RankGroup, number: int, own: list[Sources]) -> _Plan:
        """Plan ranks that are all on this machine, and meet through a file."""
        kind = group.kind
        # A library may read its rank as it is imported, which the template has already done.
        sources = [one.clean() if kind.env else None for one in own]
        store = _store_file(group, number, sources[0] or own[0].best())
        gpus = group.lease.gpus if group.lease else ()
        assignments = local_assignments(kind.world_size, kind.env, gpus)
        return _Plan(assignments, sources, [store] * kind.world_size)

    def _spread(self, group: RankGroup, number: int, own: list[Sources]) -> _Plan:
        """Plan a rank for each of a launcher's processes."""
        cluster, size = self._hosts.cluster, group.kind.world_size
        assert cluster is not None
        sources = [None, *cluster.sources[: size - 1]]
        assignments = cluster.assignments(size, on_gpus=group.kind.gpus > 0)
        if cluster.can_meet_at_a_file:
            return _Plan(assignments, sources, [_store_file(group, number, own[0].best())] * size)
        sockets = group.resources.enter_context(cluster.store(name := f"store-{number}"))
        return _Plan(assignments, sources, [[path, name] for path in sockets[:size]])

    def _rendezvous(self, group: RankGroup, rank: int, port: int) -> dict[str, str]:
        """Return the variables by which the user's own `init_process_group` finds the others."""
        cluster = self._hosts.cluster
        if cluster is None or cluster.on_loopback or not group.kind.spread:
            return loopback_variables(port, store_is_hosted=False)
        return cluster.rendezvous(rank, port)

    def _recollect(self, source: Source, single_use: bool) -> Recollect | None:
        """Say what a rank that lacks the controller's tests must collect."""
        if source.args is None:
            return None
        config, items = self._session.config, self._session.items
        wanted = [
            item
            for item in items
            if (SETTINGS in item.stash and not single_use)
            or item is config.stash.get(CURRENT_ITEM, None)
        ]
        return recollect(config, source.args, wanted)


def _store_file(group: RankGroup, number: int, source: Source) -> str:
    """Name a file for the group to meet at, in a folder that only this user can enter."""
    path = Path(source.server.scratch, f"store-{number}")
    group.resources.callback(path.unlink, missing_ok=True)
    return str(path)
