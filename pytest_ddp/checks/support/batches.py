"""Cutting a batch into rows, whatever containers hold its tensors."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy
from torch import Tensor


def map_columns(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The same containers, with `change` applied to each tensor, array and list of plain values."""
    if isinstance(batch, Tensor | numpy.ndarray) or _is_plain_list(batch):
        return change(batch)
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapping[key] = map_columns(value, change)
        return mapping
    if isinstance(batch, list | tuple):
        items = [map_columns(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, map_columns(getattr(batch, field.name), change))
        return twin
    return batch


def columns(batch: Any) -> list[Any]:
    found: list[Any] = []
    map_columns(batch, lambda column: found.append(column) or column)  # type: ignore[func-returns-value]
    return found


def lengths(batch: Any) -> list[int]:
    """The distinct sizes along dim 0 of its tensors or, if it has none, of its lists."""
    found = columns(batch)
    arrays = [column for column in found if getattr(column, "ndim", 0)]
    return sorted({len(c) for c in arrays or found if getattr(c, "ndim", 1)})


def rows(batch: Any, start: int, stop: int) -> Any:
    """A copy of these rows. What does not have a row for each sample is passed whole."""
    (size,) = lengths(batch)

    def cut(column: Any) -> Any:
        part = column[start:stop] if getattr(column, "ndim", 1) and len(column) == size else column
        if isinstance(part, Tensor):
            return part.detach().clone().requires_grad_(part.requires_grad)
        return copy.copy(part)

    return map_columns(batch, cut)


def shares(size: int, parts: int) -> list[range]:
    """Consecutive rows for each part; the first parts take the remainder."""
    each, extra = divmod(size, parts)
    starts = [part * each + min(part, extra) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]


def _is_plain_list(batch: object) -> bool:
    plain = str | bytes | int | float
    return type(batch) in (list, tuple) and bool(batch) and all(isinstance(i, plain) for i in batch)  # type: ignore[attr-defined]
