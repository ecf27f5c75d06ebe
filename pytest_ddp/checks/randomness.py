"""The state of the global random generators, so that two runs can draw the same numbers."""

import pickle
import random
from dataclasses import dataclass

import numpy
import torch


@dataclass(frozen=True)
class RandomState:
    python: bytes
    numpy: bytes
    cpu: bytes
    cuda: bytes | None

    @classmethod
    def now(cls) -> "RandomState":
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(
            pickle.dumps(random.getstate()),
            pickle.dumps(numpy.random.get_state(legacy=False)),
            torch.get_rng_state().numpy().tobytes(),
            None if cuda is None else cuda.numpy().tobytes(),
        )

    def restore(self) -> None:
        random.setstate(pickle.loads(self.python))
        numpy.random.set_state(pickle.loads(self.numpy))
        torch.set_rng_state(_tensor(self.cpu))
        if self.cuda is not None:
            torch.cuda.set_rng_state(_tensor(self.cuda))


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
