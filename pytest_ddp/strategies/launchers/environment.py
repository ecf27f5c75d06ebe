"""A launch, described by its launcher and its layout."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from pytest_ddp._common.arguments import require_choice, require_count, require_flags
from pytest_ddp.strategies.launchers.catalog import LAUNCHERS
from pytest_ddp.strategies.launchers.placement import Place, place
from pytest_ddp.strategies.support.description import Description, Kind


@dataclass(frozen=True)
class LaunchedRank:
    """Who a process truly is, and the variables that its launcher gives it."""

    rank: int
    local_rank: int
    node_rank: int
    env: dict[str, str]


@dataclass(frozen=True, repr=False, init=False)
class RankEnvironment(Description):
    """The variables of every process of one launch.

    `ranks_per_node` has a number for each node; a bare number means one node. So
    `RankEnvironment("srun", [2, 2], cyclic=True)` is `srun -N2 -n4 -m cyclic`.

    Lightning's launcher is the first process of each node, and sets its own variables only
    when it starts the others. With `before_launch=True`, that process does not have them yet.
    """

    launcher: str
    ranks_per_node: tuple[int, ...]
    _: KW_ONLY
    cyclic: bool = False
    before_launch: bool = False

    def __init__(
        self,
        launcher: str,
        ranks_per_node: int | Sequence[int] = 2,
        *,
        cyclic: bool = False,
        before_launch: bool = False,
    ) -> None:
        several = isinstance(ranks_per_node, list | tuple)
        vars(self).update(
            launcher=launcher,
            ranks_per_node=tuple(ranks_per_node) if several else (ranks_per_node,),  # type: ignore[arg-type]
            cyclic=cyclic,
            before_launch=before_launch,
        )
        self._check_arguments()
        self._check_launcher_can()

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)

    @property
    def ranks(self) -> tuple[LaunchedRank, ...]:
        """The processes, in order of their true global rank."""
        return tuple(
            LaunchedRank(process.rank, process.local_rank, process.node_rank, self._env(process))
            for process in place(self.ranks_per_node, cyclic=self.cyclic)
        )

    @property
    def determines_rank(self) -> bool:
        """Whether every process can read its global rank from its variables alone."""
        return LAUNCHERS[self.launcher].determined_on.allows(self.ranks_per_node)

    @property
    def env_init(self) -> Kind:
        """What `init_process_group` makes of these variables, given no rank or world size."""
        seen = [(rank.env.get("RANK"), rank.env.get("WORLD_SIZE")) for rank in self.ranks]
        if any(None in pair for pair in seen):
            return "error"
        true = [(str(rank), str(self.world_size)) for rank in range(self.world_size)]
        return "correct" if seen == true else "silently wrong"

    def _env(self, process: Place) -> dict[str, str]:
        launcher = LAUNCHERS[self.launcher]
        own = {} if self.before_launch and process.local_rank == 0 else launcher.own(process)
        return {name: str(value) for name, value in sorted((launcher.outer(process) | own).items())}

    def _check_arguments(self) -> None:
        require_choice("launcher", self.launcher, LAUNCHERS)
        require_flags(self, "cyclic", "before_launch")
        if not self.ranks_per_node:
            raise ValueError("ranks_per_node is empty; give a number for each node, such as [2, 2]")
        for count in self.ranks_per_node:
            require_count("the number of ranks on a node", count)

    def _check_launcher_can(self) -> None:
        launcher = LAUNCHERS[self.launcher]
        if not launcher.starts.allows(self.ranks_per_node):
            raise ValueError(
                f"{self.launcher!r} needs {launcher.starts.words}, "
                f"got ranks_per_node={self.ranks_per_node}"
            )
        for option, ability in (("cyclic", "can_cycle"), ("before_launch", "self_launching")):
            if getattr(self, option) and not getattr(launcher, ability):
                able = ", ".join(repr(n) for n, one in LAUNCHERS.items() if getattr(one, ability))
                raise ValueError(f"{option}=True is for {able}; not for {self.launcher!r}")


def layouts(world_size: int, nodes: int) -> Iterator[tuple[int, ...]]:
    """Every way to put `world_size` ranks on `nodes` nodes, leaving none empty."""
    if nodes == 1:
        yield (world_size,)
        return
    for first in range(world_size - nodes + 1, 0, -1):
        yield from ((first, *rest) for rest in layouts(world_size - first, nodes - 1))


def variants(name: str, counts: tuple[int, ...]) -> list[RankEnvironment]:
    """The launches of one layout by one launcher; none if it cannot start that layout."""
    launcher = LAUNCHERS[name]
    if not launcher.starts.allows(counts):
        return []
    found = [RankEnvironment(name, counts)]
    if launcher.can_cycle and max(counts[:-1], default=1) > 1:
        found.append(RankEnvironment(name, counts, cyclic=True))
    if launcher.self_launching:
        found.append(RankEnvironment(name, counts, before_launch=True))
    return found
