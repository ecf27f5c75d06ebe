"""Unpickling tensors onto a device of the reader's choice, by a private function of torch's."""

import io
import pickle
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class _Unpickler(pickle.Unpickler):
    """Puts what was on any GPU onto one device. A GPU's index means nothing in another process."""

    device: "torch.device | str"

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return partial(_load_storage, self.device)
        return super().find_class(module, name)


def _load_storage(device: "torch.device | str", data: bytes) -> Any:
    import torch

    def place(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None  # torch then puts it where it was.
        return storage if str(device) == "cpu" else storage.to(device=torch.device(device))

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def loads(data: bytes | memoryview, device: "torch.device | str") -> Any:
    """Do as `pickle.loads`, but put the tensors that were on a GPU onto `device`."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.device = device
    return unpickler.load()
