"""The file in which the first run keeps a piece of a parameter, and reading any part of it back.

The file has the piece's first values. Then each update has a `Summary`, the gradient, and the
values after it. Last come the values at the job's end. Tensors are read in blocks of rows, so no
whole copy of one is ever in memory.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pytest_ddp._state import shards, tensors
from pytest_ddp._state.compare import Gap
from pytest_ddp.checks.training.messages import StoredPiece

#: "values" of update 0 are the first ones, and "end" takes no number.
Part = Literal["values", "gradient", "end"]
_BLOCK = 1 << 20


class Summary(NamedTuple):
    """The numbers that describe one update."""

    has_gradient: bool
    #: NaN for an optimizer that has none.
    rate: float
    #: The sums of the squares of the gradient, of the change and of the new values.
    gradient: float
    change: float
    values: float
    #: The epsilon of the least precise dtype that has been computed in so far.
    epsilon: float


_SUMMARY = struct.Struct("?5d")


def update_bytes(piece: StoredPiece) -> int:
    """Return how much each update adds to the file."""
    return _SUMMARY.size + _bytes(piece, "gradient") + _bytes(piece, "values")


def write_tensor(piece: StoredPiece, part: Part, update: int, tensor: Tensor | None) -> None:
    """Write a part of the file. None leaves zeros."""
    with open(piece.path, "r+b" if update or part == "end" else "wb") as file:
        file.seek(start := _position(piece, part, update))
        for chunk in () if tensor is None else tensors.chunks(tensor):
            file.write(tensors.as_bytes(chunk.to(_dtype(piece, part))))
        file.truncate(start + _bytes(piece, part))


def write_summary(piece: StoredPiece, update: int, summary: Summary) -> None:
    with open(piece.path, "r+b") as file:
        file.seek(_position(piece, "gradient", update) - _SUMMARY.size)
        file.write(_SUMMARY.pack(*summary))


@dataclass(frozen=True, eq=False)
class StoredParameter:
    """A parameter of the first run, whose pieces may have been on several ranks."""

    pieces: Sequence[StoredPiece]

    @property
    def first(self) -> StoredPiece:
        return self.pieces[0]

    @property
    def elements(self) -> int:
        return max(1, math.prod(self.first.whole_shape))

    def summary(self, update: int) -> Summary:
        """Return an update's summary, with sums over the whole parameter."""
        found = []
        for piece in self.pieces:
            with open(piece.path, "rb") as file:
                file.seek(_position(piece, "gradient", update) - _SUMMARY.size)
                found.append(Summary(*_SUMMARY.unpack(file.read(_SUMMARY.size))))
        gradient, change, values = (sum(one[field] for one in found) for field in (2, 3, 4))
        return found[0]._replace(gradient=gradient, change=change, values=values)

    def measure(self, own: Tensor, offsets: Sequence[int], part: Part, update: int) -> Gap:
        """Measure a tensor against the stored one's part that begins at these offsets."""
        gap = Gap(own.shape)
        for ours, theirs in self._blocks(own, offsets, part, update):
            for pair in zip(tensors.chunks(ours), tensors.chunks(theirs), strict=True):
                gap.add(*pair)
        return gap

    def copy_into(self, own: Tensor, offsets: Sequence[int], part: Part, update: int) -> None:
        for ours, theirs in self._blocks(own, offsets, part, update):
            ours.copy_(theirs)

    def read(self, offsets: Sequence[int], shape: Sequence[int], part: Part, update: int) -> Tensor:
        """Return the stored values in a box of at least one dimension."""
        found = torch.zeros(shape, dtype=_dtype(self.first, part), device="cpu")
        for piece in self.pieces:
            starts, sizes = piece.offsets or [0], piece.shape or [1]
            low = list(map(max, offsets, starts))
            ends = zip(offsets, shape, starts, sizes, strict=True)
            extent = [min(a + m, b + n) - at for (a, m, b, n), at in zip(ends, low, strict=True)]
            if min(extent) > 0:
                rows = _read_rows(piece, part, update, low[0] - starts[0], extent[0])
                inside = [0, *(at - start for at, start in zip(low[1:], starts[1:], strict=True))]
                target = [at - start for at, start in zip(low, offsets, strict=True)]
                found[shards.box(target, extent)] = rows[shards.box(inside, extent)]
        return found

    def _blocks(
        self, own: Tensor, offsets: Sequence[int], part: Part, update: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        own, (start, *rest) = torch.atleast_1d(own), offsets or [0]
        rows = max(1, _BLOCK // max(1, math.prod(self.first.whole_shape[1:])))
        for at in range(0, len(own) if own.numel() else 0, rows):
            block = own[at : at + rows]
            yield block, self.read([start + at, *rest], block.shape, part, update)


def _read_rows(piece: StoredPiece, part: Part, update: int, start: int, count: int) -> Tensor:
    rows = torch.empty([count, *piece.shape[1:]], dtype=_dtype(piece, part), device="cpu")
    with open(piece.path, "rb") as file:
        file.seek(_position(piece, part, update) + start * rows[0].nbytes)
        file.readinto(tensors.as_bytes(rows.view(-1)))
    return rows


def _position(piece: StoredPiece, part: Part, update: int) -> int:
    """Each update's values end where the next update begins, and the first values begin at 0."""
    if part == "end":
        return _bytes(piece, "values") + piece.updates * update_bytes(piece)
    values_at = update * update_bytes(piece)
    return values_at - _bytes(piece, "gradient") if part == "gradient" else values_at


def _bytes(piece: StoredPiece, part: Part) -> int:
    return math.prod(piece.shape) * _dtype(piece, part).itemsize


def _dtype(piece: StoredPiece, part: Part) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, piece.gradient_dtype if part == "gradient" else piece.dtype)
    return dtype
