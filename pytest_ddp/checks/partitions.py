"""`assert_partitions` checks that the ranks' loaders divide a data set between them.

`epoch_samples` finds out what the ranks read in an epoch, and `judge_epoch` what is wrong with it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.text import abbreviate_list, group_ranks, name_ranks
from pytest_ddp._rules.samples import ORDERED_DIFFERENTLY
from pytest_ddp._state.loader_state import preserved
from pytest_ddp.checks.epoch_samples import EpochSamples, loader_for_epoch, read_epoch, shuffles
from pytest_ddp.checks.peers import Peers, nothing_compared
from pytest_ddp.trace.finding import Finding, LikelyCause, raise_unless_accepted

__tracebackhide__ = True
_CHECK = "assert_partitions"
#: How many epochs must have one order before the shuffle counts as broken. A working shuffle of
#: just two samples does that about once in a million times.
_EPOCHS_TO_PROVE_SAME_ORDER = 21
#: This many samples at other indices show another order, as does a third of a smaller data set.
#: Fewer may be small random numbers that are equal by chance.
_ENOUGH_MOVED = 10
_SAME_ORDER = Finding(
    "same-order",
    "the loader shuffles, but every epoch has the same order",
    cause="the shuffle does not depend on the epoch",
    remedy="call sampler.set_epoch(epoch) before each epoch, and let the sampler's seed include it",
)
_UNSHARDED = LikelyCause(
    "nothing shares the data out, so every rank reads all of it",
    "give the DataLoader a DistributedSampler, or make an IterableDataset yield only this rank's "
    "and this worker's samples. If each rank already holds a shard of its own, pass the whole "
    "data set as dataset=",
)
_SAME_SHARD = LikelyCause(
    "every rank takes the same share of the data",
    "give the sampler each process's global rank, and not its local rank or a constant",
)
_REPEATED_BY_WORKERS = LikelyCause(
    "the shards do not overlap, but a rank reads its shard several times, as happens when every "
    "DataLoader worker runs through the same IterableDataset",
    "make the data set also divide its samples between the workers, with get_worker_info()",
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
    calls; or a function from an epoch's number to its loader, which must do that itself. Pass the
    whole data set as `dataset` if the loader holds only this rank's part. `exact=False` allows less
    than one step's samples to be repeated or dropped. If the sampler shuffles, or `shuffle=True`,
    the order must change between epochs.
    """
    peers = Peers.of(_CHECK, group)
    require_count(f"{_CHECK}: epochs", epochs)
    if not (isinstance(loader, Iterable) or callable(loader)):
        raise TypeError(
            f"{_CHECK} takes a DataLoader, a sampler, or a function from an epoch to one of them; "
            f"got a {type(loader).__name__}"
        )
    first_by_code: dict[str, Finding] = {}
    orders = set()
    with preserved(None), ExitStack() as restorations:
        for epoch in range(max(epochs, _EPOCHS_TO_PROVE_SAME_ORDER)):
            epoch_loader = loader_for_epoch(loader, epoch, restorations)
            samples = read_epoch(peers, epoch_loader, dataset)
            for finding in judge_epoch(samples, epoch, exact=exact, equal_steps=equal_steps):
                first_by_code.setdefault(finding.code, finding)
            orders.add(repr(samples.steps))
            any_rank_shuffles = any(peers.gather(shuffles(epoch_loader)).values())
            should_shuffle = any_rank_shuffles if shuffle is None else shuffle
            order_must_change = should_shuffle and len(samples.read_by_all()) > 1
            if epoch + 1 >= epochs and (len(orders) > 1 or not order_must_change):
                break
        else:
            first_by_code[_SAME_ORDER.code] = _SAME_ORDER
    raise_unless_accepted(first_by_code.values())
    if peers.size == 1:
        nothing_compared(
            f"{_CHECK} compared no shards, since there is only one rank",
            "pass a group= of all the ranks that share the data",
        )


