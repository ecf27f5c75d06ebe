"""Exchanging Python objects between the ranks that take part in a check."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from pytest_ddp._common.arguments import require_process_group
from pytest_ddp._compat.torch.signed_objects import all_gather_object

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
        return dict(zip(self.ranks, all_gather_object(obj, self.group), strict=True))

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
