"""Bringing the ranks' step histories together without making any rank wait.

Each rank leaves its histories in the process group's store when its test ends. The rank that ends
last finds them all there, and compares them. The store outlasts `destroy_process_group`.
"""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field

import torch.distributed as dist

from pytest_ddp._compat.torch import world
from pytest_ddp.checks.replicas.compare_histories import find_divergences
from pytest_ddp.checks.replicas.divergence_report import report_earliest
from pytest_ddp.checks.replicas.recorder import StepRecorder
from pytest_ddp.checks.replicas.step_history import StepHistory


@dataclass(frozen=True)
class Judgement:
    """What the last rank makes of all histories."""

    error: AssertionError | None
    has_compared: bool
    #: How many of this rank's stepped models, or single parameters, had no counterpart.
    unpaired: int


@dataclass(eq=False)
class HistoryExchange:
    """This rank's recorders for the models of one process group, and that group's store."""

    store: dist.Store
    rank: int
    ranks: list[int]
    recorders: list[StepRecorder] = field(default_factory=list)

    @classmethod
    def of(cls, group: dist.ProcessGroup, key: str) -> "HistoryExchange":
        """Open an exchange. `key` must be equal on all members, and not used for `group` before."""
        ranks = dist.get_process_group_ranks(group)
        prefix = f"pytest-ddp check_sync {ranks} {key}"
        return cls(dist.PrefixStore(prefix, world.store_of(group)), dist.get_rank(), ranks)

    def submit(self, *, has_compared: bool) -> Judgement | None:
        """Store this rank's histories. On the last rank to do so, judge those of all.

        `has_compared` says that this rank has stepped a replica, for this exchange or another.
        """
        # JSON rather than pickle, because the store may be on another machine and open to others.
        own = json.dumps([has_compared, [asdict(one.finish()) for one in self.recorders]])
        try:
            self.store.set(str(self.rank), own)
            if self.store.add("ended", 1) != len(self.ranks):
                return None
            stored = {rank: json.loads(self.store.get(str(rank))) for rank in self.ranks}
        except dist.DistError:
            # The test made its own store, and the rank that hosted it has closed it.
            return None
        histories = {r: list(map(StepHistory.from_json, data)) for r, (_, data) in stored.items()}
        divergences = find_divergences(histories)
        stepped = Counter(
            signature
            for own in histories.values()
            for signature in {h.signature for h in own if h.steps}
        )
        is_paired = any(count > 1 for count in stepped.values())
        return Judgement(
            report_earliest(divergences) if divergences else None,
            is_paired or any(flag for flag, _ in stored.values()),
            sum(stepped[one.signature] == 1 for one in histories[self.rank]),
        )
