"""Where a group's ranks run, on this machine or on a launcher's, and starting them there."""

import itertools
import re
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_ddp._common.environment import loopback_variables
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import coverage
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import CURRENT_ITEM, OPTIONS, READS, SETTINGS
from pytest_ddp._config.settings import Layout, Settings
from pytest_ddp._gpu import pytests_view
from pytest_ddp._gpu.leases import Lease
from pytest_ddp._gpu.placement import Placement, place
from pytest_ddp._multinode.cluster import Cluster
from pytest_ddp._process.assignments import local_assignments
from pytest_ddp._process.rendezvous import reserve_port
from pytest_ddp._process.sources import RankSource, Sources
from pytest_ddp._protocol.requests import Join, Recollect, Teardown
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._pytest.node_disks import NodeDisks
from pytest_ddp._pytest.prompts import debugger_options
from pytest_ddp._pytest.sandboxes import coverage_in
from pytest_ddp._run.group import GroupState, RankGroup
from pytest_ddp._run.supervisor import Onlookers, RequestResult

_MOST_NAMED = 10


@dataclass(frozen=True)
class GroupKind:
    """What two tests must have in common to share ranks."""

    layout: Layout
    backend: str
    #: How many real GPUs the ranks use between them.
    gpus: int
    init: bool
    check_collectives: bool
    #: For `ddp_group`, whose functions should not see the fixtures of other tests.
    driven: bool
    #: One rank for each of a launcher's processes, rather than all on this machine.
    spread: bool
    #: As in `Settings`.
    hash_seeds: str = ""
    sandbox: Sandbox | None = None
    #: As in `Join`. It holds the user's key.
    wandb_variables: dict[str, str | None] = field(default_factory=dict, repr=False)
    #: The ranks collect as if they saw all the GPUs that pytest sees.
    has_pytests_view: bool = False

    @property
    def world_size(self) -> int:
        return self.layout.world_size


class PooledGroup(RankGroup):
    """A group that is lent to tests."""

    def __init__(self, kind: GroupKind, onlookers: Onlookers, *, single_use: bool) -> None:
        super().__init__(onlookers)
        self.kind = kind
        #: It is started for one test, and serves no other.
        self.single_use = single_use
        self.lease: Lease | None = None
        #: The collection nodes, outermost first, whose fixtures the ranks hold.
        self.held: list[Any] = []
        #: The tests that it has been lent to; the current or most recent one is last.
        self.tests: list[pytest.Item] = []

    @property
    def is_reusable(self) -> bool:
        return self.state is GroupState.READY and not self.single_use

    def tear_down(self, request: Teardown, seconds: float) -> RequestResult:
        result = super().tear_down(request, seconds)
        del self.held[request.keep :]
        return result

    def note_on_earlier_tests(self) -> str:
        """Name the tests before the latest, one of which may be why it fails. Empty if none."""
        if not (earlier := self.tests[-2::-1]):
            return ""
        names = ", ".join(test.nodeid for test in earlier[:_MOST_NAMED])
        more = f" and {len(earlier) - _MOST_NAMED} more" if earlier[_MOST_NAMED:] else ""
        return (
            f"These ranks had run other tests, the latest first: {names}{more}. If this test "
            "passes on its own, one of those left state behind; ddp(fresh=True) gives a test "
            "new ranks."
        )


