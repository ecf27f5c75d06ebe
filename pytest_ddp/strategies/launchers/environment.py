"""`RankEnvironment` describes a launch by its launcher and the number of ranks on each node."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from pytest_ddp._common.arguments import require_choice, require_count, require_flags
from pytest_ddp.strategies.launchers.catalog import LAUNCHERS
from pytest_ddp.strategies.launchers.placement import Placement, ProcessPosition, positions_in
from pytest_ddp.strategies.outcome import OutcomeKind
from pytest_ddp.strategies.support.description import Description


@dataclass(frozen=True)
class LaunchedRank:
    """The true ranks of one process, and the variables that its launcher gives it."""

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
        # Through `vars`, because the dataclass is frozen.
        vars(self).update(
            launcher=launcher,
            ranks_per_node=tuple(ranks_per_node) if several else (ranks_per_node,),  # type: ignore[arg-type]
            cyclic=cyclic,
            before_launch=before_launch,
        )
        self._require_valid_arguments()
        self._require_launcher_support()

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)

    @property
    def ranks(self) -> tuple[LaunchedRank, ...]:
        """The processes, in order of their true global rank."""
        return tuple(
            LaunchedRank(process.rank, process.local_rank, process.node_rank, self._env(process))
            for process in positions_in(self.ranks_per_node, cyclic=self.cyclic)
        )

    @property
    def determines_rank(self) -> bool:
        """Whether every process can read its global rank from its variables alone."""
        return LAUNCHERS[self.launcher].determines_rank_on.allows(self.ranks_per_node)

    @property
    def env_init(self) -> OutcomeKind:
        """What `init_process_group` makes of these variables, given no rank or world size."""
        seen = [(rank.env.get("RANK"), rank.env.get("WORLD_SIZE")) for rank in self.ranks]
        if any(None in pair for pair in seen):
            return "error"
        right = [(str(rank), str(self.world_size)) for rank in range(self.world_size)]
        return "correct" if seen == right else "silently wrong"

    def _env(self, process: ProcessPosition) -> dict[str, str]:
        launcher = LAUNCHERS[self.launcher]
        variables = launcher.inherited_variables(process)
        has_yet_to_launch = self.before_launch and process.local_rank == 0
        if not has_yet_to_launch:
            variables = variables | launcher.own_variables(process)
        return {name: str(value) for name, value in sorted(variables.items())}

    def _require_valid_arguments(self) -> None:
        require_choice("launcher", self.launcher, LAUNCHERS)
        require_flags(self, "cyclic", "before_launch")
        if not self.ranks_per_node:
            raise ValueError("ranks_per_node is empty; give a number for each node, such as [2, 2]")
        for count in self.ranks_per_node:
            require_count("the number of ranks on a node", count)

    def _require_launcher_support(self) -> None:
        launcher = LAUNCHERS[self.launcher]
        if not launcher.can_start.allows(self.ranks_per_node):
            raise ValueError(
                f"{self.launcher!r} needs {launcher.can_start.description}, "
                f"got ranks_per_node={self.ranks_per_node}"
            )
        for option, ability in (("cyclic", "can_cycle"), ("before_launch", "self_launching")):
            if getattr(self, option) and not getattr(launcher, ability):
                able = ", ".join(repr(n) for n, one in LAUNCHERS.items() if getattr(one, ability))
                raise ValueError(f"{option}=True is for {able}; not for {self.launcher!r}")


def launch_variants(name: str, placement: Placement) -> list[RankEnvironment]:
    """List the distinct launches of one placement by one launcher; none if it cannot start it."""
    launcher = LAUNCHERS[name]
    if not launcher.can_start.allows(placement):
        return []
    found = [RankEnvironment(name, placement)]
    # A cyclic launch differs only if some node before the last has several ranks.
    if launcher.can_cycle and max(placement[:-1], default=1) > 1:
        found.append(RankEnvironment(name, placement, cyclic=True))
    if launcher.self_launching:
        found.append(RankEnvironment(name, placement, before_launch=True))
    return found
