"""The ranks that take part in a check, and how they exchange Python objects."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_process_group
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch.signed_objects import all_gather_object

__tracebackhide__ = True
T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """The ranks of one process group, always given by their global numbers.

    The methods are collectives: every member must call them, in the same order.
    """

    #: None for the default group.
    group: dist.ProcessGroup | None
    #: The rank of this process.
    rank: int
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, check: str, group: dist.ProcessGroup | None = None) -> "Peers":
        """Return the members of `group`, or raise an error that names the function `check`."""
        require_process_group(check)
        if dist.get_rank(group) < 0:
            raise ValueError(
                f"{check} was given a group that rank {dist.get_rank()} is not in; "
                "call it on the group's members only"
            )
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        return cls(group, dist.get_rank(), tuple(ranks))

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather(self, obj: T) -> dict[int, T]:
        """Return each rank's `obj`, by rank. Tensors in it must be on the CPU."""
        return dict(zip(self.ranks, all_gather_object(obj, self.group), strict=True))

    def broadcast(self, obj: Any) -> Any:
        """Return the first rank's `obj` on every rank."""
        return self.gather(obj if self.rank == self.ranks[0] else None)[self.ranks[0]]

    def agree_on(self, value: object) -> bool:
        """Tell whether every rank has passed an equal value."""
        return all(other == value for other in self.gather(value).values())

    def barrier(self) -> None:
        self.gather(None)


def nothing_compared(text: str, remedy: str) -> None:
    """Fail the test, or only warn if the suite runs at world size 1 on purpose.

    A rank that merely made a default group of its own is not at world size 1.
    """
    if dist.get_world_size() == 1 and os.environ.get("WORLD_SIZE", "1") == "1":
        cautions.issue_at_size_one(text)
    else:
        cautions.nothing_compared(f"{text}; {remedy}")
