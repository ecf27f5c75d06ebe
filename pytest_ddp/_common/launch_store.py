"""The plugin's own store, which all ranks of this process's launch share and none of them hosts."""

from typing import Any

_stores: dict[int, Any] = {}
_step = [0]


def assign(store: Any, world_size: int) -> None:
    _stores[world_size] = store


def of_world(size: int) -> Any:
    """Return the store if the launch has this many ranks, and else None."""
    return _stores.get(size)


def begin_request(number: int) -> None:
    """Note the number by which all ranks know their current piece of work."""
    _step[0] = number


def current_step() -> int:
    return _step[0]
