"""The ranks that take part in a check, and the arguments that it accepts."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """A process group. Ranks are always given by their global number."""

    group: dist.ProcessGroup | None
    rank: int
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, check: str, group: dist.ProcessGroup | None = None) -> "Peers":
        __tracebackhide__ = True
        if not dist.is_initialized():
            raise RuntimeError(
                f"{check} found no process group; call it on every rank, in a test that takes "
                "the `ddp` fixture or in a function given to `ddp_group.run`"
            )
        if dist.get_rank(group) < 0:
            raise ValueError(
                f"{check} was given a group that rank {dist.get_rank()} is not in; "
                "call it on the group's members only"
            )
        return cls(group, dist.get_rank(), tuple(dist.get_process_group_ranks(group)))

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather(self, obj: T) -> dict[int, T]:
        """Each rank's `obj`. Tensors in it must be on the CPU."""
        __tracebackhide__ = True
        gathered: list[Any] = [None] * self.size
        with torch.inference_mode(False):  # Gloo's threads cannot write to inference tensors.
            dist.all_gather_object(gathered, obj, self.group)
        return dict(zip(self.ranks, gathered, strict=True))

    def share(self, obj: T) -> T:
        """The first rank's `obj`."""
        __tracebackhide__ = True
        shared: Any = self.gather(obj if self.rank == self.ranks[0] else None)[self.ranks[0]]
        return shared  # type: ignore[no-any-return]


def require_count(check: str, name: str, value: object) -> None:
    __tracebackhide__ = True
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{check}: {name} must be a whole number of at least 1, got {value!r}")


def require_functions(check: str, **functions: object) -> None:
    __tracebackhide__ = True
    for name, function in functions.items():
        if not callable(function) or isinstance(function, torch.nn.Module):
            raise TypeError(
                f"{check}: {name} must be a function, got a {type(function).__name__}; "
                "the check calls it once for each run"
            )


def require_tolerances(check: str, **tolerances: float | None) -> None:
    __tracebackhide__ = True
    for name, value in tolerances.items():
        if value is not None and not (isinstance(value, int | float) and value >= 0):
            raise ValueError(f"{check}: {name} must be a number, 0 or more, got {value!r}")
