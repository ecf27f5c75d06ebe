"""`check_data`'s judgement of the ranks' records."""

import itertools
import math
from collections.abc import Iterator, Sequence

from pytest_ddp._rules import partners
from pytest_ddp._rules.partners import Partners, Records
from pytest_ddp._rules.randomness import first_disagreement
from pytest_ddp.trace import Finding, Trace
from pytest_ddp.trace.finding import LikelyCause
from pytest_ddp.trace.records import Epoch, LoopRecord, TrainedBatch

#: A shuffle repeats an order of this many samples by chance once in 8! = 40,320 times.
_LONG_ENOUGH = 8
#: The share of two ranks' batches that must be alike. A few may be by design, as a warm-up's are.
_MOST_BATCHES = 0.5
#: At this chance, shared samples are no longer put down to a small range of values.
_UNLIKELY = 1e-3
#: Real data sets hold some duplicates, so a smaller share of equal samples is no fault.
_NATURAL_SHARE = 0.05
#: Fewer plain values than this, such as labels, are too often in the same order by chance.
_SHORT = 4
#: Two ranks read one sequence if this share of it is alike. The rest may be padding, or augmented.
_ONE_SEQUENCE = 0.9
ORDERED_DIFFERENTLY = LikelyCause(
    "the ranks shuffle, split or list the data differently before each takes its share",
    "sort any list of files, and give samplers and random splits the same seed on all ranks",
)
_SHARD = (
    "give each data-parallel rank its own samples, with a DistributedSampler or by slicing the "
    "batch by rank"
)


def check_data(trace: Trace) -> Iterator[Finding]:
    """Yield what is wrong with the samples: each fault once, for the first ranks that show it."""
    records = partners.records_of(trace)
    for rule in (_ranks_share_samples, _workers_share_samples, _order_repeats, _partners_differ):
        yield from itertools.islice(rule(records), 1)
    yield from partners.unless_any(records)


def _ranks_share_samples(records: Records) -> Iterator[Finding]:
    for compare in (_overlapping_epochs, _equal_inputs):  # The first can name the sampler's fault.
        for pair in partners.data_parallel(records):
            yield from compare(pair, records[pair.first], records[pair.second])


def _workers_share_samples(records: Records) -> Iterator[Finding]:
    for rank, record in records.items():
        yield from _repeating_workers(rank, record)


def _order_repeats(records: Records) -> Iterator[Finding]:
    for rank, record in records.items():
        yield from _repeating_order(rank, record)


def _partners_differ(records: Records) -> Iterator[Finding]:
    for pair in partners.tensor_parallel(records):
        found = first_disagreement(pair, records)
        if found is not None and found.draw is None and not found.is_augmented:
            yield Finding(
                "tensor-parallel-samples",
                f"tensor-parallel {pair} compute one batch together, but were given different "
                f"samples ({found.batch.place})",
                cause="the data is sharded over all ranks, and not over the data-parallel ones",
                remedy="take the sampler's rank and num_replicas from the mesh's data-parallel "
                "dimension, or broadcast the batch within the tensor-parallel group",
                where=found.batch.place,
                ranks=pair.ranks,
            )


def _overlapping_epochs(pair: Partners, one: LoopRecord, two: LoopRecord) -> Iterator[Finding]:
    epochs = zip(one.epochs_of(pair.model), two.epochs_of(pair.model), strict=False)
    for number, (own, other) in enumerate(epochs, 1):
        if not (own.is_cut or other.is_cut) and (shared := _overlap(own, other, pair.size)):
            yield _cause_of_overlap(pair, own, other).finding(
                "same-samples",
                f"{pair} train on the same samples: {shared} of the {len(own.samples.keys)} that "
                f"rank {pair.first} has in epoch {number} ({own.place})",
                where=own.place,
                ranks=pair.ranks,
            )


