"""`check_rng`'s judgement of the ranks' records."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pytest_ddp.checks.loops import partners
from pytest_ddp.checks.loops.partners import Partners, Records
from pytest_ddp.checks.loops.record import LoopRecord, RandomDraw, TrainedBatch
from pytest_ddp.checks.support.failures import LikelyCause, failure

_ONE_SEED = "the ranks' generators are in the same state, as after the same seed on each"
_SEED_BY_RANK = "once the model is built, seed that generator with seed + the data-parallel rank"


class Disagreement(NamedTuple):
    """The first input that tensor-parallel ranks must have in common, and have not."""

    batch: TrainedBatch
    module: str
    #: The draw that made them differ. None if they were given different samples.
    draw: RandomDraw | None
    #: They have the same samples from their loaders, but augmented differently.
    is_augmented: bool = False


def find_faults(records: Records) -> Iterator[AssertionError]:
    """Yield what is wrong with the random numbers."""
    for rank, record in records.items():
        yield from _workers_alike(rank, record)
    for pair in partners.data_parallel(records):
        yield from _draws_alike(pair, records[pair.first], records[pair.second])
        yield from _augmented_alike(pair, records[pair.first], records[pair.second])
    for rank, record in records.items():
        yield from _epochs_alike(rank, record)
    for pair in partners.tensor_parallel(records):
        found = first_disagreement(pair, records)
        if found is not None and (found.draw or found.is_augmented):
            what = f"the draw at {found.draw.place}" if found.draw else "the loader's augmentation"
            yield failure(
                f"tensor-parallel {pair} draw different random numbers where they must agree: "
                f"{what} acts on values that both hold, at {found.module}",
                LikelyCause(
                    "each has its own seed, although they compute one batch together",
                    "give the ranks of a tensor-parallel group one seed: seed + the data-parallel "
                    "rank, and not the global rank",
                ),
            )


def trained_draws(batches: list[TrainedBatch]) -> Iterator[RandomDraw]:
    """Yield the draws that were trained on. One that is uncertain must come again in the loop."""
    uses = Counter(place for batch in batches for place in {draw.place for draw in batch.draws})
    states = Counter(draw.place for draw in {d.state: d for b in batches for d in b.draws}.values())
    inputs = Counter(tuple(batch.inputs.keys) for batch in batches)
    for batch in batches:
        is_fixed = inputs[tuple(batch.inputs.keys)] > 1  # Such as a prompt that is made only once.
        for draw in batch.draws:
            is_certain = draw.is_certain and not (is_fixed and uses[draw.place] == 1)
            if is_certain or min(uses[draw.place], states[draw.place]) > 1:
                yield draw


def _draws_alike(pair: Partners, one: LoopRecord, two: LoopRecord) -> Iterator[AssertionError]:
    theirs = {(draw.state, draw.place) for draw in trained_draws(two.batches_of(pair.model))}
    for draw in trained_draws(one.batches_of(pair.model)):
        if (draw.state, draw.place) in theirs:
            yield failure(
                f"{pair} train on the same random numbers: both draw the same ones, of shape "
                f"{draw.shape}, at {draw.place}",
                LikelyCause(_ONE_SEED, _SEED_BY_RANK),
            )


def _augmented_alike(pair: Partners, one: LoopRecord, two: LoopRecord) -> Iterator[AssertionError]:
    for own, other in zip(one.epochs_of(pair.model), two.epochs_of(pair.model), strict=False):
        if own.indices == other.indices:  # They may mean to cut one global batch between them.
            continue
        theirs = {(used.generator, used.states) for used in other.augmentations}
        for used in own.augmentations:
            if (used.generator, used.states) in theirs:
                who = f"{pair}" if used.worker is None else f"the workers of {pair}"
                is_global = "global" in used.generator
                yield failure(
                    f"{who} augment their samples with the same random numbers, from "
                    f"{used.generator} ({own.place})",
                    LikelyCause(
                        _ONE_SEED
                        + ", from which their workers' seeds come" * (used.worker is not None),
                        f"{_SEED_BY_RANK}; add the rank to any seed in worker_init_fn too"
                        if is_global
                        else "add the data-parallel rank to that generator's seed",
                    ),
                )


def _workers_alike(rank: int, record: LoopRecord) -> Iterator[AssertionError]:
    for epoch in record.epochs:
        for one, other in itertools.combinations(epoch.augmentations, 2):
            is_alike = (one.generator, one.states) == (other.generator, other.states)
            if is_alike and one.worker != other.worker:
                yield failure(
                    f"workers {one.worker} and {other.worker} of rank {rank} augment their samples "
                    f"with the same random numbers, from {one.generator} ({epoch.place})",
                    LikelyCause(
                        "each worker has a copy of that generator in the same state, or gives it "
                        "the same seed",
                        "seed it in worker_init_fn from get_worker_info().seed, which differs by "
                        "worker and by epoch",
                    ),
                )


def _epochs_alike(rank: int, record: LoopRecord) -> Iterator[AssertionError]:
    """Only a new order of the samples shows that the numbers do not follow from each sample."""
    cause = LikelyCause(
        "the generator gets the same seed in each epoch, or each new worker gets the same copy",
        "add the epoch to that seed; in worker_init_fn, take it from get_worker_info().seed",
    )
    for model in record.models:
        for earlier, later in itertools.pairwise(record.epochs_of(model)):
            if (earlier.indices, earlier.samples.keys) == (later.indices, later.samples.keys):
                continue
            used = [
                {(one.generator, one.states) for one in e.augmentations} for e in (earlier, later)
            ]
            if earlier.indices != later.indices and len(used[0]) > 1 and used[0] == used[1]:
                yield failure(
                    f"rank {rank} augments its samples with the same random numbers in each epoch, "
                    f"from {earlier.augmentations[0].generator} ({later.place})",
                    cause,
                )
            batches = record.batches_of(model)
            draws = [
                list(trained_draws([b for b in batches if b.epoch == e.number]))
                for e in (earlier, later)
            ]
            if len({draw.state for draw in draws[0]}) > 1 and draws[0] == draws[1]:
                yield failure(
                    f"rank {rank} trains on the same random numbers in each epoch, at "
                    f"{draws[0][0].place}",
                    cause,
                )


def first_disagreement(pair: Partners, records: Records) -> Disagreement | None:
    """Find where two tensor-parallel ranks part, if their samples or their draws are the reason."""
    one, two = records[pair.first], records[pair.second]
    epochs = zip(one.epochs_of(pair.model), two.epochs_of(pair.model), strict=False)
    is_augmented = any(a.augmentations and a.indices == b.indices for a, b in epochs)
    for own, other in zip(one.batches_of(pair.model), two.batches_of(pair.model), strict=False):
        draws = zip(own.draws, other.draws, strict=False)
        unlike = {number: a for number, (a, b) in enumerate(draws) if a.state != b.state}
        # The number of draws after which the two were last seen to agree.
        agreed = 0
        for ours, theirs in zip(own.shared_inputs, other.shared_inputs, strict=False):
            if not ours.must_agree:
                if ours.digest == theirs.digest and ours.draws_before in unlike:
                    return Disagreement(own, ours.module, unlike[ours.draws_before])
            elif ours.digest == theirs.digest:
                agreed = ours.draws_before
            elif since := [unlike[n] for n in range(agreed, ours.draws_before) if n in unlike]:
                return Disagreement(own, ours.module, since[-1])
            elif own.inputs.keys != other.inputs.keys:
                return Disagreement(own, ours.module, None, is_augmented)
            else:
                return None  # Their weights differ, which is for `check_sync` to say.
    return None
