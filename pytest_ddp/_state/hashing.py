"""Hashing batches and their rows, so that ranks can compare samples without sending them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from pytest_ddp._compat.torch.passes import has_values
from pytest_ddp._state import batches, tensors
from pytest_ddp.trace.records import Samples

#: How many of a batch's numbers are looked at, to see how varied they are.
_LOOKED_AT = 256
#: A row of this many whole numbers, such as tokens, is as good as unique.
_LONG_ROW = 8


def readable_columns(batch: Any) -> list[Any]:
    """Return the batch's columns that have rows and values, tensors and arrays first."""
    found = [one for one in batches.columns(batch) if _is_readable(one)]
    found = [tensors.dense_view(one) if tensors.is_sharded(one) else one for one in found]
    return sorted(found, key=lambda column: isinstance(column, list | tuple))


def key_of(*parts: Any) -> int:
    """Hash tensors, arrays and anything that has a repr to a number."""
    digest = hashlib.blake2b(digest_size=7)
    for part in parts:
        is_array = isinstance(part, Tensor | numpy.ndarray)
        digest.update(_bytes_by_row(part).data if is_array else repr(part).encode(errors="replace"))
    return int.from_bytes(digest.digest(), "big")


def samples_in(columns: Sequence[Any], rows: int | None = None) -> Samples:
    """Hash each row. If the first column has not `rows` of them, the batch counts as one sample."""
    if not columns:
        return Samples()
    if rows not in (None, len(columns[0])):
        return Samples([key_of(*columns)], are_varied=False)
    count = len(columns[0])
    digests = [hashlib.blake2b(digest_size=7) for _ in range(count)]
    for column in (column for column in columns if len(column) == count):
        is_list = isinstance(column, list | tuple)
        data = [repr(one).encode(errors="replace") for one in column] if is_list else None
        for digest, row in zip(digests, data or _bytes_by_row(column), strict=True):
            digest.update(row)
    keys = [int.from_bytes(digest.digest(), "big") for digest in digests]
    if isinstance(columns[0], list | tuple):
        return Samples(keys, are_varied=False)
    return Samples(keys, _is_varied(columns[0]), is_constant(columns[0]))


def is_constant(column: Any) -> bool:
    flat = _as_tensor(column).reshape(-1)
    return bool((flat == flat[0]).all())


def _is_varied(column: Any) -> bool:
    values = _as_tensor(column)
    width, seen = values.numel() // len(values), values.reshape(-1)[:_LOOKED_AT].tolist()
    has_fractions = any(isinstance(one, float) and one % 1 for one in seen)
    return has_fractions or width >= _LONG_ROW or (width > 2 and 2 * len(set(seen)) > len(seen))


def _is_readable(column: Any) -> bool:
    if isinstance(column, Tensor):
        is_dense = column.layout == torch.strided and has_values(column)
        return is_dense and column.ndim > 0 and tensors.dense_view(column).numel() > 0
    if isinstance(column, numpy.ndarray):
        return column.ndim > 0 and column.size > 0 and column.dtype.kind in "biuf"
    return True


def _as_tensor(column: Any) -> Tensor:
    if isinstance(column, Tensor):
        return tensors.dense_view(column)
    return torch.tensor(column.astype("float64"), device="cpu")


def _bytes_by_row(column: Any) -> Any:
    """Return a contiguous array of bytes, with a row for each of the column's."""
    if isinstance(column, Tensor):
        dense = tensors.dense_view(column).cpu().resolve_conj().resolve_neg()
        data = numpy.asarray(tensors.as_bytes(dense.reshape(-1)))
        return data.reshape(len(dense) if dense.ndim and data.size else 1, -1)
    return numpy.ascontiguousarray(column).reshape(len(column), -1).view("uint8")
