"""Keeping copies of tensors in a temporary file, where they take none of a check's memory."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor

from pytest_ddp._state import tensors

#: A store of fewer bytes than this never touches the disk.
_IN_MEMORY = 1 << 20


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A copy of a tensor, which lasts as long as its store is open."""

    shape: torch.Size
    dtype: torch.dtype
    file: "SpooledTemporaryFile[bytes]"
    offset: int

    def chunks(self) -> Iterator[Tensor]:
        """Yield the elements in the pieces that `tensors.chunks` would."""
        size = self.dtype.itemsize
        for start in range(0, self.shape.numel(), tensors.CHUNK):
            self.file.seek(self.offset + start * size)
            data = self.file.read(min(tensors.CHUNK, self.shape.numel() - start) * size)
            yield torch.frombuffer(bytearray(data), dtype=self.dtype)

    def load(self) -> Tensor:
        """Return the whole tensor, on the CPU."""
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for target, chunk in zip(tensors.chunks(whole), self.chunks(), strict=True):
            target.copy_(chunk)
        return whole


class TensorStore:
    """A file with no name, to which tensors are appended."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115

    def add(self, tensor: Tensor) -> StoredTensor:
        """Copy a tensor, or this rank's shard of it."""
        dense, offset = tensors.dense_view(tensor), self._file.seek(0, io.SEEK_END)
        for chunk in tensors.chunks(dense):
            self._file.write(tensors.as_bytes(chunk))
        return StoredTensor(dense.shape, dense.dtype, self._file, offset)

    @property
    def is_large(self) -> bool:
        return self._file.seek(0, io.SEEK_END) > _IN_MEMORY

    def close(self) -> None:
        self._file.close()
