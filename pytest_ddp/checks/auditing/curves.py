"""The loss and the learning rate of two runs, step by step, for the plots of where they part."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from pytest_ddp._protocol.outputs import RankOutputs
from pytest_ddp.checks.auditing.report import Plot
from pytest_ddp.trace import Trace
from pytest_ddp.trace.events import OptimizerStepped


class Curves(NamedTuple):
    """Each maps an optimizer step to a value."""

    losses: dict[int, float]
    rates: dict[int, float]

    @classmethod
    def of(cls, trace: Trace) -> "Curves":
        """A step's loss is the sum over a rank's backward passes, and the mean over the ranks."""
        by_step: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
        rates: dict[int, float] = {}
        for rank in trace.ranks:
            for loss in (loss for own in rank.records_of(RankOutputs) for loss in own.losses):
                by_step[loss.step][rank.rank] += loss.value
            for update in (u for u in rank.events_of(OptimizerStepped) if u.learning_rates):
                rates.setdefault(update.number, update.learning_rates[0])
        means = {n: sum(own.values()) / len(own) for n, own in by_step.items() if n in rates}
        return cls(means, rates)

    def after(self, steps: int) -> "Curves":
        """Count the steps of a resumed run from the job's start."""
        return Curves(*({n + steps: value for n, value in curve.items()} for curve in self))


def plots_of(runs: Mapping[str, Curves]) -> list[Plot]:
    """`runs` has each by its label."""
    return [
        Plot("loss", {label: curves.losses for label, curves in runs.items()}),
        Plot("learning rate", {label: curves.rates for label, curves in runs.items()}),
    ]
