"""Taking DTensors out of a rank as plain pieces, and putting them together with no collective."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from pytest_ddp._common.containers import map_leaves, walk_leaves
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._state import tensors

#: A part of a tensor, after its offsets in the whole.
Piece = tuple[Sequence[int], Tensor]


class _Shard:
    """Stands for a DTensor in what a rank returns."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.pieces = list(tensor.shape), wrappers.own_pieces(tensor)


def put_together(shape: Sequence[int], pieces: Sequence[Piece]) -> Tensor:
    """Return the whole tensor. What no piece covers is zero."""
    if list(pieces[0][1].shape) == list(shape):
        return pieces[0][1]
    whole = pieces[0][1].new_zeros(shape)
    for offsets, piece in pieces:
        if piece.numel():
            whole[box(offsets, piece.shape)] = piece
    return whole


def box(offsets: Iterable[int], shape: Iterable[int]) -> tuple[slice, ...]:
    """Return the index of a part of this shape."""
    return tuple(slice(start, start + size) for start, size in zip(offsets, shape, strict=True))


def detached(result: Any) -> Any:
    """In a rank, replace each DTensor in its result."""
    if not any(tensors.is_sharded(leaf) for _, leaf in walk_leaves(result)):
        return result
    return map_leaves(result, lambda leaf: _Shard(leaf) if tensors.is_sharded(leaf) else leaf)


def joined(results: list[Any]) -> list[Any]:
    """Give each of the ranks' `detached` results whole tensors in place of its DTensors."""
    by_path: dict[Any, list[_Shard]] = {}
    for result in results:
        for path, leaf in walk_leaves(result):
            if isinstance(leaf, _Shard):
                by_path.setdefault(path, []).append(leaf)
    wholes: dict[int, Tensor] = {}
    for same in by_path.values():
        whole = put_together(same[0].shape, [piece for one in same for piece in one.pieces])
        wholes |= dict.fromkeys(map(id, same), whole)
    if not wholes:
        return results
    return [map_leaves(result, lambda leaf: wholes.get(id(leaf), leaf)) for result in results]
