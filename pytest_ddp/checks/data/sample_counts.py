"""Judging whether the ranks read each sample once in an epoch, and in equal numbers of steps."""

from collections import Counter
from collections.abc import Hashable, Iterable

from pytest_ddp._common.text import abbreviate_list, group_ranks, name_ranks
from pytest_ddp.checks.data.samples import ORDERED_DIFFERENTLY, EpochSamples
from pytest_ddp.checks.support.failures import LikelyCause, failure

_UNSHARDED = LikelyCause(
    "nothing shares the data out, so every rank reads all of it",
    "give the DataLoader a DistributedSampler, or make an IterableDataset yield only this rank's "
    "and this worker's samples. If each rank already holds a shard of its own, pass the whole "
    "data set as dataset=",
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
_REPEATED_BY_WORKERS = LikelyCause(
    "the shards do not overlap, but a rank reads its shard several times, as happens when every "
    "DataLoader worker runs through the same IterableDataset",
    "make the data set also divide its samples between the workers, with get_worker_info()",
)
_UNCOVERED = LikelyCause(
    "some samples are in no rank's shard; the sampler may assume more ranks than there are",
    "take the rank and the world size from torch.distributed",
)
_EMPTY = LikelyCause(
    "the loader is empty, is an iterator that was used up, or has less than one batch",
    "give the loader more data",
)
_UNEQUAL_SHARDS = LikelyCause(
    "the shards differ in size, so under DDP the rank with more batches waits for ever",
    "pad or drop samples until all ranks have as many batches, or train inside join(); for "
    "evaluation, pass equal_steps=False",
)


def require_each_sample_once(samples: EpochSamples, epoch: int, *, exact: bool) -> None:
    """Fail if samples were repeated or left out. Without `exact`, less than one step may be."""
    __tracebackhide__ = True
    read = Counter(samples.read_by_all())
    if not read:
        raise failure(f"in epoch {epoch} the loader yields nothing", _EMPTY)
    expected = Counter(set(read) if samples.dataset is None else samples.dataset)
    surplus, unread = read - expected, expected - read
    cause = _likely_cause(samples, expected, surplus, unread)
    if cause is None or (not exact and cause in (_PADDED, _DROPPED)):
        return
    raise failure(
        f"in epoch {epoch} the ranks read {read.total()} samples, "
        f"and the data set has {expected.total()}",
        cause,
        _describe_surplus(samples, expected, surplus) if surplus else "",
        f"Never read: {_list_samples(samples, unread)}." if unread else "",
    )


def require_equal_steps(samples: EpochSamples, epoch: int) -> None:
    """Fail unless every rank's loader yielded the same number of batches."""
    __tracebackhide__ = True
    ranks_by_count = group_ranks({rank: len(steps) for rank, steps in samples.steps.items()})
    if len(ranks_by_count) > 1:
        most_first = sorted(ranks_by_count.items(), reverse=True)
        counts = ", ".join(f"{count} on {name_ranks(ranks)}" for count, ranks in most_first)
        raise failure(f"in epoch {epoch} the step counts differ: {counts}", _UNEQUAL_SHARDS)


def _likely_cause(
    samples: EpochSamples,
    expected: Counter[Hashable],
    surplus: Counter[Hashable],
    unread: Counter[Hashable],
) -> LikelyCause | None:
    """Explain the surplus and unread samples, or return None if there are none."""
    samples_per_step = sum(max(map(len, steps), default=0) for steps in samples.steps.values())
    if not surplus:
        if not unread:
            return None
        return _DROPPED if unread.total() < samples_per_step else _UNCOVERED
    shards = [set(samples.read_by(rank)) for rank in samples.steps]
    if len(expected) > 1 and len(shards) > 1 and all(shard >= expected.keys() for shard in shards):
        return _UNSHARDED
    if unread:
        return ORDERED_DIFFERENTLY
    if surplus.total() < samples_per_step and surplus.keys() <= expected.keys():
        return _PADDED
    shards_are_disjoint = sum(map(len, shards)) == len(expected)
    return _REPEATED_BY_WORKERS if shards_are_disjoint else ORDERED_DIFFERENTLY


def _describe_surplus(
    samples: EpochSamples, expected: Counter[Hashable], surplus: Counter[Hashable]
) -> str:
    first = next(iter(surplus))
    readers = name_ranks(rank for rank in samples.steps if first in samples.read_by(rank))
    problem = "Read too often" if first in expected else "Not in the data set"
    return (
        f"{problem}: {_list_samples(samples, surplus)}; the first of these was read by {readers}."
    )


def _list_samples(samples: EpochSamples, keys: Iterable[Hashable]) -> str:
    return abbreviate_list([samples.previews.get(key, f"index {key}") for key in keys])
