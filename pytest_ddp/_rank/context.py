"""The value of the `ddp` fixture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class RankContext:
    """Who this process is among the ranks of the test."""

    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    backend: str
    _gather: Callable[[Any], list[Any]] = field(compare=False)

    def __repr__(self) -> str:
        return f"<ddp rank {self.rank} of {self.world_size}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Hypothesis would otherwise print every field of a dataclass.
        printer.text(repr(self))

    def gather(self, obj: T) -> list[T]:
        """Return every rank's `obj`, in rank order, on every rank. All ranks must call it."""
        __tracebackhide__ = True
        return self._gather(obj)
