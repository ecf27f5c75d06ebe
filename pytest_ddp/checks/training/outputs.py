"""Comparing what two runs have logged to W&B, and what they have returned."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_ddp._common.containers import walk_leaves
from pytest_ddp._state.compare import Gap, Tolerance, rms
from pytest_ddp._state.state_entries import comparable_values
from pytest_ddp._state.tensors import dtype_and_shape
from pytest_ddp._wandb.handle import WandbRun
from pytest_ddp.checks.support.failures import LikelyCause
from pytest_ddp.checks.training.runs import ObservedRun

#: Words in the name of a number that may be a reading of the clock, or of the machine.
_CLOCK = {
    "duration", "elapsed", "eta", "fps", "ms", "runtime", "sec", "second", "seconds", "secs",
    "speed", "throughput", "time", "timestamp", "tps", "wps",
}  # fmt: skip
_MACHINE = {"flops", "mem", "memory", "mfu", "tflops"}
_LEARNED = {"acc", "accuracy", "error", "loss"}
_REDUCE = "reduce it over the ranks first, with all_reduce or a gather"
_ON_SOME_RANKS = LikelyCause(
    "another rank returns the right value, so the ranks' copies of it have come apart, as when one "
    "is made before DDP has broadcast the weights",
    "make it from the wrapped model, and update it alike on every rank; or return it from one rank",
)


class OutputDifference(NamedTuple):
    """One logged or returned value that differs."""

    #: The key or the label, as `ignore=` names it.
    name: str
    headline: str
    cause: LikelyCause
    #: The value, if it is a single number.
    number: float | None = None

    @property
    def is_a_reading(self) -> bool:
        """Whether it seems to be measured, and so coarsely that two equal runs may agree on it."""
        words = set(re.findall("[a-z]+", self.name.lower()))
        if self.number is None or words & _LEARNED:
            return False
        return bool(words & _MACHINE or (words & _CLOCK and round(self.number, 2) == self.number))


def differences(
    run: ObservedRun, first: ObservedRun, tolerance: Tolerance
) -> list[OutputDifference]:
    """Return the first difference under each name."""
    found: dict[str, OutputDifference] = {}
    for one in (*_logged(run, first, tolerance), *_returned(run, first, tolerance)):
        found.setdefault(one.name, one)
    return list(found.values())


def _logged(
    run: ObservedRun, first: ObservedRun, tolerance: Tolerance
) -> Iterator[OutputDifference]:
    counts = [len({one.group or one.id for one in each.wandb_runs}) for each in (run, first)]
    if counts[0] != counts[1]:
        yield OutputDifference(
            "W&B runs",
            f"the number of W&B runs is {counts[0]} {run.label}, and {counts[1]} {first.label}",
            LikelyCause(
                "wandb.init is not called on exactly one rank",
                "call it on global rank 0 only, or give the ranks' runs one group",
            ),
        )
        return
    ours, theirs = (_by_group(each.wandb_runs) for each in (run, first))
    for own, other in zip(ours, theirs, strict=True):
        expected = _series(other[0])
        members = list(map(_series, own))
        for key in dict.fromkeys([*expected, *members[0]]):
            rows = [member[key] for member in members if key in member]
            yield from _series_difference(key, rows, expected.get(key, []), run, first, tolerance)


def _by_group(runs: list[WandbRun]) -> list[list[WandbRun]]:
    groups: dict[str, list[WandbRun]] = {}
    for run in runs:
        groups.setdefault(run.group or run.id, []).append(run)
    return list(groups.values())


def _series(run: WandbRun) -> dict[str, list[tuple[int, Any]]]:
    """Return each key's values, after their steps. Media and histograms are left out."""
    found: dict[str, list[tuple[int, Any]]] = {}
    start = run.history[0].get("_step", 0) if run.history and len(run.ranks) > 1 else 0
    for row in run.history:
        plain = {k: v for k, v in row.items() if not (isinstance(v, dict) and "_type" in v)}
        for path, value in walk_leaves(plain):
            if not str(path[0]).startswith("_"):
                found.setdefault(".".join(map(str, path)), []).append(
                    (row.get("_step", 0) - start, value)
                )
    return found


