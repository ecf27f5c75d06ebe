"""The `rank_environments` strategy."""

from collections.abc import Iterable

from hypothesis import strategies as st

from pytest_ddp._common.arguments import require_count
from pytest_ddp.strategies.launchers.catalog import ANY, LAUNCHERS, select
from pytest_ddp.strategies.launchers.environment import RankEnvironment, variants
from pytest_ddp.strategies.launchers.resolver import resolve_rank

__all__ = ["RankEnvironment", "rank_environments", "resolve_rank"]


def rank_environments(
    launchers: str | Iterable[str] | None = None,
    *,
    min_world_size: int = 2,
    max_world_size: int | None = None,
    min_nodes: int = 1,
    max_nodes: int | None = None,
) -> st.SearchStrategy[RankEnvironment]:
    """Launches by the named `launchers`, or by all. They shrink to torchrun on one node.

    By default there are at most 8 ranks on at most 4 nodes, unless a lower bound asks for more.
    """
    names = select(launchers)
    nodes = _bounds("nodes", min_nodes, max_nodes, usual=4)
    sizes = _bounds("world_size", min_world_size, max_world_size, usual=max(8, 2 * min_nodes))
    shapes = {name: _shapes(name, sizes, nodes) for name in names}
    if not any(shapes.values()):
        needs = "; ".join(f"{name!r} needs {LAUNCHERS[name].starts.words}" for name in names[:3])
        raise ValueError(
            f"no launch has {sizes[0]} to {sizes[-1]} ranks on {nodes[0]} to {nodes[-1]} nodes "
            f"({needs}); widen the bounds"
        )
    return _launches({name: found for name, found in shapes.items() if found})


def _bounds(noun: str, low: int, high: int | None, usual: int) -> range:
    require_count(f"min_{noun}", low)
    high = max(low, usual) if high is None else high
    require_count(f"max_{noun}", high)
    if high < low:
        raise ValueError(f"max_{noun}={high} is below min_{noun}={low}; lower min_{noun} too")
    return range(low, high + 1)


def _even(size: int, nodes: int) -> tuple[int, ...]:
    return tuple(size // nodes + (node < size % nodes) for node in range(nodes))


def _shapes(name: str, sizes: range, node_counts: range) -> list[tuple[int, int]]:
    return [
        (size, nodes)
        for size in sizes
        for nodes in node_counts
        if nodes <= size and LAUNCHERS[name].starts.allows(_even(size, nodes))
    ]


@st.composite
def _launches(draw: st.DrawFn, shapes: dict[str, list[tuple[int, int]]]) -> RankEnvironment:
    name = draw(st.sampled_from(list(shapes)))
    size, nodes = draw(st.sampled_from(shapes[name]))
    counts = _even(size, nodes)
    if LAUNCHERS[name].starts is ANY and 1 < nodes < size and draw(st.booleans()):
        homes = [draw(st.integers(0, nodes - 1)) for _ in range(size - nodes)]
        counts = tuple(1 + homes.count(node) for node in range(nodes))
    return draw(st.sampled_from(variants(name, counts)))
