"""Judging the outputs that differ between two runs of `assert_same_training`.

A difference is let through only on evidence from the ranks, and only that evidence names a cause.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple

from pytest_ddp._protocol.outputs import OwnLoss, RankOutputs
from pytest_ddp.trace.finding import LikelyCause

Source = Literal["held", "file", "logged", "returned"]
#: The reasons for leaving a difference out. All but the first are shown in a remark.
RECORDS_THE_LAUNCH = "what records the world size, the rank or an argument"
SETTING = "settings in files, which the job held before it trained"
OWN_LOSS = "one rank's own training loss in files"
LOSS_SCALE = "the loss scale, which an overflow has lowered"
PADDED_FLOPS = "Trainer's estimate of its work, which counts each batch's padding"
MEASURED = "what is measured, since it changes when the clock and the memory readings do"

_IGNORE = "if it is meant to differ, name it in ignore="
_REDUCE = "reduce it over the ranks first, with all_reduce or a gather"
#: In a job of up to so many steps, a mean loss may be over any of them in a row.
_MOST_FOR_ANY_WINDOW = 200
_TRAINERS_LOSS = re.compile(r"(^|[.'])(eval|test)[_/](\w+_)?loss\b")
_SCALER_KEYS = "scale", "_growth_tracker"


class OutputDifference(NamedTuple):
    """One value that differs."""

    source: Source
    #: As `ignore=` names it.
    name: str
    message: str
    #: Where they are numbers: the later run's, and the first run's.
    value: Any = None
    other: Any = None
    #: The first run's file, and the row or the rank. With the name, it is the same in a repeat.
    file: str = ""
    position: int = 0
    #: If the comparison itself shows it.
    cause: LikelyCause | None = None

    @property
    def key(self) -> tuple[object, ...]:
        return self.source, self.file, self.name, self.position if self.source == "logged" else 0

    @property
    def last_name(self) -> str:
        return last_name(self.name)


def series_of(name: str) -> str:
    """Return a path without its indices, which the values in one column of a log share."""
    return re.sub(r"\[\d+\]", "", name).removeprefix(".")


def last_name(name: str) -> str:
    return series_of(name).rpartition(".")[2]


def last_place(*numbers: float) -> float:
    """Return by how much numbers may differ that seem rounded for a log, to 3 to 6 places.

    With fewer places they may well be exact, as 0.25 is, and with more that is in any tolerance.
    """
    places = max(len(repr(float(number)).partition(".")[2]) for number in numbers)
    return 1.01 * 10.0**-places if 3 <= places <= 6 else 0.0


def is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass
class OutputJudge:
    """Has the evidence of each rank of the later run, and of the first."""

    ours: Sequence[RankOutputs]
    theirs: Sequence[RankOutputs]
    #: The share by which a number may differ.
    rtol: float
    #: The common trainer that runs the job's loop, if that is known.
    trainer: str = ""

    def excuse(self, found: OutputDifference) -> str:
        """Return the reason why this difference is no fault, if there is one."""
        pair, name = (found.value, found.other), found.last_name
        if not all(map(is_finite, pair)):
            return ""
        ours, theirs = self.ours[0], self.theirs[0]
        if found.source != "held" and self._records_the_launch(found):
            return RECORDS_THE_LAUNCH
        has_overflowed = any(rank.has_overflowed for rank in (*self.ours, *self.theirs))
        if has_overflowed and self._is_of_a_scaler(found):
            return LOSS_SCALE
        if name.endswith("total_flos") and "total_flos" in ours.settings:
            return PADDED_FLOPS
        if found.source != "file":
            return ""
        if found.value in ours.settings.get(name, ()) and found.other in theirs.settings.get(
            name, ()
        ):
            return SETTING
        return OWN_LOSS if self._is_own_loss(*pair) else ""

    def cause(self, found: OutputDifference) -> LikelyCause:
        """Return the cause that the evidence shows. If it shows none, there is only a remedy."""
        causes = [*self._dropped(found), found.cause]
        if found.source != "held":
            causes += [*self._of_a_number(found), *self._of_an_evaluation(found)]
        return next(
            filter(None, causes), LikelyCause("", f"compute it alike at any size; {_IGNORE}")
        )

    def _records_the_launch(self, found: OutputDifference) -> bool:
        pair = found.value, found.other
        if pair in zip(self.ours[0].arguments, self.theirs[0].arguments, strict=False):
            return True
        if not type(found.value) is type(found.other) is int:
            return False
        is_rank = found.source == "returned" and found.cause is IS_THE_RANK
        return is_rank or pair == (len(self.ours), len(self.theirs))

    def _is_of_a_scaler(self, found: OutputDifference) -> bool:
        """A logged scale has any name, and is a power of two as a GradScaler's are by default."""
        are_powers = all(n > 1 and math.log2(n) % 1 == 0 for n in (found.value, found.other))
        return found.last_name in _SCALER_KEYS or (are_powers and isinstance(found.value, float))

    def _is_own_loss(self, value: float, other: float) -> bool:
        """Say whether each run's number is one rank's loss, in one form and over the same steps."""

        def slack(number: float) -> float:
            return self.rtol * abs(number) + last_place(value, other) / 2

        means, keys = self._first_losses
        near = keys[
            bisect_left(means, other - slack(other)) : bisect_right(means, other + slack(other))
        ]
        return any(
            abs(own.over(*key) - value) <= slack(value) for key in near for own in self._losses
        )

    @cached_property
    def _losses(self) -> list["_Losses"]:
        return [_Losses(rank.losses) for rank in self.ours]

    @cached_property
    def _first_losses(self) -> tuple[list[float], list[tuple[int, int, int]]]:
        own = _Losses(self.theirs[0].losses)
        found = sorted((own.over(*key), key) for key in own.spans())
        return [mean for mean, _ in found], [key for _, key in found]

    def _dropped(self, found: OutputDifference) -> Iterator[LikelyCause]:
        for rank in (*self.ours, *self.theirs) if found.source == "logged" else ():
            for key, row in rank.dropped.items():
                if f"{found.name}.".startswith(f"{key}."):
                    yield LikelyCause(
                        f"W&B dropped rows whose step was behind: {row.place} logs it at step "
                        f"{row.step}, when the run has reached step {row.reached}",
                        "give every call of log the same count as step=, such as the optimizer's "
                        "step; or log the count as a value, and name it in define_metric",
                    )

    def _of_a_number(self, found: OutputDifference) -> Iterator[LikelyCause]:
        """A factor is matched within 1%, since a logged value may be rounded."""
        value, other, ratio = found.value, found.other, len(self.ours) / len(self.theirs)
        if not (is_finite(value) and is_finite(other)):
            return
        if self._is_own_loss(value, other):
            yield LikelyCause(
                "it is one rank's own training loss", f"{_REDUCE}; {_IGNORE}", "warning"
            )
        if place := _reduced_twice(self.ours):
            yield LikelyCause(
                f"totals are reduced twice: the all_reduce at {place} is given sums that hold the "
                "result of an earlier one",
                "reduce the totals once, after the last batch; or reduce a copy of them",
            )
        if ratio != 1 and math.isclose(value, other * ratio, rel_tol=1e-2):
            yield LikelyCause(
                "it grows as the world size does, as a sum over the ranks would",
                "divide it by the world size, or count it once",
            )
        if ratio != 1 and math.isclose(value, other / ratio, rel_tol=1e-2):
            yield LikelyCause(
                "it is one rank's share of the whole, or is divided by the world size twice",
                _REDUCE,
            )

    def _of_an_evaluation(self, found: OutputDifference) -> Iterator[LikelyCause]:
        if self.trainer == "Trainer" and _TRAINERS_LOSS.search(found.name):
            yield LikelyCause(
                "Trainer evaluates a mean of each batch's mean loss, which depends on how the "
                "samples fall into batches, and on those that pad the last",
                "compare runs only at one world size and batch size; or sum the loss over all "
                "tokens in compute_metrics",
                "warning",
            )
        for each in self.ours[0].evaluations if len(self.ours) > 1 else ():
            sampler = f"the DistributedSampler of the evaluation at {each.place}"
            # A count shows the padding only if it is off by just that.
            is_count = type(found.value) is type(found.other) is int
            fits = not is_count or 0 < found.value - found.other <= each.dealt - each.samples
            if not each.is_reduced:
                text = f"{sampler} gives each rank its own samples, and nothing is reduced after it"
                yield LikelyCause(text, _REDUCE)
            elif each.dealt > each.samples and fits:
                yield LikelyCause(
                    f"{sampler} pads {each.samples} samples to {each.dealt}, and a metric that "
                    "keeps the padded samples counts them twice",
                    "cut the gathered results to the data set's length, or give each rank "
                    "indices[rank::world_size] and reduce the sums with the counts",
                    "warning" if self.trainer else "error",
                )


