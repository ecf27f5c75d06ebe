"""The `rank_environments` strategy draws a `RankEnvironment`."""

from collections.abc import Iterable

from hypothesis import strategies as st

from pytest_ddp._common.arguments import require_count
from pytest_ddp.strategies.launchers.catalog import LAUNCHERS, select_launchers
from pytest_ddp.strategies.launchers.environment import RankEnvironment, launch_variants
from pytest_ddp.strategies.launchers.placement import ANY, balanced_placement


def rank_environments(
    launchers: str | Iterable[str] | None = None,
    *,
    min_world_size: int = 2,
    max_world_size: int | None = None,
    min_nodes: int = 1,
    max_nodes: int | None = None,
) -> st.SearchStrategy[RankEnvironment]:
    """Draw launches by the named `launchers`, or by all. They shrink to torchrun on one node.

    By default there are at most 8 ranks on at most 4 nodes, unless a lower bound asks for more.
    """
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
    return _launches({name: found for name, found in shapes.items() if found})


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


@st.composite
def _launches(draw: st.DrawFn, shapes: dict[str, list[tuple[int, int]]]) -> RankEnvironment:
    """Draw a launcher, one of its (world size, number of nodes) pairs, and a launch of that."""
    name = draw(st.sampled_from(list(shapes)))
    size, nodes = draw(st.sampled_from(shapes[name]))
    placement = balanced_placement(size, nodes)
    if LAUNCHERS[name].can_start is ANY and 1 < nodes < size and draw(st.booleans()):
        # An uneven placement: each node has one rank, and each other rank goes to any node.
        homes = [draw(st.integers(0, nodes - 1)) for _ in range(size - nodes)]
        placement = tuple(1 + homes.count(node) for node in range(nodes))
    return draw(st.sampled_from(launch_variants(name, placement)))
