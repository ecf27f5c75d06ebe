"""Walking and rebuilding nested containers, such as batches, model outputs and training state.

A *leaf* is a value that is not taken apart any further. By default the containers are mappings,
lists, tuples and dataclass instances. A caller that draws the line elsewhere passes its own
`children` function.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

#: The (key, child) pairs of a container, or None for a leaf.
Children = Iterable[tuple[Any, Any]] | None
#: The keys, indices and field names that lead from the outermost container to a leaf.
KeyPath = tuple[Any, ...]


def children_of(value: Any) -> Children:
    """Return the (key, child) pairs of a mapping, list, tuple or dataclass instance, else None."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def walk_leaves(
    value: Any, children: Callable[[Any], Children] = children_of
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf of `value` with its path, depth first.

    A reference from inside a container back to that container is skipped.
    """
    return _walk(value, children, path=(), enclosing_ids=())


def map_leaves(
    value: Any,
    convert: Callable[[Any], Any],
    children: Callable[[Any], Children] = children_of,
    *,
    reuse_unchanged: bool = False,
) -> Any:
    """Return `value` with each leaf replaced by `convert(leaf)`, in the order of `walk_leaves`.

    The containers are copied and keep their types, except that a read-only mapping becomes a dict.
    With `reuse_unchanged`, a container in which no leaf was replaced is returned itself.
    `children` may treat more values as leaves than `children_of` does, but not fewer.
    """
    pairs = children(value)
    if pairs is None:
        return convert(value)
    old = dict(pairs)
    new = {
        key: map_leaves(child, convert, children, reuse_unchanged=reuse_unchanged)
        for key, child in old.items()
    }
    if reuse_unchanged and all(new[key] is old[key] for key in old):
        return value
    return _rebuild(value, new)


def _walk(
    value: Any, children: Callable[[Any], Children], path: KeyPath, enclosing_ids: tuple[int, ...]
) -> Iterator[tuple[KeyPath, Any]]:
    if id(value) in enclosing_ids:
        return
    pairs = children(value)
    if pairs is None:
        yield path, value
        return
    for key, child in pairs:
        yield from _walk(child, children, (*path, key), (*enclosing_ids, id(value)))


def _rebuild(container: Any, children: dict[Any, Any]) -> Any:
    """Return a container like `container` that holds `children`."""
    if isinstance(container, Mapping):
        # Not the constructor: that of a subclass such as defaultdict takes other arguments.
        mapping = copy.copy(container) if isinstance(container, MutableMapping) else {}
        # A class that keeps its items in an attribute would share that with its copy.
        attributes = getattr(mapping, "__dict__", {})
        attributes.update({k: copy.copy(v) for k, v in attributes.items() if isinstance(v, dict)})
        for key, child in children.items():
            mapping[key] = child
        return mapping
    if isinstance(container, list | tuple):
        # A namedtuple is built from an iterable by `_make`, and other sequences by their type.
        build = getattr(type(container), "_make", type(container))
        return build(list(children.values()))
    instance = copy.copy(container)
    for name, child in children.items():
        object.__setattr__(instance, name, child)  # The dataclass may be frozen.
    return instance
