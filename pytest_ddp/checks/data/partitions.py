"""Whether the ranks' loaders share a data set out between them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp.checks.data import samples as shards
from pytest_ddp.checks.data.samples import Epoch
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers

_CHECK = "assert_partitions"
#: A true shuffle of two samples keeps their order this often in a row once in a million.
_ORDER_TRIES = 21

_UNSHARDED = LikelyCause(
    "nothing shares the data out, so every rank reads all of it",
    "give the DataLoader a DistributedSampler, or let an IterableDataset skip by rank and worker. "
    "If each rank holds a shard of its own already, pass the whole as dataset=",
)
_PADDED = LikelyCause(
    "the sampler pads the shards to one length with repeats, which a metric then counts twice",
    "for evaluation, leave the repeats out and pass equal_steps=False; for training, pass "
    "exact=False",
)
_DROPPED = LikelyCause(
    "the remainder that does not fill a step on every rank is dropped",
    "for evaluation, turn drop_last off; for training, pass exact=False",
)
_WORKERS = LikelyCause(
    "the shards are apart, but a rank reads its own several times, as each DataLoader worker does "
    "with an IterableDataset",
    "let the data set skip by get_worker_info() too",
)
_GAP = LikelyCause(
    "the shares leave a gap; the sampler may assume more ranks than there are",
    "take the rank and the world size from torch.distributed",
)
_EMPTY = LikelyCause("it is empty, used up, or smaller than one step", "give it more data")
_STEPS = LikelyCause(
    "the shards differ in size, so under DDP the rank with more batches waits for ever",
    "pad or drop to one count, or train inside join(); for evaluation, pass equal_steps=False",
)
_SAME_ORDER = LikelyCause(
    "the shuffle does not depend on the epoch",
    "call sampler.set_epoch(epoch) before each epoch, and let the sampler's seed include it",
)


def assert_partitions(
    loader: Iterable[Any] | Callable[[int], Iterable[Any]],
    *,
    dataset: Iterable[Any] | None = None,
    exact: bool = True,
    equal_steps: bool = True,
    shuffle: bool | None = None,
    epochs: int = 2,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Fail unless the ranks' shards cover the data set exactly once, in equal numbers of steps.

    Every rank must call it. `loader` is a DataLoader or a sampler, whose `set_epoch` the check
    calls; or a function from an epoch's number to its loader, which must do that itself.
    `dataset` is the whole, where the loader holds only a part. `exact=False` allows the remainder
    to be repeated or dropped. If the sampler shuffles, or `shuffle=True`, the order must change
    between epochs.
    """
    __tracebackhide__ = True
    peers = Peers.of(_CHECK, group)
    require_count(f"{_CHECK}: epochs", epochs)
    if not (isinstance(loader, Iterable) or callable(loader)):
        raise TypeError(
            f"{_CHECK} takes a DataLoader, a sampler, or a function from an epoch to one of them; "
            f"got a {type(loader).__name__}"
        )
    orders = set()
    for number in range(max(epochs, _ORDER_TRIES)):
        with shards.at_epoch(loader, number) as own:
            epoch = shards.read(peers, own, dataset)
            shuffles = any(peers.gather(shards.shuffles(own)).values())
        _Coverage(epoch, number).require(exact=exact, equal_steps=equal_steps)
        orders.add(repr(epoch.steps))
        must_change = (shuffles if shuffle is None else shuffle) and len(epoch.samples) > 1
        if number + 1 >= epochs and (len(orders) > 1 or not must_change):
            return
    raise failure("the loader shuffles, but every epoch has the same order", _SAME_ORDER)


@dataclass(frozen=True)
class _Coverage:
    epoch: Epoch
    number: int

    def require(self, *, exact: bool, equal_steps: bool) -> None:
        __tracebackhide__ = True
        epoch, seen = self.epoch, Counter(self.epoch.samples)
        if not seen:
            raise failure(f"in epoch {self.number} the loader yields nothing", _EMPTY)
        wanted = Counter(set(seen) if epoch.whole is None else epoch.whole)
        extra, lost = seen - wanted, wanted - seen
        cause = self._cause(extra, lost, wanted)
        if cause is not None and (exact or cause not in (_PADDED, _DROPPED)):
            lead = f"in epoch {self.number} the ranks read {seen.total()} samples"
            headline = f"{lead}, and the data set has {wanted.total()}"
            raise failure(headline, cause, self._repeats(extra, wanted), self._losses(lost))
        counts = {rank: len(steps) for rank, steps in epoch.steps.items()}
        if equal_steps and len(set(counts.values())) > 1:
            raise failure(f"in epoch {self.number} the step counts differ: {_by(counts)}", _STEPS)

    def _cause(
        self, extra: Counter[Hashable], lost: Counter[Hashable], wanted: Counter[Hashable]
    ) -> LikelyCause | None:
        steps = self.epoch.steps
        one_step = sum(max(map(len, own), default=0) for own in steps.values())
        shards_alike = all(set(self.epoch.shard(rank)) >= wanted.keys() for rank in steps)
        if extra and shards_alike and len(wanted) > 1 and len(steps) > 1:
            return _UNSHARDED
        if extra:
            padded = not lost and extra.total() < one_step and extra.keys() <= wanted.keys()
            apart = sum(len(set(self.epoch.shard(rank))) for rank in steps) == len(wanted)
            return _PADDED if padded else _WORKERS if apart and not lost else shards.REORDERED
        if lost:
            return _DROPPED if lost.total() < one_step else _GAP
        return None

    def _repeats(self, extra: Counter[Hashable], wanted: Counter[Hashable]) -> str:
        if not extra:
            return ""
        first = next(iter(extra))
        readers = name_ranks(r for r in self.epoch.steps if first in self.epoch.shard(r))
        what = "Read too often" if first in wanted else "Not in the data set"
        return f"{what}: {self._names(extra)}; the first by {readers}."

    def _losses(self, lost: Counter[Hashable]) -> str:
        return f"Never read: {self._names(lost)}." if lost else ""

    def _names(self, samples: Iterable[Hashable]) -> str:
        return abbreviate_list([self.epoch.names.get(one, f"index {one}") for one in samples])


def _by(counts: Mapping[int, int]) -> str:
    distinct = sorted(set(counts.values()), reverse=True)
    return ", ".join(
        f"{count} on {name_ranks(r for r in counts if counts[r] == count)}" for count in distinct
    )
