"""Joining the state that the ranks of one run have stored with `_probe/job_state.py`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from pytest_ddp._protocol.jobs import HeldValue
from pytest_ddp._state.shards import ShardedTensor, stored_at
from pytest_ddp._state.store import StoredTensor


@dataclass
class JoinedValue:
    """What all ranks hold under one label."""

    by_rank: dict[int, HeldValue] = field(default_factory=dict)

    @property
    def first(self) -> HeldValue:
        return next(iter(self.by_rank.values()))

    def copies(self) -> Iterator[Tensor | StoredTensor | float]:
        """Yield each rank's copy, or the one tensor that their shards make up."""
        parts = [held.shard for held in self.by_rank.values() if held.shard]
        if cut := [part for part in parts if part.shape != part.whole_shape]:
            alike = [part for part in parts if part.whole_shape == cut[0].whole_shape]
            yield ShardedTensor(alike).whole()
        else:
            for held in self.by_rank.values():
                yield stored_at(held.shard) if held.shard else held.number


def join_held(by_rank: Sequence[Sequence[HeldValue]]) -> dict[str, JoinedValue]:
    """Return the values by their labels."""
    joined: dict[str, JoinedValue] = {}
    for rank, own in enumerate(by_rank):
        for held in own:
            joined.setdefault(held.label, JoinedValue()).by_rank[rank] = held
    return joined