def _overlap(own: Epoch, other: Epoch, size: int) -> int:
    """Compare by index where both have one data set, which sees through augmentation."""
    is_even = len(own.samples.keys) == len(other.samples.keys)
    are_whole = own.is_finished and other.is_finished
    padding = (size * own.pads_to - 1) * is_even
    if not _share_indices(own, other):
        are_varied = own.samples.are_varied and other.samples.are_varied
        keys = own.samples.keys, other.samples.keys
        return shared_samples(*keys, padding=padding, are_varied=are_varied, are_whole=are_whole)
    first_lap = None if are_whole else max(2, own.size // size)
    return shared_samples(
        own.indices[:first_lap],
        other.indices[:first_lap],
        padding=padding * are_whole,
        are_unique=own.never_repeats and other.never_repeats,
    )


def _share_indices(own: Epoch, other: Epoch) -> bool:
    if not (own.indices and other.indices and own.dataset == other.dataset != ""):
        return False
    if own.augmentations or any(len(e.indices) != len(e.samples.keys) for e in (own, other)):
        return True
    contents = dict(zip(own.indices, own.samples.keys, strict=True))
    pairs = zip(other.indices, other.samples.keys, strict=True)
    agreements = [contents[index] == key for index, key in pairs if index in contents]
    return not agreements or any(agreements)


def _cause_of_overlap(pair: Partners, own: Epoch, other: Epoch) -> LikelyCause:
    if own.is_stream:
        return LikelyCause(
            "the IterableDataset does not take this rank's share, or the shares overlap",
            "in its __iter__, yield only the samples of this rank and worker",
        )
    same_data = own.dataset == other.dataset != ""
    if own.shuffles and not own.never_repeats and own.indices == other.indices:
        return LikelyCause(
            f"the {own.sampler} draws from a generator that has the same seed on each rank",
            "give it a generator whose seed has the data-parallel rank added",
        )
    if not (own.settings and other.settings):
        # Ranks that both read nearly all of one subset have a training split, and no shards.
        is_unsharded = len({*own.indices} & {*other.indices}) >= _ONE_SEQUENCE * len(own.indices)
        if same_data and len(own.indices) < own.size and own.is_finished and not is_unsharded:
            return LikelyCause(
                "the ranks' shards overlap", "cut them from one order, with no overlap"
            )
        remedy = "pass sampler=DistributedSampler(dataset), and call its set_epoch in each epoch"
        if own.sampler not in ("SequentialSampler", "RandomSampler"):
            remedy += "; or make your sampler or batch_sampler yield only this rank's share"
        return LikelyCause(
            f"the loader has a {own.sampler} and no DistributedSampler, and the ranks' data is "
            "not split in another way",
            remedy,
        )
    for name in ("seed", "epoch"):
        if (ours := own.settings.get(name)) != (theirs := other.settings.get(name)):
            return LikelyCause(
                f"the DistributedSampler's {name} is {ours} on rank {pair.first} and {theirs} on "
                f"rank {pair.second}, so they take their shares from different orders",
                f"give it the same {name} on all ranks",
            )
    if own.settings == other.settings:
        return LikelyCause(
            f"both DistributedSamplers have rank={own.settings.get('rank')} and "
            f"num_replicas={own.settings.get('num_replicas')}",
            "pass the rank and the size of the data-parallel group, and not those of a node",
        )
    return ORDERED_DIFFERENTLY


def _repeating_workers(rank: int, record: LoopRecord) -> Iterator[Finding]:
    for epoch in (epoch for epoch in record.epochs if epoch.is_stream):
        by_worker: dict[int, list[int]] = {}
        for worker, key in zip(epoch.workers, epoch.samples.keys, strict=True):
            if worker is not None:
                by_worker.setdefault(worker, []).append(key)
        for first, second in itertools.combinations(sorted(by_worker), 2):
            if shared := shared_samples(
                by_worker[first],
                by_worker[second],
                are_varied=epoch.samples.are_varied,
                are_whole=epoch.is_finished,
            ):
                yield Finding(
                    "same-samples",
                    f"workers {first} and {second} of rank {rank} yield the same samples: {shared} "
                    f"of worker {first}'s {len(by_worker[first])} ({epoch.place})",
                    cause="each worker has its own copy of the IterableDataset, and reads it all",
                    remedy="in its __iter__, take this worker's share by get_worker_info()",
                    where=epoch.place,
                    ranks=[rank],
                )


def _equal_inputs(pair: Partners, one: LoopRecord, two: LoopRecord) -> Iterator[Finding]:
    """Compare what the model itself was given, which needs no loader."""
    both = zip(one.batches_of(pair.model), two.batches_of(pair.model), strict=False)
    real = [
        (a, b) for a, b in both if a.inputs.keys and not (a.inputs.is_placeholder or a.is_gathered)
    ]
    equal = [a for a, b in real if _are_equal(a, b)]
    if equal and len(equal) >= _MOST_BATCHES * len(real):
        yield Finding(
            "same-samples",
            f"{pair} train on the same samples: the model's inputs are equal in {len(equal)} of "
            f"{len(real)} batches ({equal[0].place})",
            cause="the ranks read, or make from one seed, the same data",
            remedy=_SHARD,
            where=equal[0].place,
            ranks=pair.ranks,
        )
    elif not any(not epoch.is_cut for epoch in one.epochs_of(pair.model)):
        overlapping = [a for a, b in real if _overlap_in_part(a, b, pair.size)]
        if len(overlapping) > _MOST_BATCHES * len(real):
            yield Finding(
                "same-samples",
                f"{pair} train on the same samples: the model's inputs have rows in common in "
                f"{len(overlapping)} of {len(real)} batches ({overlapping[0].place})",
                cause="the ranks' slices of the batch overlap",
                remedy=_SHARD,
                where=overlapping[0].place,
                ranks=pair.ranks,
            )


def _are_equal(own: TrainedBatch, other: TrainedBatch) -> bool:
    """Equal inputs with other targets, as in a graph that all ranks hold, give another loss."""
    has_same_rows = sorted(own.inputs.keys) == sorted(other.inputs.keys)
    is_reordered = own.inputs.keys != other.inputs.keys and own.inputs.are_varied
    return has_same_rows and (own.loss == other.loss or bool(own.draws) or is_reordered)


def _overlap_in_part(own: TrainedBatch, other: TrainedBatch, size: int) -> bool:
    keys = own.inputs.keys, other.inputs.keys
    if not own.inputs.are_varied or set(keys[0]) == set(keys[1]):
        return False
    return bool(shared_samples(*keys, padding=size - 1, are_varied=True))


def _repeating_order(rank: int, record: LoopRecord) -> Iterator[Finding]:
    for model in record.models:
        by_loader: dict[tuple[str, int], list[Epoch]] = {}
        for epoch in record.epochs_of(model):
            by_loader.setdefault((epoch.sampler, epoch.size), []).append(epoch)
            if epoch.shuffles and epoch.is_replayed:
                yield Finding(
                    "same-order",
                    f"rank {rank} trains on its shuffled samples in the same order again "
                    f"({epoch.place})",
                    cause="the batches of one epoch are kept and replayed, as itertools.cycle does",
                    remedy="iterate over the loader anew in each epoch, after set_epoch(epoch)",
                    where=epoch.place,
                    ranks=[rank],
                )
        for epochs in by_loader.values():
            for number, (earlier, later) in enumerate(itertools.pairwise(epochs), 1):
                # A stream that is told its epoch has no other use for it than to shuffle.
                is_told = earlier.is_stream and earlier.settings != later.settings
                if (earlier.shuffles or is_told) and _have_one_order(earlier, later):
                    yield _cause_of_one_order(earlier, later).finding(
                        "same-order",
                        f"rank {rank} trains on its shuffled samples in the same order in epochs "
                        f"{number} and {number + 1} ({later.place})",
                        where=later.place,
                        ranks=[rank],
                    )


def _have_one_order(earlier: Epoch, later: Epoch) -> bool:
    by_index = earlier.indices and later.indices and earlier.dataset == later.dataset
    one, other = (epoch.indices if by_index else epoch.samples.keys for epoch in (earlier, later))
    count = min(len(one), len(other))
    is_certain = "seed" in earlier.settings and earlier.settings == later.settings
    return one[:count] == other[:count] and len(set(one[:count])) >= (
        2 if is_certain else _LONG_ENOUGH
    )


def _cause_of_one_order(earlier: Epoch, later: Epoch) -> LikelyCause:
    if "seed" in earlier.settings and earlier.settings == later.settings:
        return LikelyCause(
            f"the DistributedSampler's epoch is {later.settings.get('epoch')} in both",
            "call sampler.set_epoch(epoch) before each epoch",
        )
    return LikelyCause(
        "the shuffle's seed is the same in each epoch: set_epoch is not called, or does not reach "
        "the sampler or the workers; or a generator is seeded anew",
        "call set_epoch(epoch) before each epoch, or add the epoch's number to the seed",
    )


def shared_samples(
    one: Sequence[int],
    other: Sequence[int],
    *,
    padding: int = 0,
    are_varied: bool = False,
    are_unique: bool = False,
    are_whole: bool = True,
) -> int:
    """Return how many samples the two have in common, or 0 if that shows no fault.

    `are_varied` is as in `Samples`, and `are_unique` says that equal keys are certainly one sample.
    Unless both `are_whole` epochs, a stream may have begun its next lap unseen, in which it rightly
    gives one rank what another has had. Then only samples in the same places count.
    """
    count, shared = min(len(one), len(other)), len(set(one) & set(other))
    in_place = sum(a == b for a, b in zip(one, other, strict=False))
    is_enough = shared > 1 and (are_varied or are_unique or count >= _SHORT)
    if is_enough and in_place >= _ONE_SEQUENCE * count and (shared > 2 or in_place == count):
        return shared
    if not are_whole or (beyond := shared - padding) <= 0:
        return 0
    repeats = len(one) + len(other) - len(set(one)) - len(set(other))
    if not repeats and (are_unique or (are_varied and beyond >= _NATURAL_SHARE * count)):
        return shared
    is_all = not repeats and is_enough and shared == count
    return shared if is_all or _chance_of(beyond, repeats) < _UNLIKELY else 0


def _chance_of(between: int, within: int) -> float:
    """Return the chance of so many repeats between two runs, beside so few within them.

    If both draw at random from one range, a repeat is as likely to be of either kind.
    """
    total = between + within
    if total > 100:  # From here the normal approximation is as good, and much quicker.
        return math.erfc((between - within - 1) / math.sqrt(2 * total)) / 2
    return float(sum(math.comb(total, count) for count in range(between, total + 1)) / 2**total)
