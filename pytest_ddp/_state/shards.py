"""Taking sharded tensors out of the ranks, and putting them together again with no collective.

A parameter's shards go through the tensor store, and any part of the whole can be read back,
however it was cut. The DTensors in a job's result travel with that result.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._common.containers import map_leaves, walk_leaves
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._protocol.jobs import StoredShard
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import Gap
from pytest_ddp._state.store import StoredTensor

#: About so many elements are read at a time, in whole rows.
_BLOCK = 1 << 20


def offsets_of(tensor: Tensor) -> list[int]:
    """Return where this rank's shard begins in the whole tensor."""
    pieces = wrappers.own_pieces(tensor) if tensors.is_sharded(tensor) else []
    return pieces[0][0] if pieces else [0] * tensor.ndim


def store_shard(tensor: Tensor, path: str, position: int = 0) -> StoredShard:
    """Write this rank's part of a tensor to a file, and return the reference to it."""
    own = tensors.dense_view(tensor)
    dtype, shape = tensors.dtype_name(own.dtype), list(own.shape)
    shard = StoredShard(path, dtype, shape, offsets_of(tensor), list(tensor.shape), position)
    stored_at(shard).write(own)
    return shard


def stored_at(shard: StoredShard, number: int = 0) -> StoredTensor:
    """Return the tensor that a reference leads to, or a later one in its series."""
    dtype = getattr(torch, shard.dtype)
    return StoredTensor(torch.Size(shard.shape), dtype, shard.path, shard.position).nth(number)


@dataclass(frozen=True)
class ShardedTensor:
    """A whole tensor, whose shards several ranks have stored. What none covers is zero."""

    shards: Sequence[StoredShard]
    #: Which one in their series is meant.
    number: int = 0

    def whole(self) -> Tensor | StoredTensor:
        """Return all of it. It stays on the disk if one shard is the whole."""
        first = self.shards[0]
        if first.shape == first.whole_shape:
            return stored_at(first, self.number)
        return self._read([0] * len(first.whole_shape), first.whole_shape)

    def measure(self, own: Tensor, offsets: Sequence[int]) -> Gap:
        """Measure a tensor against the part of this one that begins at these offsets."""
        gap = Gap(own.shape)
        for block, stored in self._blocks(own, offsets):
            for pair in zip(tensors.chunks(block), tensors.chunks(stored), strict=True):
                gap.add(*pair)
        return gap

    def copy_into(self, own: Tensor, offsets: Sequence[int]) -> None:
        for block, stored in self._blocks(own, offsets):
            block.copy_(stored)

    def _blocks(self, own: Tensor, offsets: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        own, (start, *rest) = torch.atleast_1d(own), offsets or [0]
        rows = max(1, _BLOCK // max(1, math.prod(self.shards[0].whole_shape[1:])))
        for at in range(0, len(own) if own.numel() else 0, rows):
            block = own[at : at + rows]
            yield block, self._read([start + at, *rest], block.shape)

    def _read(self, offsets: Sequence[int], shape: Sequence[int]) -> Tensor:
        """Return the values in a box of at least one dimension."""
        found = torch.zeros(shape, dtype=stored_at(self.shards[0]).dtype, device="cpu")
        for shard in self.shards:
            starts, sizes = shard.offsets or [0], shard.shape or [1]
            low = list(map(max, offsets, starts))
            ends = zip(offsets, shape, starts, sizes, low, strict=False)
            extent = [min(a + m, b + n) - at for a, m, b, n, at in ends]
            if min(extent) > 0:
                row = math.prod(sizes[1:])
                rows = stored_at(shard, self.number).read(
                    (low[0] - starts[0]) * row, extent[0] * row
                )
                inside = _box([0, *low[1:]], extent, origin=[0, *starts[1:]])
                found[_box(low, extent, origin=offsets)] = rows.view(-1, *sizes[1:])[inside]
        return found


def _box(starts: Iterable[int], shape: Iterable[int], origin: Iterable[int]) -> tuple[slice, ...]:
    """Return the index of a part, within a tensor that itself begins at `origin`."""
    sides = zip(starts, shape, origin, strict=True)
    return tuple(slice(start - zero, start - zero + size) for start, size, zero in sides)


class _ReturnedShard:
    """Stands for a DTensor in what a rank returns."""

    def __init__(self, tensor: Tensor) -> None:
        self.whole_shape, self.offsets = list(tensor.shape), offsets_of(tensor)
        self.values = tensors.dense_view(tensor).cpu()


def detached(result: Any) -> Any:
    """In a rank, replace each DTensor in its result."""
    if not any(tensors.is_sharded(leaf) for _, leaf in walk_leaves(result)):
        return result
    return map_leaves(result, lambda v: _ReturnedShard(v) if tensors.is_sharded(v) else v)


def joined(results: list[Any]) -> list[Any]:
    """Give each of the ranks' `detached` results whole tensors in place of its DTensors."""
    by_path: dict[Any, Tensor] = {}
    wholes: dict[int, Tensor] = {}
    # Of replicas, the lowest rank's values are written last.
    for path, shard in (leaf for result in reversed(results) for leaf in walk_leaves(result)):
        if isinstance(shard, _ReturnedShard):
            if path not in by_path:
                by_path[path] = shard.values.new_zeros(shard.whole_shape)
            whole = wholes[id(shard)] = by_path[path]
            if shard.values.numel():
                whole[_box(shard.offsets, shard.values.shape, [0] * whole.ndim)] = shard.values
    if not wholes:
        return results
    return [map_leaves(result, lambda leaf: wholes.get(id(leaf), leaf)) for result in results]
