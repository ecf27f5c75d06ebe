"""`check_rng`'s judgement of the ranks' records."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pytest_ddp._rules import partners
from pytest_ddp._rules.partners import Partners, Records
from pytest_ddp.trace import Finding, Trace
from pytest_ddp.trace.finding import LikelyCause
from pytest_ddp.trace.records import LoopRecord, RandomDraw, TrainedBatch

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


def check_rng(trace: Trace) -> Iterator[Finding]:
    """Yield what is wrong with the random numbers: each fault once, where it first shows."""
    records = partners.records_of(trace)
    for rule in (_workers_draw_alike, _ranks_draw_alike, _epochs_draw_alike, _partners_differ):
        first_by_code: dict[str, Finding] = {}
        for finding in rule(records):
            first_by_code.setdefault(finding.code, finding)
        yield from first_by_code.values()
    yield from partners.unless_any(records)


def _workers_draw_alike(records: Records) -> Iterator[Finding]:
    for rank, record in records.items():
        yield from _workers_alike(rank, record)


def _ranks_draw_alike(records: Records) -> Iterator[Finding]:
    shared = _shared_draws(records)
    for pair in partners.data_parallel(records):
        on_purpose = {
            state
            for state, groups in shared.items()
            if any(set(pair.ranks) <= group for group in groups)
        }
        yield from _draws_alike(pair, records[pair.first], records[pair.second], on_purpose)
        yield from _augmented_alike(pair, records[pair.first], records[pair.second])


def _shared_draws(records: Records) -> dict[str, list[set[int]]]:
    """Return, by a draw's state, the sets of ranks that one or more broadcasts of it connect."""
    shared: dict[str, list[set[int]]] = {}
    for draw in (
        draw for record in records.values() for batch in record.batches for draw in batch.draws
    ):
        for ranks in draw.shared_with:
            known = shared.get(draw.state, [])
            joined = set(ranks).union(*(group for group in known if not group.isdisjoint(ranks)))
            shared[draw.state] = [joined, *(group for group in known if group.isdisjoint(ranks))]
    return shared


def _epochs_draw_alike(records: Records) -> Iterator[Finding]:
    for rank, record in records.items():
        yield from _epochs_alike(rank, record)


def _partners_differ(records: Records) -> Iterator[Finding]:
    for pair in partners.tensor_parallel(records):
        found = first_disagreement(pair, records)
        if found is not None and (found.draw or found.is_augmented):
            what = f"the draw at {found.draw.place}" if found.draw else "the loader's augmentation"
            yield Finding(
                "tensor-parallel-randomness",
                f"tensor-parallel {pair} draw different random numbers where they must agree: "
                f"{what} acts on values that both hold, at {found.module}",
                cause="each has its own seed, although they compute one batch together",
                remedy="give the ranks of a tensor-parallel group one seed: seed + the "
                "data-parallel rank, and not the global rank",
                where=found.draw.place if found.draw else "",
                ranks=pair.ranks,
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


def _draws_alike(
    pair: Partners, one: LoopRecord, two: LoopRecord, on_purpose: set[str]
) -> Iterator[Finding]:
    theirs = {(draw.state, draw.place) for draw in trained_draws(two.batches_of(pair.model))}
    for draw in trained_draws(one.batches_of(pair.model)):
        if (draw.state, draw.place) in theirs and draw.state not in on_purpose:
            yield Finding(
                "same-dropout" if draw.is_in_model else "same-noise",
                f"{pair} train on the same random numbers: both draw the same ones, of shape "
                f"{draw.shape}, at {draw.place}",
                cause=_ONE_SEED,
                remedy=_SEED_BY_RANK,
                severity="warning" if draw.is_in_model else "error",
                where=draw.place,
                ranks=pair.ranks,
            )


def _augmented_alike(pair: Partners, one: LoopRecord, two: LoopRecord) -> Iterator[Finding]:
    for own, other in zip(one.epochs_of(pair.model), two.epochs_of(pair.model), strict=False):
        if own.indices == other.indices:  # They may mean to cut one global batch between them.
            continue
        theirs = {(used.generator, used.states) for used in other.augmentations}
        for used in own.augmentations:
            if (used.generator, used.states) in theirs:
                who = f"{pair}" if used.worker is None else f"the workers of {pair}"
                is_global = "global" in used.generator
                yield Finding(
                    "same-augmentation",
                    f"{who} augment their samples with the same random numbers, from "
                    f"{used.generator} ({own.place})",
                    cause=_ONE_SEED
                    + ", from which their workers' seeds come" * (used.worker is not None),
                    remedy=f"{_SEED_BY_RANK}; add the rank to any seed in worker_init_fn too"
                    if is_global
                    else "add the data-parallel rank to that generator's seed",
                    where=own.place,
                    ranks=pair.ranks,
                )


def _workers_alike(rank: int, record: LoopRecord) -> Iterator[Finding]:
    for epoch in record.epochs:
        for one, other in itertools.combinations(epoch.augmentations, 2):
            is_alike = (one.generator, one.states) == (other.generator, other.states)
            if is_alike and one.worker != other.worker:
                yield Finding(
                    "same-augmentation",
                    f"workers {one.worker} and {other.worker} of rank {rank} augment their samples "
                    f"with the same random numbers, from {one.generator} ({epoch.place})",
                    cause="each worker has a copy of that generator in the same state, or gives it "
                    "the same seed",
                    remedy="seed it in worker_init_fn from get_worker_info().seed, which differs "
                    "by worker and by epoch",
                    where=epoch.place,
                    ranks=[rank],
                )


def _epochs_alike(rank: int, record: LoopRecord) -> Iterator[Finding]:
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
                {(use.generator, use.states) for use in e.augmentations} for e in (earlier, later)
            ]
            if earlier.indices != later.indices and len(used[0]) > 1 and used[0] == used[1]:
                yield cause.finding(
                    "repeated-randomness",
                    f"rank {rank} augments its samples with the same random numbers in each epoch, "
                    f"from {earlier.augmentations[0].generator} ({later.place})",
                    where=later.place,
                    ranks=[rank],
                )
            batches = record.batches_of(model)
            draws = [
                list(trained_draws([b for b in batches if b.epoch == e.number]))
                for e in (earlier, later)
            ]
            if len({draw.state for draw in draws[0]}) > 1 and draws[0] == draws[1]:
                yield cause.finding(
                    "repeated-randomness",
                    f"rank {rank} trains on the same random numbers in each epoch, at "
                    f"{draws[0][0].place}",
                    where=draws[0][0].place,
                    ranks=[rank],
                )


def first_disagreement(pair: Partners, records: Records) -> Disagreement | None:
    """Find where two tensor-parallel ranks part, if their samples or their draws are the reason."""
    one, two = records[pair.first], records[pair.second]
    epochs = zip(one.epochs_of(pair.model), two.epochs_of(pair.model), strict=False)
    is_augmented = any(a.augmentations and a.indices == b.indices for a, b in epochs)
    for own, other in zip(one.batches_of(pair.model), two.batches_of(pair.model), strict=False):
        draws = zip(own.draws, other.draws, strict=False)
        unlike = {
            number: a
            for number, (a, b) in enumerate(draws)
            if a.state != b.state and not (a.shared_with or b.shared_with)
        }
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
