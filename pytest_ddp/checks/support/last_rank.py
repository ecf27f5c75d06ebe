"""Bringing what the ranks have recorded together, without making any rank wait.

Each rank leaves a text in the process group's store when its test ends. The rank that ends last
finds them all there. The store outlasts `destroy_process_group`.
"""

import weakref
from dataclasses import dataclass

import torch.distributed as dist

from pytest_ddp._compat.torch import world
from pytest_ddp._compat.torch.groups import live_groups


@dataclass(frozen=True)
class Handover:
    """One use of a group's store."""

    store: dist.Store
    rank: int
    ranks: list[int]

    def submit(self, text: str) -> dict[int, str] | None:
        """Leave this rank's text. The last rank to do so gets those of all, by rank."""
        try:
            self.store.set(str(self.rank), text)
            if self.store.add("ended", 1) != len(self.ranks):
                return None
            return {rank: self.store.get(str(rank)).decode() for rank in self.ranks}
        except dist.DistError:
            # The test made its own store, and the rank that hosted it has closed it.
            return None


class Handovers:
    """Gives each run of one check keys of its own in each group's store."""

    def __init__(self, check: str) -> None:
        self._check = check
        #: How many runs have begun during each group's life. Its members count alike.
        self._counts: weakref.WeakKeyDictionary[dist.ProcessGroup, int]
        self._counts = weakref.WeakKeyDictionary()

    def begin_run(self, depth: int) -> "RunKeys":
        """Every rank must call this. `depth` counts the runs that this one is nested in."""
        for group in live_groups():
            if world.store_of(group) is not None:
                self._counts[group] = self._counts.get(group, 0) + 1
        return RunKeys(f"{self._check} {depth}", self._counts.copy())


@dataclass(frozen=True)
class RunKeys:
    """Names one run of a check, alike on all ranks."""

    name: str
    counts: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]"

    def open(self, group: dist.ProcessGroup) -> Handover:
        ranks = dist.get_process_group_ranks(group)
        prefix = f"pytest-ddp {self.name} {self.counts.get(group, 0)} {ranks}"
        return Handover(dist.PrefixStore(prefix, world.store_of(group)), dist.get_rank(), ranks)
