"""The samples and the random numbers that a run has trained on, step by step."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_ddp.checks.training import messages
from pytest_ddp.checks.training.messages import StepSamples
from pytest_ddp.checks.training.runs import ObservedRun


class RunSamples:
    """The `StepSamples` of all ranks of one run."""

    def __init__(self, run: ObservedRun) -> None:
        self._ranks = {rank.rank: rank for rank in run.ranks}
        self._by_step: dict[int, dict[int, StepSamples]] = {}
        for rank, file in zip(run.ranks, run.files, strict=True):
            for one in messages.read(file, StepSamples):
                known = self._by_step.setdefault(one.step, {}).setdefault(rank.rank, one)
                if known is not one:  # Several optimizers take this step.
                    known.keys += one.keys
                    known.elements += one.elements
                    known.losses += one.losses
                    known.draws += one.draws

    def keys(self, step: int) -> Counter[int]:
        """Count each sample in a step's global batch."""
        return Counter(key for one in self._counted(step) for key in one.keys)

    def elements(self, step: int) -> int:
        return sum(one.elements for one in self._counted(step))

    def has_any(self, keys: Iterable[int]) -> bool:
        """Say whether any step has one of these samples."""
        wanted = set(keys)
        return any(not wanted.isdisjoint(self.keys(step)) for step in self._by_step)

    def is_reordering_of(self, other: "RunSamples") -> bool:
        """Say whether this run repeats its samples no more than the other, whatever their order."""
        ours, theirs = (
            Counter(key for step in run._by_step for key in run.keys(step).elements())
            for run in (self, other)
        )
        return max(ours.values(), default=0) <= max(theirs.values(), default=0)

    def unlike_partners(self, step: int) -> tuple[int, int] | None:
        """Return two ranks that compute one batch together, and have different samples for it."""
        pairs = itertools.combinations(self._by_step.get(step, {}).items(), 2)
        for (first, own), (second, other) in pairs:
            if second in self._ranks[first].model_ranks and own.keys != other.keys:
                return first, second
        return None

    def repeats(self) -> Iterator[tuple[int, int, int]]:
        """Yield each step with two data-parallel ranks that have the same samples and loss."""
        for step, by_rank in self._by_step.items():
            for (first, own), (second, other) in itertools.combinations(by_rank.items(), 2):
                ranks = self._ranks[first]
                are_partners = second in ranks.data_ranks and second not in ranks.model_ranks
                is_same = (own.keys, own.losses) == (other.keys, other.losses)
                if are_partners and is_same and own.keys and not own.is_placeholder:
                    yield step, first, second

    def draw_places(self, step: int) -> list[str]:
        """Return the lines that drew random numbers for a step, if certainly or repeatedly."""
        steps_by_place = Counter(
            place
            for by_rank in self._by_step.values()
            for place in {draw.place for one in by_rank.values() for draw in one.draws}
        )
        draws = (draw for one in self._by_step.get(step, {}).values() for draw in one.draws)
        return [draw.place for draw in draws if draw.is_certain or steps_by_place[draw.place] > 1]

    def _counted(self, step: int) -> Iterator[StepSamples]:
        """Yield the samples of each rank, but of only one of those that share a batch."""
        for rank, samples in self._by_step.get(step, {}).items():
            if rank == min(self._ranks[rank].model_ranks, default=rank):
                yield samples
