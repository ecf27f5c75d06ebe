"""`RankEnvironment`, the `rank_environments` strategy that draws one, and `resolve_rank`.

Every pytest run loads this module, so it imports Hypothesis only when the strategy is called.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from pytest_ddp._common.arguments import require_choice, require_count, require_flags
from pytest_ddp.strategies.launch_variables import (
    ANY,
    LAUNCHERS,
    ProcessPosition,
    RanksPerNode,
    balanced_placement,
    positions_in,
    select_launchers,
)
from pytest_ddp.strategies.values import OutcomeKind, PrintsAsCall

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

_MPI_RANKS = (
    "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "JSM_NAMESPACE_RANK",
)  # fmt: skip


@dataclass(frozen=True)
class LaunchedRank:
    """The true ranks of one process, and the variables that its launcher gives it."""

    rank: int
    local_rank: int
    node_rank: int
    env: dict[str, str]


@dataclass(frozen=True, repr=False, init=False)
class RankEnvironment(PrintsAsCall):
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
                able = ", ".join(repr(n) for n in LAUNCHERS if getattr(LAUNCHERS[n], ability))
                raise ValueError(f"{option}=True is for {able}; not for {self.launcher!r}")


def launch_variants(name: str, placement: RanksPerNode) -> list[RankEnvironment]:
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


def rank_environments(
    launchers: str | Iterable[str] | None = None,
    *,
    min_world_size: int = 2,
    max_world_size: int | None = None,
    min_nodes: int = 1,
    max_nodes: int | None = None,
) -> "SearchStrategy[RankEnvironment]":
    """Draw launches by the named `launchers`, or by all. They shrink to torchrun on one node.

    By default there are at most 8 ranks on at most 4 nodes, unless a lower bound asks for more.
    """
    from hypothesis import strategies as st

    names = select_launchers(launchers)
    nodes = _allowed_range("nodes", min_nodes, max_nodes, default_high=4)
    sizes = _allowed_range(
        "world_size", min_world_size, max_world_size, default_high=max(8, 2 * min_nodes)
    )
    shapes = {name: _shapes(name, sizes, nodes) for name in names}
    if not any(shapes.values()):
        needs = "; ".join(
            f"{name!r} needs {LAUNCHERS[name].can_start.description}" for name in names[:3]
        )
        raise ValueError(
            f"no launch has {sizes[0]} to {sizes[-1]} ranks on {nodes[0]} to {nodes[-1]} nodes "
            f"({needs}); widen the bounds"
        )
    return st.composite(_launches)({name: found for name, found in shapes.items() if found})


def _allowed_range(noun: str, low: int, high: int | None, default_high: int) -> range:
    """Validate the arguments `min_<noun>` and `max_<noun>`, and return the range between them."""
    require_count(f"min_{noun}", low)
    high = max(low, default_high) if high is None else high
    require_count(f"max_{noun}", high)
    if high < low:
        raise ValueError(f"max_{noun}={high} is below min_{noun}={low}; lower min_{noun} too")
    return range(low, high + 1)


def _shapes(name: str, sizes: range, node_counts: range) -> list[tuple[int, int]]:
    """List the (world size, number of nodes) pairs within the bounds that a launcher can start."""
    return [
        (size, nodes)
        for size in sizes
        for nodes in node_counts
        if nodes <= size and LAUNCHERS[name].can_start.allows(balanced_placement(size, nodes))
    ]


def _launches(draw: "DrawFn", shapes: dict[str, list[tuple[int, int]]]) -> RankEnvironment:
    """Draw a launcher, one of its (world size, number of nodes) pairs, and a launch of that."""
    from hypothesis import strategies as st

    name = draw(st.sampled_from(list(shapes)))
    size, nodes = draw(st.sampled_from(shapes[name]))
    placement = balanced_placement(size, nodes)
    if LAUNCHERS[name].can_start is ANY and 1 < nodes < size and draw(st.booleans()):
        # An uneven placement: each node has one rank, and each other rank goes to any node.
        homes = [draw(st.integers(0, nodes - 1)) for _ in range(size - nodes)]
        placement = tuple(1 + homes.count(node) for node in range(nodes))
    return draw(st.sampled_from(launch_variants(name, placement)))


def resolve_rank(environ: Mapping[str, str] | None = None) -> int:
    """Return the global rank according to `environ`, or `os.environ`. With no launcher it is 0.

    Raises LookupError where the variables show several nodes but no global rank.
    """
    environ = os.environ if environ is None else environ
    # Launchers nest, and a process inherits the variables of the outer ones. So those that usually
    # sit innermost are asked first, and Slurm, which wraps all others, last.
    for name in ("RANK", *_MPI_RANKS):
        if environ.get(name):
            return _read_number(environ, name)
    if environ.get("SLURM_PROCID") and _is_one_of_several_tasks(environ):
        return _read_number(environ, "SLURM_PROCID")
    if _read_number(environ, "NODE_RANK"):
        raise LookupError(
            f"NODE_RANK={environ['NODE_RANK']} gives no global rank without the number of "
            "processes on each earlier node; export RANK"
        )
    return _read_number(environ, "LOCAL_RANK" if environ.get("LOCAL_RANK") else "SLURM_PROCID")


def _is_one_of_several_tasks(environ: Mapping[str, str]) -> bool:
    """Return whether srun started this process itself, not a parent that numbers its children."""
    tasks = _read_number(environ, "SLURM_STEP_NUM_TASKS")
    return tasks > 1 and _read_number(environ, "WORLD_SIZE") in (0, tasks)


def _read_number(environ: Mapping[str, str], name: str) -> int:
    """Read a variable as a whole number. One that is unset or empty counts as 0."""
    value = environ.get(name) or "0"
    if not value.isdecimal():
        raise ValueError(f"{name}={value!r} is not a whole number; correct it or unset it")
    return int(value)