def judge_epoch(
    samples: EpochSamples, epoch: int, *, exact: bool = True, equal_steps: bool = True
) -> Iterator[Finding]:
    """Yield what is wrong with the data sets, the samples read, and the numbers of steps."""
    yield from _other_orders(samples.indices)
    for finding in _miscounted(samples, epoch):
        if exact or finding.code != "inexact-shards":
            yield finding
    ranks_by_count = group_ranks({rank: len(steps) for rank, steps in samples.steps.items()})
    if equal_steps and len(ranks_by_count) > 1:
        most_first = sorted(ranks_by_count.items(), reverse=True)
        counts = ", ".join(f"{count} on {name_ranks(ranks)}" for count, ranks in most_first)
        message = f"in epoch {epoch} the step counts differ: {counts}"
        yield _UNEQUAL_SHARDS.finding("uneven-shards", message)


def _other_orders(indices: dict[int, dict[int, int]]) -> Iterator[Finding]:
    """Find ranks that have the first rank's samples at other indices.

    The samples themselves may differ from rank to rank, as random data does.
    """
    for rank, other in indices.items():
        first_rank, first = next(iter(indices.items()))
        moved = [key for key in first if key in other and other[key] != first[key]]
        if len(moved) >= max(2, min(_ENOUGH_MOVED, len(first) // 3)):
            message = (
                f"the ranks' data sets differ: one sample has index {first[moved[0]]} on rank "
                f"{first_rank} and {other[moved[0]]} on rank {rank}"
            )
            yield ORDERED_DIFFERENTLY.finding("same-samples", message, ranks=(first_rank, rank))


def _miscounted(samples: EpochSamples, epoch: int) -> Iterator[Finding]:
    """Yield a finding if samples were repeated or left out."""
    read = Counter(samples.read_by_all())
    expected = Counter(set(read) if samples.dataset is None else samples.dataset)
    details = []
    if surplus := list(read - expected):
        readers = name_ranks(rank for rank in samples.steps if surplus[0] in samples.read_by(rank))
        problem = "Read too often" if surplus[0] in expected else "Not in the data set"
        listed = abbreviate_list(list(map(samples.show, surplus)))
        details.append(f"{problem}: {listed}; the first of these was read by {readers}.")
    if unread := expected - read:
        details.append(f"Never read: {abbreviate_list(list(map(samples.show, unread)))}.")
    if not read:
        yield _EMPTY.finding("unread-samples", f"in epoch {epoch} the loader yields nothing")
    elif details:
        code, cause = _classify(samples, read, expected)
        counts = f"the ranks read {read.total()} samples, and the data set has {expected.total()}"
        yield cause.finding(code, f"in epoch {epoch} {counts}", *details)


def _classify(
    samples: EpochSamples, read: Counter[int], expected: Counter[int]
) -> tuple[str, LikelyCause]:
    """Return the code and the cause for samples that were repeated or left out.

    To give each rank as many full batches, a sampler pads or drops less than one step of all ranks.
    """
    surplus, unread = read - expected, expected - read
    one_step = sum(max(map(len, steps), default=0) for steps in samples.steps.values())
    if not surplus or surplus.total() < one_step <= expected.total() - read.total():
        is_remainder = unread.total() < one_step
        return ("inexact-shards", _DROPPED) if is_remainder else ("unread-samples", _UNCOVERED)
    shards = [set(samples.read_by(rank)) for rank in samples.steps]
    if len(expected) > 1 and len(shards) > 1 and all(shard >= expected.keys() for shard in shards):
        return "same-samples", _UNSHARDED
    if not unread and surplus.total() < one_step and surplus.keys() <= expected.keys():
        return "inexact-shards", _PADDED
    if len(shards) > 1 and len(shards[0]) > 1 and all(shard == shards[0] for shard in shards):
        return "same-samples", _SAME_SHARD
    are_disjoint = not unread and sum(map(len, shards)) == len(expected)
    return "same-samples", _REPEATED_BY_WORKERS if are_disjoint else ORDERED_DIFFERENTLY
