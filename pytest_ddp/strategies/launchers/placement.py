"""Which rank runs on which node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """One process of a launch."""

    rank: int
    local_rank: int
    node_rank: int
    #: The global ranks on each node.
    nodes: tuple[tuple[int, ...], ...]
    cyclic: bool

    @property
    def counts(self) -> list[int]:
        return [len(node) for node in self.nodes]

    @property
    def world_size(self) -> int:
        return sum(self.counts)

    @property
    def local_size(self) -> int:
        return len(self.nodes[self.node_rank])


def place(counts: tuple[int, ...], *, cyclic: bool) -> list[Place]:
    """The processes in rank order. In a cyclic launch, full nodes drop out of the rotation."""
    slots = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    if cyclic:
        slots.sort(key=lambda slot: slot[::-1])
    nodes = tuple(
        tuple(rank for rank, slot in enumerate(slots) if slot[0] == node)
        for node in range(len(counts))
    )
    return [Place(rank, local, node, nodes, cyclic) for rank, (node, local) in enumerate(slots)]
