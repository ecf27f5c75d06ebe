"""Seeing a flat partition, of FSDP1 or DeepSpeed's ZeRO, as named pieces of a model's parameters.

A run of a flattened parameter's elements falls into a few boxes: the end of a row, some whole rows,
and the start of another. Each box is contiguous, and has offsets in the whole parameter as a
DTensor's shard has. So it is stored and compared as one, whatever the world size or the wrapper.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from pytest_ddp._compat.partitions import Partition
from pytest_ddp._protocol.jobs import StoredShard
from pytest_ddp._state.shards import stored_at


class Piece(NamedTuple):
    """A box of a parameter, and the element of the partition at which it begins."""

    name: str
    whole_shape: list[int]
    offsets: list[int]
    shape: list[int]
    at: int

    def of(self, flat: Tensor) -> Tensor:
        """Return a view of this piece in the partition, or in its gradient."""
        if flat.ndim != 1:  # FSDP1 leaves a parameter its shape if it does not shard it.
            flat = flat.as_strided([flat.numel()], [1])
        return flat[self.at : self.at + math.prod(self.shape)].view(self.shape)


def pieces_of(partition: Partition) -> Iterator[Piece]:
    """Yield all of a partition but its padding."""
    for span in partition.spans:
        at = span.at
        for offsets, shape in boxes(span.whole_shape, span.start, span.start + span.length):
            yield Piece(span.name, list(span.whole_shape), offsets, shape, at)
            at += math.prod(shape)


def boxes(shape: Sequence[int], start: int, end: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the offsets and the shapes of the boxes that make up a run of a tensor's elements."""
    if not shape:
        yield from [([], [])] * (start < end)
        return
    row = math.prod(shape[1:])
    while start < end:
        index, inside = divmod(start, row)
        if rows := 0 if inside else (end - start) // row:
            yield [index, *[0] * len(shape[1:])], [rows, *shape[1:]]
            start += rows * row
        else:
            for offsets, inner in boxes(shape[1:], inside, min(row, end - index * row)):
                yield [index, *offsets], [1, *inner]
            start = (index + 1) * row


def stored_pieces(flat: StoredShard, partition: Partition) -> Iterator[tuple[str, StoredShard]]:
    """Refer, by name, to the pieces of a stored tensor that is laid out as the partition is."""
    size = stored_at(flat).dtype.itemsize
    for name, whole_shape, offsets, shape, at in pieces_of(partition):
        place = replace(flat, shape=shape, offsets=offsets, whole_shape=whole_shape)
        yield name, replace(place, position=flat.position + at * size)
