"""Bringing what the ranks have recorded together, without making any rank wait.

Each rank leaves a text in the plugin's own store when its test ends. The rank that ends last finds
them all there. A group's store would not do, since the rank that hosts it may have ended by then.
"""

from collections import Counter
from dataclasses import dataclass, field

import torch.distributed as dist

from pytest_ddp._common import launch_store
from pytest_ddp._compat.torch import world


@dataclass(frozen=True)
class Handover:
    """One group's keys in the store."""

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


@dataclass(frozen=True)
class RunKeys:
    """Gives one run of a check keys of its own. Runs within one step must differ in `name`."""

    name: str
    step: int = field(default_factory=launch_store.current_step)
    #: How many groups of each name have been opened. torch uses a name again after a destroy.
    _opened: Counter[str] = field(default_factory=Counter)

    def open(self, group: dist.ProcessGroup) -> Handover:
        ranks = dist.get_process_group_ranks(group)
        self._opened[label := f"{group.group_name} {ranks}"] += 1
        # In a smaller world than the launch, other processes may have the same ranks.
        store = launch_store.of_world(dist.get_world_size()) or world.store_of(group)
        prefix = f"pytest-ddp {self.name} {self.step} {label} {self._opened[label]}"
        return Handover(dist.PrefixStore(prefix, store), dist.get_rank(), ranks)
