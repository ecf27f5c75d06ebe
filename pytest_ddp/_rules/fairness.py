"""How two runs of a job can be made comparable, and what still keeps them from being so."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pytest_ddp._protocol.jobs import DrawSite, Fairness, Replay, ReplayedSite
from pytest_ddp._rules.training_runs import TrainingRun
from pytest_ddp.trace import Finding
from pytest_ddp.trace.finding import LikelyCause

FLOAT32_EPSILON = 2.0**-23


def fairer_plans(run: TrainingRun, first: TrainingRun) -> list[Fairness]:
    """Return the plans that are worth another pair of runs, the likeliest first."""
    is_coarse = max(run.epsilon, first.epsilon) > FLOAT32_EPSILON
    is_slight = any(found.is_slight for found in run.differences)
    has_batch_norm = any(rank.batch_norm for rank in run.ranks.values())
    sites = dict(_replayed_sites(run, first))
    if not (is_coarse or is_slight or has_batch_norm or sites):
        return []
    replay = Replay(sites, _share_of_each_rank(first), is_interleaved=True)
    replays = [replay]
    if replay.joins_rows:
        replays.append(replace(replay, is_interleaved=False))
        replays.sort(key=lambda replay: not lines_up(run, first, replay))
    return [Fairness(True, has_batch_norm, is_coarse or is_slight, replay) for replay in replays]


def lines_up(run: TrainingRun, first: TrainingRun, replay: Replay) -> bool:
    """Say whether both runs have the first step's samples in the order that the replay assumes."""
    if not replay.joins_rows:
        return True
    orders = []
    for each in (run, first):
        batch = list(each.batch(1))
        passes = max((len(samples.losses) for samples in batch), default=0)
        order: list[int] = []
        for number in range(passes):
            order += replay.joined([_part(samples.keys, number, passes) for samples in batch])
        orders.append(order)
    return orders[0] == orders[1] != []


def _part(keys: list[int], number: int, count: int) -> list[int]:
    return keys[number * len(keys) // count : (number + 1) * len(keys) // count]


def _replayed_sites(run: TrainingRun, first: TrainingRun) -> Iterator[tuple[str, ReplayedSite]]:
    """Yield each site of both runs, unless all of them drew alike as it is."""
    both = [(key, ours, first.draw_sites.get(key)) for key, ours in run.draw_sites.items()]
    common = [(k, ours, theirs[0]) for k, ours, theirs in both if theirs and _is_replayable(ours)]
    if all(ours[0].digest == theirs.digest for _, ours, theirs in common):
        return
    for key, ours, theirs in common:
        dim = None
        if not _is_whole(ours[0], theirs):
            sides = enumerate(zip(ours[0].shape, theirs.shape, strict=False))
            cut = (
                d for d, (a, b) in sides if a < b and a * len(run.shares) == b * len(first.shares)
            )
            dim = next(cut, 0)
        yield key, ReplayedSite([site.path for site in ours], dim)


def _is_replayable(sites: list[DrawSite]) -> bool:
    return sites[0].kind != "dropout"


def _is_whole(ours: DrawSite, theirs: DrawSite) -> bool:
    return ours.kind == "order" or ours.elements == theirs.elements


def _share_of_each_rank(run: TrainingRun) -> list[int]:
    firsts = (
        min(run.ranks[rank].model_ranks, default=rank) if rank in run.ranks else -1
        for rank in range(run.world_size)
    )
    return [run.shares.index(rank) if rank in run.shares else 0 for rank in firsts]


def different_shuffles(run: TrainingRun, first: TrainingRun) -> str:
    """Return the line at which each rank puts the whole data set into an order of its own."""
    for key, sites in run.draw_sites.items():
        is_of_all = sites[0].kind == "order" and key in first.draw_sites
        if is_of_all and len({site.digest for site in sites}) > 1:
            return sites[0].place or "its sampler"
    return ""


def unreplayed_draws(
    run: TrainingRun, first: TrainingRun, step: int, replay: Replay | None
) -> Iterator[tuple[str, LikelyCause]]:
    """Yield each line whose random numbers are not the same for each sample in both runs.

    One that draws in a single step may have nothing to do with training, unless the samples differ.
    """
    has_other_samples = run.keys(step) != first.keys(step)
    streams = [rank.random_stream for rank in run.ranks.values() if rank.random_stream]
    if streams and has_other_samples:
        text = f"{streams[0]} draws random numbers in a loader's worker, where none can be replayed"
        yield "", LikelyCause(text, "run the job with num_workers=0 for this check")
    for key, sites in run.draw_sites.items():
        site, theirs = sites[0], first.draw_sites.get(key)
        is_in_loop = site.steps > 1 or run.steps == 1
        if not (
            _is_replayable(sites) and site.is_for_training and (is_in_loop or has_other_samples)
        ):
            continue
        if not theirs:
            text = f"{first.label} it draws no numbers there, or from another range"
            remedy = "draw for the global batch, from one seed, and let each rank take its part"
        elif not _is_whole(site, theirs[0]):
            if replay is not None and lines_up(run, first, replay):
                continue
            text = "it is not known which of its random numbers belong to which sample"
            remedy = "give each rank every Nth sample of a batch, or one slice of it"
        elif site.kind != "order" and len({own.digest for own in sites}) > 1:
            text = "each rank draws its own numbers there, as many as one rank does alone"
            remedy = "draw them from a generator that has the same seed on all ranks"
        else:
            continue
        yield site.place, LikelyCause(text, remedy)


def tensor_parallel_dropout(run: TrainingRun, first: TrainingRun) -> Iterator[Finding]:
    """Find masks that differ for activations which ranks share. The runs have not applied them."""
    for rank, own in run.ranks.items():
        leader = run.ranks.get(min(own.model_ranks, default=rank), own)
        digests = {site.key: site.digest for site in leader.draws if site.kind == "dropout"}
        for site in own.draws:
            if digests.get(site.key, site.digest) != site.digest and site.key in first.draw_sites:
                whole = math.prod(first.draw_sites[site.key][0].shape) * len(first.shares)
                if math.prod(site.shape) * len(run.shares) == whole:
                    yield Finding(
                        "tensor-parallel-randomness",
                        f"ranks {leader.rank} and {rank} drop other elements of one activation",
                        cause="their generators are in different states",
                        remedy="seed them by the data-parallel rank",
                        where=site.place,
                    )
                    return
