"""Short hashes, by which ranks compare tensors, batches and samples without sending them."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from pytest_ddp._compat.torch.passes import bypassing_modes, has_values
from pytest_ddp._state import batches, tensors
from pytest_ddp._state.state_entries import comparable_values
from pytest_ddp.trace.records import Samples

#: 56 bits make a collision unlikely among millions of samples, and fit a tensor of int64.
_HEX_DIGITS = 14
#: How many of a batch's numbers are looked at, to see how varied they are.
_LOOKED_AT = 256
#: A row of this many whole numbers, such as tokens, is as good as unique.
_LONG_ROW = 8


def digest_tensor(tensor: Tensor) -> str:
    """Hash the bytes of a tensor, or of this rank's shard of it."""
    return _digest([tensor])


def digest_texts(texts: Iterable[str]) -> str:
    """Hash these texts together. Their order matters."""
    return _digest([list(texts)])


def digest_values(obj: object) -> str:
    """Hash all the tensors and plain values inside any object, with their names."""
    return _digest(part for pair in comparable_values(obj).items() for part in pair)


def key_of(*parts: Any) -> int:
    """Hash tensors, arrays and anything that has a repr to a number."""
    return int(_digest(parts), 16)


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        with bypassing_modes(part):
            for data in _bytes_of(part):
                digest.update(data)
    return digest.hexdigest()[:_HEX_DIGITS]


def _bytes_of(part: Any) -> Iterable[bytes | memoryview]:
    if isinstance(part, Tensor):
        return map(tensors.as_bytes, tensors.chunks(part))
    if isinstance(part, numpy.ndarray):
        return [numpy.ascontiguousarray(part).reshape(-1).view("uint8").data]
    return [repr(part).encode(errors="replace")]


def readable_columns(batch: Any) -> list[Any]:
    """Return the batch's columns that have rows and values, tensors and arrays first."""
    found = filter(_is_readable, batches.columns(batch))
    local = (tensors.dense_view(c) if tensors.is_sharded(c) else c for c in found)
    return sorted(local, key=lambda column: isinstance(column, list | tuple))


def samples_in(columns: Sequence[Any], rows: int | None = None) -> Samples:
    """Hash each row. If the first column has not `rows` of them, the batch counts as one sample."""
    with bypassing_modes(*columns):
        return _samples_in(columns, rows) if columns else Samples()


def _samples_in(columns: Sequence[Any], rows: int | None) -> Samples:
    if rows not in (None, len(columns[0])):
        return Samples([key_of(*columns)], are_varied=False)
    digests = [hashlib.sha256() for _ in range(len(columns[0]))]
    for column in (column for column in columns if len(column) == len(digests)):
        for digest, row in zip(digests, _rows(column), strict=True):
            digest.update(row)
    keys = [int(digest.hexdigest()[:_HEX_DIGITS], 16) for digest in digests]
    if isinstance(columns[0], list | tuple):
        return Samples(keys, are_varied=False)
    return Samples(keys, _is_varied(columns[0]), is_constant(columns[0]))


def is_constant(column: Any) -> bool:
    flat = _as_tensor(column).reshape(-1)
    return bool((flat == flat[0]).all())


def _is_varied(column: Any) -> bool:
    """Tell whether two different samples are unlikely to have equal rows in this column."""
    values = _as_tensor(column)
    width, seen = values.numel() // len(values), values.reshape(-1)[:_LOOKED_AT].tolist()
    has_fractions = any(isinstance(number, float) and number % 1 for number in seen)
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


def _rows(column: Any) -> Sequence[bytes | memoryview]:
    """Return the bytes of each row. Indexing a tensor for each would be far slower."""
    if isinstance(column, list | tuple):
        return [data for item in column for data in _bytes_of(item)]
    rows = len(column)
    if isinstance(column, Tensor):
        flat = tensors.dense_view(column).cpu().resolve_conj().resolve_neg().reshape(-1)
        column = numpy.asarray(tensors.as_bytes(flat))
    (data,) = _bytes_of(column)
    width = len(data) // rows
    return [data[start : start + width] for start in range(0, len(data), width)]
