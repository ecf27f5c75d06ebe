"""Exchanging Python objects between the ranks that take part in a check."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pytest_ddp._common.arguments import require_process_group

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """The ranks of one process group, always given by their global numbers.

    `gather`, `broadcast` and `barrier` are collectives: every member must call them in one order.
    """

    #: None for the default group.
    group: dist.ProcessGroup | None
    #: The rank of this process.
    rank: int
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, check: str, group: dist.ProcessGroup | None = None) -> "Peers":
        """Return the members of `group`, or raise an error that names the function `check`."""
        __tracebackhide__ = True
        require_process_group(check)
        if dist.get_rank(group) < 0:
            raise ValueError(
                f"{check} was given a group that rank {dist.get_rank()} is not in; "
                "call it on the group's members only"
            )
        return cls(
            group, dist.get_rank(), tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        )

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather(self, obj: T) -> dict[int, T]:
        """Return each rank's `obj`, by rank. Tensors in it must be on the CPU."""
        __tracebackhide__ = True
        gathered: list[Any] = [None] * self.size
        # Under inference mode, all_gather_object would allocate inference tensors, and Gloo's
        # threads cannot write to those.
        with torch.inference_mode(False):
            dist.all_gather_object(gathered, obj, self.group)
        return dict(zip(self.ranks, gathered, strict=True))

    def broadcast(self, obj: T) -> T:
        """Return the first rank's `obj` on every rank."""
        __tracebackhide__ = True
        first = self.ranks[0]
        gathered: dict[int, Any] = self.gather(obj if self.rank == first else None)
        received: T = gathered[first]
        return received

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        __tracebackhide__ = True
        self.gather(None)
