"""Short hashes, by which ranks compare large values without sending them."""

import hashlib
from collections.abc import Iterable

from torch import Tensor

from pytest_ddp._state import tensors
from pytest_ddp._state.state_entries import comparable_values

_HEX_DIGITS = 16


def digest_tensor(tensor: Tensor) -> str:
    """Hash the bytes of a tensor, or of this rank's shard of it."""
    digest = hashlib.sha256()
    for chunk in tensors.chunks(tensor):
        digest.update(tensors.as_bytes(chunk))
    return digest.hexdigest()[:_HEX_DIGITS]


def digest_texts(texts: Iterable[str]) -> str:
    """Hash these texts together. Their order matters."""
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:_HEX_DIGITS]


def digest_values(obj: object) -> str:
    """Hash all the tensors and plain values inside any object, with their names."""
    values = comparable_values(obj).items()
    return digest_texts(f"{k} {v if isinstance(v, str) else digest_tensor(v)}" for k, v in values)
