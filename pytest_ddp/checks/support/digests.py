"""Short hashes, by which ranks compare large values without sending them."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

_HEX_DIGITS = 16


def digest_tensor(tensor: Tensor) -> str:
    """Hash the bytes of a dense tensor on the CPU, such as `tensors.local_copy` returns."""
    data = tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b""
    return hashlib.sha256(data).hexdigest()[:_HEX_DIGITS]


def digest_texts(texts: Iterable[str]) -> str:
    """Hash these texts together. Their order matters."""
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:_HEX_DIGITS]
