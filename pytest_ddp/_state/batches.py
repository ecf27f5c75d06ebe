"""Cutting a batch into rows, whatever containers hold its tensors.

A *column* of a batch is a tensor, a NumPy array, or a list or tuple of strings and numbers. Its
first dimension usually has one *row* for each sample.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy
from torch import Tensor

from pytest_ddp._common.containers import Children, children_of, map_leaves, walk_leaves


def columns(batch: Any) -> list[Any]:
    """Return the columns of `batch`, in the order in which `map_columns` visits them."""
    return [leaf for _, leaf in walk_leaves(batch, _children) if _is_column(leaf)]


def map_columns(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of the containers of `batch`, with `convert` applied to each column."""
    return map_leaves(batch, lambda leaf: convert(leaf) if _is_column(leaf) else leaf, _children)


def row_counts(batch: Any) -> list[int]:
    """Return the distinct sizes along dim 0 of the batch's tensors and arrays, in order.

    Lists count only in a batch that has no tensor or array with a dimension.
    """
    with_rows = [column for column in columns(batch) if _has_rows(column)]
    arrays = [column for column in with_rows if isinstance(column, Tensor | numpy.ndarray)]
    return sorted({len(column) for column in arrays or with_rows})


def copy_rows(batch: Any, start: int, stop: int) -> Any:
    """Return a copy of the batch that has only these rows. It must have a single row count.

    A column that does not have a row for each sample is copied whole.
    """
    (row_count,) = row_counts(batch)

    def cut(column: Any) -> Any:
        rows = column[start:stop] if _has_rows(column) and len(column) == row_count else column
        if isinstance(rows, Tensor):
            return rows.detach().clone().requires_grad_(rows.requires_grad)
        return copy.copy(rows)

    return map_columns(batch, cut)


def _children(value: Any) -> Children:
    return None if _is_column(value) else children_of(value)


def _is_column(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(isinstance(item, str | bytes | int | float) for item in value)
    return isinstance(value, Tensor | numpy.ndarray)


def _has_rows(column: Any) -> bool:
    return isinstance(column, list | tuple) or column.ndim > 0
