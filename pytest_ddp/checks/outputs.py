"""Comparing what two runs of `assert_same_training` have logged to W&B, and what they returned."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_ddp._common import cautions
from pytest_ddp._common.containers import walk_leaves
from pytest_ddp._common.environment import WANDB_ROOT
from pytest_ddp._common.text import abbreviate_list, distinct_numbers
from pytest_ddp._common.unpatched import os
from pytest_ddp._protocol.jobs import SAME_TRAINING, RankTraining, TrainingPlan
from pytest_ddp._pytest.jobs import JobRun, JobRunner
from pytest_ddp._state.compare import EXACT, Tolerance, difference, tolerance_for
from pytest_ddp._state.state_entries import comparable_values, matches_any
from pytest_ddp._wandb.handle import WandbRun, WandbServer
from pytest_ddp.trace import Finding
from pytest_ddp.trace.finding import LikelyCause

OUTPUTS = "wrong-output"
#: Words in the name of a number that may be a reading of the clock, or of the machine.
_CLOCK = {
    "duration", "elapsed", "eta", "fps", "ms", "runtime", "sec", "second", "seconds", "secs",
    "speed", "throughput", "time", "timestamp", "tps", "wps",
}  # fmt: skip
_MACHINE = {"flops", "mem", "memory", "mfu", "tflops"}
_LEARNED = {"acc", "accuracy", "error", "loss"}
#: A value with so many decimal places seems rounded for the log. With fewer it may well be exact,
#: as 0.25 is, and with more its last place is within any tolerance.
_ROUNDED_PLACES = range(3, 7)
_REDUCE = "reduce it over the ranks first, with all_reduce or a gather"
_RUN_COUNT = LikelyCause(
    "wandb.init is not called on exactly one rank",
    "call it on global rank 0 only, or give the ranks' runs one group",
)
_OTHER_STEP = LikelyCause("the step counts one rank's work, or all ranks'", "log by optimizer step")
_ROW_COUNT = LikelyCause(
    "it is logged by another number of ranks, or at another interval",
    "log it on rank 0, at intervals of optimizer steps",
)
_NOT_RETURNED = LikelyCause("no rank returns it", "return the same values at each world size")
_ON_SOME_RANKS = LikelyCause(
    "another rank returns the right value, so the ranks' copies of it have come apart, as when one "
    "is made before DDP has broadcast the weights",
    "make it from the wrapped model, and update it alike on every rank; or return it from one rank",
)

#: The values that were logged under one key, each after its W&B step.
_Series = list[tuple[int, Any]]


class Outputs(NamedTuple):
    """What one run has given out."""

    #: Where a value comes from, as in "at world size 2".
    label: str
    world_size: int
    #: By rank. A script returns nothing.
    returned: list[Any]
    #: The W&B runs that it has made or added to, each with only the rows that it has logged.
    logged: list[WandbRun]
    #: That of the least precise dtype that it has computed in.
    epsilon: float = 0.0


class OutputDifference(NamedTuple):
    """One logged or returned value that differs."""

    #: The key or the label, as `ignore=` names it.
    name: str
    message: str
    cause: LikelyCause
    value: object = None

    @property
    def is_a_reading(self) -> bool:
        """Whether it seems to be measured, and so coarsely that two equal runs may agree on it."""
        words, number = set(re.findall("[a-z]+", self.name.lower())), self.value
        if not isinstance(number, int | float) or not math.isfinite(number) or words & _LEARNED:
            return False
        return bool(words & _MACHINE or (words & _CLOCK and round(number, 2) == number))


class OutputCollector:
    """Made before a run, it gathers what that run gives out."""

    def __init__(self, runner: JobRunner) -> None:
        self._runner, self._url = runner, os.environ.get(WANDB_ROOT)
        self._before = WandbServer(self._url).runs if self._url else []

    def outputs_of(self, run: JobRun, label: str, size: int) -> Outputs:
        logged = _logged_since(self._before, WandbServer(self._url).runs) if self._url else []
        ranks = (record for rank in run.trace.ranks for record in rank.records_of(RankTraining))
        epsilon = max((rank.epsilon for rank in ranks), default=0.0)
        return Outputs(label, size, run.returned, logged, epsilon)


def output_findings(
    run: Outputs, first: Outputs, again: Callable[[], Outputs], plan: TrainingPlan
) -> list[Finding]:
    """Judge a run whose training has no fault. `again` makes the first run a second time."""
    __tracebackhide__ = True
    # Metrics are as a rule computed in float32 at best.
    epsilon = max(torch.finfo(torch.float32).eps, run.epsilon, first.epsilon)
    tolerance = tolerance_for(epsilon, plan.rtol)
    differences = output_differences(run, first, tolerance)
    differences = [each for each in differences if not matches_any(each.name, plan.ignore)]
    steady = [difference for difference in differences if not difference.is_a_reading]
    if steady and not cautions.accepts(OUTPUTS):
        unsteady = {each.name for each in output_differences(again(), first, tolerance)}
        steady = [difference for difference in steady if difference.name not in unsteady]
    if steady:
        others = abbreviate_list([difference.name for difference in steady[1:]])
        details = others and f"Others that differ: {others}."
        return [steady[0].cause.finding(OUTPUTS, steady[0].message, details)]
    if names := abbreviate_list([difference.name for difference in differences]):
        cautions.remark(
            f"{SAME_TRAINING} left out what seems to be measured, and not computed: {names}"
        )
    return []


def _logged_since(before: list[WandbRun], now: list[WandbRun]) -> list[WandbRun]:
    known = {(run.project, run.id): run.history for run in before}
    found = []
    for run in now:
        earlier = known.get((run.project, run.id))
        if earlier is None or run.history[: len(earlier)] != earlier:
            found.append(run)
        elif run.history != earlier:
            found.append(replace(run, history=run.history[len(earlier) :]))
    return sorted(found, key=lambda run: run.rank or 0)


def output_differences(
    run: Outputs, first: Outputs, tolerance: Tolerance
) -> list[OutputDifference]:
    """Return the first difference under each name."""
    pair, by_name = _OutputPair(run, first, tolerance), dict[str, OutputDifference]()
    for found in (*pair.logged(), *pair.returned()):
        by_name.setdefault(found.name, found)
    return list(by_name.values())


@dataclass
class _OutputPair:
    """A later run's outputs, beside the first run's."""

    run: Outputs
    first: Outputs
    tolerance: Tolerance

    def logged(self) -> Iterator[OutputDifference]:
        ours, theirs = _by_group(self.run.logged), _by_group(self.first.logged)
        if len(ours) != len(theirs):
            message = f"the number of W&B runs is {self._both(len(ours), len(theirs))}"
            yield OutputDifference("W&B runs", message, _RUN_COUNT)
            return
        for members, (expected, *_) in zip(ours, theirs, strict=True):
            for key in dict.fromkeys([*expected, *members[0]]):
                own = [member[key] for member in members if key in member]
                yield from self._compare_series(key, own or [[]], expected.get(key, []))

    def returned(self) -> Iterator[OutputDifference]:
        """A rank may return None, or leave out values that another rank returns."""
        ours, theirs = (list(map(_values, each.returned)) for each in (self.run, self.first))
        expected = {label: value for own in reversed(theirs) for label, value in own.items()}
        for label, other in expected.items() if ours else ():
            name = label.partition(" ")[2] or label  # Without its kind, such as "parameter".
            holders = {rank: own[label] for rank, own in enumerate(ours) if label in own}
            if not holders:
                message = f"{label} is returned only {self.first.label}"
                yield OutputDifference(name, message, _NOT_RETURNED)
            texts = {rank: self._compare_value(own, other) for rank, own in holders.items()}
            for rank in filter(texts.get, texts):
                number = _as_number(holders[rank])
                cause = self._cause(number, _as_number(other))
                cause = cause if all(texts.values()) else _ON_SOME_RANKS
                message = f"{label} that rank {rank} returns {texts[rank]}"
                yield OutputDifference(name, message, cause, number)

    def _compare_series(
        self, key: str, members: list[_Series], expected: _Series
    ) -> Iterator[OutputDifference]:
        """Where each rank logs to its own run of a group, their mean may stand for the first."""
        own = members[0]
        largest = max((abs(value) for _, value in expected if _is_finite(value)), default=0.0)
        for row, ((step, value), (at, other)) in enumerate(zip(own, expected, strict=False)):
            values = [member[row][1] for member in members if row < len(member)]
            has_mean = len(values) > 1 and all(map(_is_finite, values))
            mean = sum(values) / len(values) if has_mean else value
            if not (self._agree(value, other, largest) or self._agree(mean, other, largest)):
                message = f"W&B's {key} at step {at} is {self._both(value, other)}"
                yield OutputDifference(key, message, self._cause(value, other), value)
            elif step != at:
                message = f"W&B's {key} is logged at step {self._both(step, at)}"
                yield OutputDifference(key, message, _OTHER_STEP)
        if len(own) != len(expected):
            message = f"the number of W&B rows with {key} is {self._both(len(own), len(expected))}"
            yield OutputDifference(key, message, _ROW_COUNT)

    def _agree(self, value: Any, other: Any, largest: float) -> bool:
        if value == other or repr(value) == repr(other):
            return True
        if not (_is_finite(value) and _is_finite(other)) or type(value) is type(other) is int:
            return False
        # A value that was rounded may have gone either way in its last place.
        places = max(len(repr(float(number)).partition(".")[2]) for number in (value, other))
        last_place = 1.01 * 10.0**-places if places in _ROUNDED_PLACES else 0.0
        return self.tolerance.allows(abs(value - other) - last_place, abs(other), largest)

    def _compare_value(self, own: Tensor | str, other: Tensor | str) -> str:
        """Counts must be equal, also those that come as floats."""
        is_count = isinstance(own, Tensor) and not own.is_floating_point()
        is_count |= all(_is_finite(n) and n % 1 == 0 for n in map(_as_number, (own, other)))
        tolerance = EXACT if is_count else self.tolerance
        return difference(own, other, tolerance, (self.run.label, self.first.label))

    def _both(self, value: Any, other: Any) -> str:
        are_floats = isinstance(value, float) and isinstance(other, float)
        ours, theirs = distinct_numbers(value, other) if are_floats else map(repr, (value, other))
        return f"{ours} {self.run.label}, and {theirs} {self.first.label}"

    def _cause(self, value: Any, other: Any) -> LikelyCause:
        """A factor is matched within 1%, since a logged value may be rounded."""
        start = "the weights are the same in both runs, so "
        ratio = self.run.world_size / self.first.world_size
        if _is_finite(value) and _is_finite(other) and ratio != 1:
            if math.isclose(value, other * ratio, rel_tol=1e-2):
                text = "it seems to be a sum over the ranks, or to count each rank's step"
                return LikelyCause(start + text, "divide it by the world size, or count it once")
            if math.isclose(value, other / ratio, rel_tol=1e-2):
                text = "it seems to count one rank's share, or is divided by the world size twice"
                return LikelyCause(start + text, _REDUCE)
        return LikelyCause(
            f"{start}it may come from one rank's samples alone, count the samples that pad a "
            "shard, or be kept by code that runs more often with more ranks",
            f"{_REDUCE}; if it is meant to differ, name it in ignore=",
        )


def _by_group(runs: list[WandbRun]) -> list[list[dict[str, _Series]]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.group or run.id].append(_series(run))
    return list(groups.values())


def _series(run: WandbRun) -> dict[str, _Series]:
    """Return the series of each key. Media and histograms are left out."""
    found: defaultdict[str, _Series] = defaultdict(list)
    start = run.history[0].get("_step", 0) if run.history and len(run.ranks) > 1 else 0
    for row in run.history:
        plain = {k: v for k, v in row.items() if not (isinstance(v, dict) and "_type" in v)}
        for path, value in walk_leaves(plain):
            if not str(path[0]).startswith("_"):
                found[".".join(map(str, path))].append((row.get("_step", 0) - start, value))
    return found


def _values(result: object) -> dict[str, Tensor | str]:
    values = comparable_values(result).items()
    return {label: v for label, v in values if isinstance(v, Tensor) or v != "None"}


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _as_number(value: Tensor | str) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else None