class Hosts:
    """Chooses the machines, the backend and the devices for a test, and starts its ranks there.

    A `driven` test takes `ddp_group`, and runs outside its ranks.
    """

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._options = session, session.config.stash[OPTIONS]
        #: Where this machine's ranks come from.
        self.sources = Sources(session)
        self.disks = NodeDisks(session.config)
        #: Set if a launcher has started pytest several times.
        self.cluster: Cluster | None = None
        #: How ranks measure coverage, if they do.
        self.coverage = coverage.describe(session.config)
        self._folder_numbers, self._group_numbers = itertools.count(), itertools.count()
        self._lasting_port: socket.socket | None = None
        self._pytests_view = pytests_view.variable_for(os.environ)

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
            settings.layout,
            placement.backend,
            placement.gpus,
            settings.init,
            settings.check_collectives,
            driven,
            spread=self._cluster_for(settings, driven=driven) is not None,
            hash_seeds=settings.hash_seeds,
            sandbox=settings.sandbox,
            wandb_variables=self.sources.wandb_variables if settings.reaches_wandb else {},
        )

    def with_pytests_gpus(self, kind: GroupKind, settings: Settings) -> GroupKind:
        """Return the kind for a test that such ranks lack, as one that exists only with a GPU.

        Ranks that would be on the CPU share the GPUs under Gloo, unless the test names a device.
        """
        gpus = kind.gpus
        if not (gpus or kind.spread) and kind.backend == "gloo" and settings.device == "auto":
            gpus = min(kind.world_size, len(self.sources.inventory.gpus))
        return replace(kind, gpus=gpus, has_pytests_view=True)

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
        base = sources.basetemp or Path(sources.best().scratch)
        base = Path(kind.sandbox.basetemp) if kind.sandbox else base
        return str(base / f"ddp-shared-{next(self._folder_numbers)}-{name}")

    def _cluster_for(self, settings: Settings, *, driven: bool) -> Cluster | None:
        """Functions are pickled, and imitations need no other machine, so both stay local."""
        is_imitated = settings.env or settings.device == "virtual" or settings.layout.node_names
        return None if driven or is_imitated else self.cluster

    def _imports_apart(self, layout: Layout) -> bool:
        """Say whether ranks must import for themselves, to have their GPUs or their host name."""
        lacks_gpus = bool(layout.virtual_gpus) and self._options.device != "virtual"
        return lacks_gpus or bool(layout.node_names)

    def ranks_apply_marks(self, settings: Settings) -> bool:
        """Say whether the conditions of `skipif` and `xfail` may come out otherwise in a rank."""
        may_differ = self._session.config.stash[READS].may_change_marks
        may_differ = may_differ or self._imports_apart(settings.layout)
        return may_differ and not self.place(settings, driven=False).obstacle

    def describe_start(self, settings: Settings) -> str:
        is_apart = self._imports_apart(settings.layout) and not self.sources.spawns
        return "import for themselves" if is_apart else self.sources.description

    def coverage_of(self, layout: Layout, sandbox: Sandbox | None) -> dict[str, Any] | None:
        """Return the settings with which a run's ranks measure coverage, if they do."""
        return coverage_in(self.disks.around(layout, sandbox), self.coverage)

    def close(self) -> None:
        if self._lasting_port is not None:
            self._lasting_port.close()
        self.sources.close()
        self.disks.close()

    def start(self, group: PooledGroup) -> None:
        """Start the group's ranks, and tell each who it is. It does not wait for them."""
        kind, number = group.kind, next(self._group_numbers)
        ranks, cluster = range(kind.world_size), self.cluster if kind.spread else None
        if cluster:
            assignments = cluster.assignments(kind.world_size, on_gpus=kind.gpus > 0)
        else:
            gpus = group.lease.gpus if group.lease else ()
            assignments = local_assignments(kind.layout, gpus)
        port, variables = self._reserve_port(group), []
        view = self._pytests_view if kind.has_pytests_view else {}
        for assignment in assignments:
            # By these, the user's own `init_process_group` finds the other ranks.
            rendezvous = loopback_variables(port, store_is_hosted=False)
            if cluster and not cluster.on_loopback:
                rendezvous = cluster.rendezvous(assignment.rank, port)
            variables.append(assignment.variables | rendezvous | view)
        sources = self._sources_of_ranks(kind, variables)
        disks = self.disks.prepare(kind.layout, kind.sandbox)  # Templates outlast them.
        variables = [own | disks for own in variables]
        stores = self._stores(group, f"store-{number}", sources[0])
        joins = []
        for rank, source, assignment in zip(ranks, sources, assignments, strict=True):
            base = Path(kind.sandbox.basetemp) if kind.sandbox else source.basetemp
            group.ranks.append(source.start(rank, variables[rank]))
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
                    variables=variables[rank],
                    store=stores[rank],
                    relay_port=source.relay_port,
                    basetemp=str(base / f"ddp-{number}-rank{rank}") if base else None,
                    coverage=self.coverage_of(kind.layout, kind.sandbox),
                    recollect=self._recollect(source, group.single_use),
                    debugger=debugger_options(self._session.config),
                    sandbox=kind.sandbox,
                    wandb_variables=kind.wandb_variables,
                )
            )
        group.send_joins(joins)

    def _sources_of_ranks(
        self, kind: GroupKind, variables: list[dict[str, str]]
    ) -> list[RankSource]:
        """Return where each rank comes from. Under a launcher, only rank 0 is on this machine."""
        remote = self.cluster.sources[: kind.world_size - 1] if self.cluster and kind.spread else []
        local = [self.sources] * (kind.world_size - len(remote))
        if kind.hash_seeds:
            local = [self.sources.with_hash_seed(kind.hash_seeds, n) for n in range(len(local))]
        elif self._imports_apart(kind.layout):
            local = [self.sources.with_imitations()] * len(local)
        if kind.layout.env:  # A library may read its rank on import, which the template has done.
            return [sources.clean() for sources in local]
        for rank, sources in enumerate(local):  # First for all, so that they collect side by side.
            sources.prepare(rank, variables[rank])
        return [*(own.for_rank(rank, variables[rank]) for rank, own in enumerate(local)), *remote]

    def _stores(self, group: PooledGroup, name: str, first: RankSource) -> list[str | list[Any]]:
        """Return where each rank meets the others, as in `Join.store`."""
        cluster, size = self.cluster, group.kind.world_size
        if cluster and group.kind.spread and not cluster.can_meet_at_a_file:
            sockets = group.resources.enter_context(cluster.store(name))
            return [[path, name] for path in sockets[:size]]
        file = Path(first.scratch, name)
        group.resources.callback(file.unlink, missing_ok=True)
        return [str(file)] * size

    def _reserve_port(self, group: PooledGroup) -> int:
        """Return the group's MASTER_PORT. Templates may have read it, and then it never changes."""
        has_templates = self.sources.has_rank_templates or group.kind.hash_seeds
        if not (has_templates or self._imports_apart(group.kind.layout)):
            holder = group.resources.enter_context(reserve_port())
        else:
            holder = self._lasting_port = self._lasting_port or reserve_port()
        return int(holder.getsockname()[1])

    def _recollect(self, source: RankSource, single_use: bool) -> Recollect | None:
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
        return self.sources.recollect(source.args, wanted)
