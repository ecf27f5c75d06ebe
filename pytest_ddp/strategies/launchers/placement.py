"""Placements, which say how many ranks run on each node, and the position of each rank in one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

#: The number of ranks on each node.
Placement = tuple[int, ...]


@dataclass(frozen=True)
class PlacementRule:
    """A condition on placements, such as a launcher's need for equally full nodes."""

    #: The words that follow "needs" in an error message.
    description: str
    allows: Callable[[Placement], bool]


ANY = PlacementRule("any placement", lambda placement: True)
EVEN = PlacementRule(
    "the same number of ranks on every node", lambda placement: len(set(placement)) == 1
)
ONE_NODE = PlacementRule("one node", lambda placement: len(placement) == 1)
ONE_PER_NODE = PlacementRule("one rank on each node", lambda placement: set(placement) == {1})
ONE_RANK = PlacementRule("one rank", lambda placement: placement == (1,))


@dataclass(frozen=True)
class ProcessPosition:
    """Where one process is in a launch."""

    rank: int
    local_rank: int
    node_rank: int
    #: The global ranks on each node of the launch.
    nodes: tuple[tuple[int, ...], ...]
    #: Whether ranks were dealt to the nodes in turn, rather than filling one node after another.
    cyclic: bool

    @property
    def placement(self) -> Placement:
        return tuple(len(node) for node in self.nodes)

    @property
    def world_size(self) -> int:
        return sum(self.placement)

    @property
    def local_size(self) -> int:
        return len(self.nodes[self.node_rank])


def positions_in(placement: Placement, *, cyclic: bool) -> list[ProcessPosition]:
    """Return the position of each rank, in order. A cyclic launch skips the nodes that are full."""
    slots = [(node, local) for node, count in enumerate(placement) for local in range(count)]
    if cyclic:
        slots.sort(key=lambda slot: (slot[1], slot[0]))
    nodes = tuple(
        tuple(rank for rank, (home, _) in enumerate(slots) if home == node)
        for node in range(len(placement))
    )
    return [
        ProcessPosition(rank, local, node, nodes, cyclic)
        for rank, (node, local) in enumerate(slots)
    ]


def all_placements(world_size: int, nodes: int) -> Iterator[Placement]:
    """Yield every way to put `world_size` ranks on `nodes` nodes, leaving none empty."""
    if nodes == 1:
        yield (world_size,)
        return
    for first in range(world_size - nodes + 1, 0, -1):
        yield from ((first, *rest) for rest in all_placements(world_size - first, nodes - 1))


def balanced_placement(world_size: int, nodes: int) -> Placement:
    """Spread the ranks as evenly as possible. Each of the first nodes takes one of the rest."""
    each, remainder = divmod(world_size, nodes)
    return tuple(each + 1 if node < remainder else each for node in range(nodes))