def _series_difference(
    key: str,
    members: list[list[tuple[int, Any]]],
    expected: list[tuple[int, Any]],
    run: ObservedRun,
    first: ObservedRun,
    tolerance: Tolerance,
) -> Iterator[OutputDifference]:
    """Where each rank logs to its own run of a group, the mean of them may stand for the first."""
    own = members[0] if members else []
    largest = max((abs(value) for _, value in expected if _is_finite(value)), default=0.0)
    for row, ((step, value), (other_step, other)) in enumerate(zip(own, expected, strict=False)):
        all_values = [member[row][1] for member in members if row < len(member)]
        mean = sum(all_values) / len(all_values) if all(map(_is_finite, all_values)) else value
        if not any(_agree(one, other, largest, tolerance) for one in (value, mean)):
            yield OutputDifference(
                key,
                f"W&B's {key} at step {other_step} is {_shown(value)} {run.label}, and "
                f"{_shown(other)} {first.label}",
                _cause(value, other, run, first),
                value if _is_finite(value) else None,
            )
        elif step != other_step:
            yield OutputDifference(
                key,
                f"W&B's {key} is logged at step {step} {run.label}, and {other_step} {first.label}",
                LikelyCause(
                    "the step counts one rank's work, or all ranks'", "log by optimizer step"
                ),
            )
    if len(own) != len(expected):
        yield OutputDifference(
            key,
            f"W&B has {len(own)} rows with {key} {run.label}, and {len(expected)} {first.label}",
            LikelyCause(
                "it is logged by another number of ranks, or at another interval",
                "log it on rank 0, at intervals of optimizer steps",
            ),
        )


def _agree(one: Any, other: Any, largest: float, tolerance: Tolerance) -> bool:
    if one == other or repr(one) == repr(other):
        return True
    if not (_is_finite(one) and _is_finite(other)) or (type(one), type(other)) == (int, int):
        return False
    # A value that was rounded for the log may have gone either way in its last place.
    places = max(len(repr(float(value)).partition(".")[2]) for value in (one, other))
    last_place = 1.01 * 10.0**-places if 3 <= places <= 6 else 0.0
    return tolerance.allows(abs(one - other) - last_place, abs(other), largest)


def _returned(
    run: ObservedRun, first: ObservedRun, tolerance: Tolerance
) -> Iterator[OutputDifference]:
    """A rank may return None, or leave out values that another rank returns."""
    ours, theirs = (
        {rank: _values(result) for rank, result in enumerate(each.returned) if result is not None}
        for each in (run, first)
    )
    if not (run.returned and first.returned):  # A script returns nothing.
        return
    expected = {label: value for own in reversed(theirs.values()) for label, value in own.items()}
    for label, other in expected.items():
        name = label.partition(" ")[2] or label  # Without its kind, such as "parameter".
        holders = {rank: own[label] for rank, own in ours.items() if label in own}
        if not holders:
            cause = LikelyCause("no rank returns it", "return the same values at each world size")
            yield OutputDifference(name, f"{label} is returned only {first.label}", cause)
        texts = {
            r: _value_difference(own, other, run, first, tolerance) for r, own in holders.items()
        }
        for rank in filter(texts.get, texts):
            number = _as_number(holders[rank])
            cause = (
                _cause(number, _as_number(other), run, first)
                if all(texts.values())
                else _ON_SOME_RANKS
            )
            yield OutputDifference(
                name, f"{label} that rank {rank} returns {texts[rank]}", cause, number
            )


def _values(result: object) -> dict[str, Tensor | str]:
    return {
        k: v
        for k, v in comparable_values(result).items()
        if not (isinstance(v, str) and v == "None")
    }


def _value_difference(
    own: Tensor | str,
    other: Tensor | str,
    run: ObservedRun,
    first: ObservedRun,
    tolerance: Tolerance,
) -> str:
    if isinstance(own, Tensor) and isinstance(other, Tensor) and own.shape == other.shape:
        gap, size = Gap.between(own, other), rms(other, finite_only=True)
        is_count = not own.is_floating_point() or (own.ndim == 0 and not (own % 1 or other % 1))
        if gap.error == 0 or (not is_count and tolerance.allows(gap.error, size, size)):
            return ""
        return f"differs {gap.describe(run.label, first.label)}"
    ours, theirs = (dtype_and_shape(v) if isinstance(v, Tensor) else v for v in (own, other))
    return "" if ours == theirs else f"is {ours} {run.label}, and {theirs} {first.label}"


def _cause(value: Any, other: Any, run: ObservedRun, first: ObservedRun) -> LikelyCause:
    start = "the weights are the same in both runs, so "
    ratio = run.world_size / first.world_size
    if _is_finite(value) and _is_finite(other) and ratio != 1:
        if math.isclose(value, other * ratio, rel_tol=1e-2):
            text = "it seems to be a sum over the ranks, or to count each rank's step"
            return LikelyCause(start + text, "divide it by the world size, or count it once")
        if math.isclose(value, other / ratio, rel_tol=1e-2):
            text = "it seems to count one rank's share, or to be divided by the world size twice"
            return LikelyCause(start + text, _REDUCE)
    return LikelyCause(
        start + "it may come from one rank's samples alone, count the samples that pad a shard, "
        "or be kept by code that runs more often with more ranks",
        f"{_REDUCE}; if it is meant to differ, name it in ignore=",
    )


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _as_number(value: Tensor | str) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else None


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
