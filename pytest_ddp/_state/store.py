"""The one tensor store: copies of tensors in files, where they take none of a check's memory.

A file holds nothing but the tensors' bytes, and a `StoredTensor` says where they are. So another
process can read a tensor in a named file by reference. Tensors are written and read a chunk at a
time. `torch.load(mmap=True)` would count each page that was read towards the process's memory.
"""

import io
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import torch
from torch import Tensor

from pytest_ddp._common.unpatched import os
from pytest_ddp._state import tensors

#: A `TensorStore` of fewer bytes than this never touches the disk.
_IN_MEMORY = 1 << 20


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """The place of a dense tensor in a file. What has not been written there reads as zeros."""

    shape: torch.Size
    dtype: torch.dtype
    #: An open file, or the path of one that is opened for each access.
    file: IO[bytes] | str
    position: int = 0

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def nth(self, number: int) -> "StoredTensor":
        """Return another in a series of like tensors, of which this one is number 0."""
        return replace(self, position=self.position + number * self.nbytes)

    def write(self, tensor: Tensor) -> None:
        """Store a tensor of this shape, or this rank's shard of one."""
        with (
            open(os.open(self.file, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
            if isinstance(self.file, str)
            else nullcontext(self.file)
        ) as file:
            file.seek(self.position)
            for chunk in tensors.chunks(tensor):
                file.write(tensors.as_bytes(chunk.to(self.dtype)))

    def read(self, start: int, count: int) -> Tensor:
        """Return this many elements from `start` on, as a flat tensor on the CPU."""
        data = bytearray(count * self.dtype.itemsize)
        if not data:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        with (
            open(self.file, "rb") if isinstance(self.file, str) else nullcontext(self.file) as file
        ):
            file.seek(self.position + start * self.dtype.itemsize)
            found = file.read(len(data))
        data[: len(found)] = found
        return torch.frombuffer(data, dtype=self.dtype)

    def chunks(self) -> Iterator[Tensor]:
        """Yield the elements in the pieces that `tensors.chunks` would."""
        for start in range(0, self.shape.numel(), tensors.CHUNK):
            yield self.read(start, min(tensors.CHUNK, self.shape.numel() - start))

    def load(self) -> Tensor:
        """Return the whole tensor, on the CPU."""
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for target, chunk in zip(tensors.chunks(whole), self.chunks(), strict=True):
            target.copy_(chunk)
        return whole


class TensorStore:
    """A file with no name, to which tensors are appended. They last until it is closed."""

    def __init__(self, folder: Path | None = None) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY, dir=str(folder) if folder else None)  # noqa: SIM115

    def add(self, tensor: Tensor) -> StoredTensor:
        """Copy a tensor, or this rank's shard of it."""
        dense = tensors.dense_view(tensor)
        stored = StoredTensor(dense.shape, dense.dtype, self._file, self._file.seek(0, io.SEEK_END))
        stored.write(dense)
        return stored

    @property
    def is_large(self) -> bool:
        return self._file.seek(0, io.SEEK_END) > _IN_MEMORY

    def close(self) -> None:
        self._file.close()