#: Marks a value that is, on every rank, the number of that rank.
IS_THE_RANK = LikelyCause("it is the number of the rank", _IGNORE)


def _reduced_twice(ranks: Sequence[RankOutputs]) -> str:
    """Return the line of an all_reduce to which every rank gives the result of an earlier one.

    That is the very sum from the line before; or in each call, at least the line's own last sum.
    """
    sums: dict[str, list[float]] = {}
    grows: dict[str, bool] = {}
    previous = ""
    for calls in zip(*(rank.reductions for rank in ranks), strict=False):
        place: str = calls[0].place
        given = [call.values for call in calls]
        total = sums.get(previous, [])
        if previous != place and any(total) and all(_are_close(own, total) for own in given):
            return place
        if any(total := sums.get(place, [])):
            pairs = (pair for own in given for pair in zip(own, total, strict=False))
            grows[place] = grows.get(place, True) and all(abs(a) >= abs(b) for a, b in pairs)
        sums[place], previous = list(map(sum, zip(*given, strict=False))), place
    return next((place for place, does in grows.items() if does), "")


def _are_close(one: list[float], other: list[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(math.isclose(a, b, rel_tol=1e-6) for a, b in pairs)


class _Losses:
    """The ways in which a loop sums up one rank's losses over some steps."""

    def __init__(self, losses: Sequence[OwnLoss]) -> None:
        by_step = [list(own) for _, own in groupby(losses, lambda loss: loss.step)]
        rows = [sum(loss.rows for loss in own) for own in by_step]
        # With accumulation: all batches or the last one, each as backward got it or undivided.
        series = [
            [sum(loss.value for loss in own) for own in by_step],
            [sum(loss.value for loss in own) / len(own) for own in by_step],
            [own[-1].value for own in by_step],
            [own[-1].value * len(own) for own in by_step],
        ]
        self._count = len(by_step)
        #: Running totals of the values, and of what their sum is divided by, if by anything.
        self._forms: list[tuple[list[float], list[float] | None]] = [
            form
            for values in series
            for form in (
                (_running(values), None),
                (_running(values), _running([1] * len(values))),
                (_running([v * n for v, n in zip(values, rows, strict=True)]), _running(rows)),
            )
        ]

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Yield each form with each span of steps. In a long job, spans are whole intervals."""
        for length in range(1, self._count + 1):
            stride = 1 if self._count <= _MOST_FOR_ANY_WINDOW else length
            for start in range(0, self._count - length + 1, stride):
                yield from ((form, start, start + length) for form in range(len(self._forms)))

    def over(self, form: int, start: int, end: int) -> float:
        if end > self._count:
            return math.nan
        totals, weights = self._forms[form]
        return (totals[end] - totals[start]) / (weights[end] - weights[start] if weights else 1)


def _running(values: Sequence[float]) -> list[float]:
    """A loss that overflowed counts as 0, so that it does not spoil all later totals."""
    return [0.0, *accumulate(value if math.isfinite(value) else 0.0 for value in values)]
