"""What the trace of one run of `assert_same_training` says of its training."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from pytest_ddp._protocol.jobs import (
    DrawSite,
    ParameterDifference,
    RankTraining,
    StepSamples,
    TrainedShard,
)
from pytest_ddp.trace import Trace


class TrainingRun:
    """One whole run."""

    def __init__(self, trace: Trace, label: str) -> None:
        #: The label says where a value comes from, as in "at world size 2".
        self.trace, self.label, self.world_size = trace, label, len(trace.ranks)
        #: The ranks that have taken a step; and by step, what each has trained on.
        self.ranks: dict[int, RankTraining] = {}
        self.samples: defaultdict[int, dict[int, StepSamples]] = defaultdict(dict)
        self.differences = [d for rank in trace.ranks for d in rank.records_of(ParameterDifference)]
        for rank in trace.ranks:
            for record in (record for record in rank.records_of(RankTraining) if record.steps):
                self.ranks[record.rank] = record
                for samples in rank.records_of(StepSamples):
                    self._add_samples(record.rank, samples)
        self.steps = max((rank.steps for rank in self.ranks.values()), default=0)

    def _add_samples(self, rank: int, samples: StepSamples) -> None:
        """Several optimizers may take part in a step."""
        known = self.samples[samples.step].setdefault(rank, StepSamples(samples.step))
        known.keys += samples.keys
        known.elements += samples.elements
        known.losses += samples.losses
        known.gathered_at = known.gathered_at or samples.gathered_at
        for name, values in samples.settings.items():
            known.settings.setdefault(name, []).extend(values)
        known.is_placeholder |= samples.is_placeholder

    @cached_property
    def parameters(self) -> list[list[TrainedShard]]:
        """In the first run, each parameter's shards, with one of each set of replicas."""
        found: defaultdict[str, dict[str, TrainedShard]] = defaultdict(dict)
        for shard in (shard for rank in self.ranks.values() for shard in rank.shards):
            found[shard.identity].setdefault(f"{shard.values.offsets} {shard.values.shape}", shard)
        distinct: dict[frozenset[str], list[TrainedShard]] = {}
        for shards in (list(by_place.values()) for by_place in found.values()):
            distinct.setdefault(frozenset(shard.digest for shard in shards), shards)
        return list(distinct.values())

    @cached_property
    def shares(self) -> list[int]:
        """One rank for each share of the global batch."""
        return [r for r, own in sorted(self.ranks.items()) if r == min(own.model_ranks, default=r)]

    @cached_property
    def draw_sites(self) -> dict[str, list[DrawSite]]:
        """By its key, each site as the `shares` have it that drew there."""
        found = defaultdict(list)
        for site in (site for rank in self.shares for site in self.ranks[rank].draws):
            found[site.key].append(site)
        return dict(found)

    @property
    def epsilon(self) -> float:
        return max((rank.epsilon for rank in self.ranks.values()), default=0.0)

    @cached_property
    def all_keys(self) -> Counter[int]:
        return Counter(key for step in list(self.samples) for key in self.keys(step).elements())

    def keys(self, step: int) -> Counter[int]:
        """Count each sample in a step's global batch."""
        return Counter(key for samples in self.batch(step) for key in samples.keys)

    def batch(self, step: int) -> Iterator[StepSamples]:
        """Yield the samples of each rank, but of only one of those that share a batch."""
        return (self.samples[step][rank] for rank in self.shares if rank in self.samples[step])

    def unlike_partners(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield two ranks that compute one batch together, and have different samples for it."""
        for (first, own), (second, other) in itertools.combinations(self.samples[step].items(), 2):
            if second in self.ranks[first].model_ranks and own.keys != other.keys:
                yield first, second

    def repeats(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield two data-parallel ranks that have the same samples and loss."""
        for (first, own), (second, other) in itertools.combinations(self.samples[step].items(), 2):
            ranks = self.ranks[first]
            are_partners = second in ranks.data_ranks and second not in ranks.model_ranks
            is_same = (own.keys, own.losses) == (other.keys, other.losses)
            if are_partners and is_same and own.keys and not own.is_placeholder:
                yield first, second
