"""Saving and restoring the global random generators, so that two runs draw the same numbers."""

import pickle
import random
from dataclasses import dataclass, fields, replace

import numpy.random
import torch


@dataclass(frozen=True)
class RandomState:
    """The state of each global generator. One that is None is left alone by `restore`."""

    python: object | None
    #: Pickled, because NumPy's state holds an array, which `==` cannot compare.
    numpy: bytes | None
    #: What torch's generator was last seeded with. Restoring `cpu` restores this as well.
    torch_seed: int | None
    cpu: bytes | None
    #: That of the current GPU; None until CUDA has been initialised.
    cuda: bytes | None

    @classmethod
    def now(cls) -> "RandomState":
        """Read the generators of Python, NumPy and torch."""
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(
            random.getstate(),
            pickle.dumps(numpy.random.get_state(legacy=False)),
            torch.initial_seed(),
            torch.get_rng_state().numpy().tobytes(),
            None if cuda is None else cuda.numpy().tobytes(),
        )

    def restore(self) -> None:
        """Put each generator back to where it was."""
        if self.python is not None:
            random.setstate(self.python)  # type: ignore[arg-type]
        if self.numpy is not None:
            numpy.random.set_state(pickle.loads(self.numpy))
        if self.cpu is not None:
            torch.set_rng_state(_as_tensor(self.cpu))
        if self.cuda is not None:
            torch.cuda.set_rng_state(_as_tensor(self.cuda))

    def changed_since(self, earlier: "RandomState") -> "RandomState":
        """Return this state without the generators that are still as they were in `earlier`."""
        names = (field.name for field in fields(self))
        unchanged = [name for name in names if getattr(self, name) == getattr(earlier, name)]
        return replace(self, **dict.fromkeys(unchanged))


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
