"""Listing how the outputs of two runs differ: held state, files, W&B's rows, and results."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from pytest_ddp._common.containers import walk_leaves
from pytest_ddp._common.text import distinct_numbers
from pytest_ddp._protocol.outputs import RankOutputs
from pytest_ddp._rules.outputs import (
    IS_THE_RANK,
    OutputDifference,
    is_finite,
    last_name,
    last_place,
    series_of,
)
from pytest_ddp._state.compare import EXACT, Tolerance, difference
from pytest_ddp._state.held import JoinedValue, join_held
from pytest_ddp._state.job_files import FileValues, JobFiles, family, pair_files
from pytest_ddp._state.state_entries import EntryKind, comparable, state_entries
from pytest_ddp._state.store import StoredTensor
from pytest_ddp._wandb.handle import WandbRun
from pytest_ddp.trace.finding import LikelyCause

UNPAIRED = "what only one run has, or has for each rank"
UNJOINED = "state that is sharded in a way that cannot be joined"
_RUN_COUNT = LikelyCause(
    "wandb.init is not called on exactly one rank",
    "call it on global rank 0 only, or give the ranks' runs one group",
)
_OTHER_STEP = LikelyCause("the step counts one rank's work, or all ranks'", "log by optimizer step")
_ROW_COUNT = LikelyCause("", "log it on rank 0 only, at intervals of optimizer steps")
_NOT_WRITTEN = LikelyCause("", "write it on rank 0 at any size, at intervals of optimizer steps")
_NOT_SAVED = LikelyCause("", "save the whole state at any size, also what other ranks hold")
_ONE_SHARE = LikelyCause(
    "the file has one rank's share of it",
    "gather it before it is saved, or save a sharded model with torch.distributed.checkpoint",
)
_NOT_RETURNED = LikelyCause("no rank returns it", "return the same values at each world size")
_ON_SOME_RANKS = LikelyCause(
    "another rank returns the right value, so the ranks' copies of it have come apart, as when one "
    "is made before DDP has broadcast the weights",
    "make it from the wrapped model, and update it alike on every rank; or return it from one rank",
)
_COPIES_DIFFER = LikelyCause(
    "the ranks' copies differ from each other too, so each rank updates it from values of its own",
    "reduce what it is updated from over the ranks first",
)
_PER_RANK_MEAN = LikelyCause(
    "each rank has the value for its own samples: their mean is right",
    "reduce it over the ranks first, with all_reduce or a gather",
)
#: A library's own record of one rank's place in its batches, known by the keys that it has: those
#: of Lightning's loops, a scheduler, and a stateful loader. Rates are compared in each step.
_POSITIONS = re.compile(
    r"(.*loops\.)fit_loop\.|(.*)base_lrs\[0\]$|(.*?)(?:_snapshot\.|_num_yielded$|_steps_since_)"
)
_RESULT_KINDS = [kind for kind in get_args(EntryKind) if kind != "gradient"]
_WRAPPERS = re.compile(r"(?<![^.\]])(module|_orig_mod)\.")
#: A row of so many numbers in a file may be a history of losses, and is judged number by number.
_LONGEST_HISTORY, _MOST_COLUMNS = 4096, 16
#: The values that were logged under one key, each after its W&B step.
_Series = list[tuple[int, Any]]


@dataclass
class Outputs:
    """What one run has given out."""

    #: Where a value comes from, as in "at world size 2".
    label: str
    #: What each rank holds, and its evidence.
    ranks: list[RankOutputs]
    #: By rank. A script returns nothing.
    returned: list[Any] = field(default_factory=list)
    #: The W&B runs that it has made or added to, each with only the rows that it has logged.
    logged: list[WandbRun] = field(default_factory=list)
    files: JobFiles = field(default_factory=lambda: JobFiles([]))
    #: That of the least precise dtype that it has computed in.
    epsilon: float = 0.0
    #: In an audit, the common trainer that has run its loop.
    trainer: str = ""

    def discard(self) -> None:
        """Free the disk of its tensors. It cannot be compared afterwards."""
        self.files.close()
        for path in {held.shard.path for rank in self.ranks for held in rank.held if held.shard}:
            Path(path).unlink(missing_ok=True)


@dataclass
class OutputPair:
    """A later run's outputs, beside the first run's."""

    run: Outputs
    first: Outputs
    tolerance: Tolerance
    #: The names of what could not be compared, by the reason. `differences` fills it.
    left_out: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def differences(self) -> list[OutputDifference]:
        return [*self._held(), *self._logged(), *self._returned(), *self._files()]

    def _held(self) -> Iterator[OutputDifference]:
        """One rank's copy must be right: a job may keep its EMA up on rank 0 alone."""
        ours, theirs = (_held_state(each) for each in (self.run, self.first))
        for label, expected in theirs.items():
            name = expected.first.name
            if label not in ours:
                self.left_out[UNPAIRED].append(name)
                continue
            is_buffer, other = expected.first.kind == "buffer", next(expected.copies())
            pairs = ((own, each) for each in expected.copies() for own in ours[label].copies())
            texts = []
            for own, each in (pair for pair in pairs if _shape(pair[0]) == _shape(pair[1])):
                texts.append(self._compare(own, each, in_any_order=is_buffer))
                if not texts[-1]:
                    break
            if not texts:
                self.left_out[UNJOINED].append(name)
            elif all(texts):
                cause = _COPIES_DIFFER if len(set(texts)) > 1 == len(expected.by_rank) else None
                number, finite = ours[label].first.number, other if is_finite(other) else None
                message = f"at the job's end, {label} {texts[0]}"
                yield OutputDifference("held", name, message, number, finite, cause=cause)

    def _files(self) -> Iterator[OutputDifference]:
        ours, theirs = self.run.files, self.first.files
        counts = [Counter(map(family, [*own.values, *own.unread])) for own in (ours, theirs)]
        pairs = pair_files(ours.values, theirs.values)
        extra, missing = ours.values.keys() - pairs, theirs.values.keys() - set(pairs.values())
        self.left_out[UNPAIRED] += sorted(extra | missing)
        # Unless other files take their place, as shards do that of a whole checkpoint.
        if all(self._is_per_rank(*(own[family(name)] for own in counts)) for name in extra):
            for name in sorted(missing - ours.paths):
                message = f"{name} is written only {self.first.label}"
                yield OutputDifference("file", "", message, file=name, cause=_NOT_WRITTEN)
        for name, other in pairs.items():
            if self._is_per_rank(counts[0][family(name)], counts[1][family(other)]):
                self.left_out[UNPAIRED].append(name)
            else:
                yield from self._file(name, other)
        for name in sorted(ours.unread.keys() & theirs.values.keys()):
            message = f"{name} cannot be read {self.run.label}: {ours.unread[name]}"
            yield OutputDifference("file", "", message, file=name)
        unread = ours.unread.keys() - theirs.values.keys() | theirs.unread.keys()
        self.left_out["files that cannot be read"] += sorted(unread)

    def _is_per_rank(self, count: int, other: int) -> bool:
        return count != other and count * len(self.first.ranks) == other * len(self.run.ranks)

    def _file(self, shown: str, file: str) -> Iterator[OutputDifference]:
        ours = _without_positions(self.run.files.values[shown])
        theirs = _without_positions(self.first.files.values[file])
        counts = [Counter(map(series_of, own)) for own in (ours, theirs)]
        sizes = len(self.run.ranks), len(self.first.ranks)
        held = (held for rank in self.first.ranks for held in rank.held)
        buffers = {last_name(each.name) for each in held if each.kind == "buffer"}
        # Unless other tensors take their place, as flat shards do that of a module's.
        if not _tensors_only_in(ours, counts[1]):
            for name in _tensors_only_in(theirs, counts[0]):
                message = f"{name} is in {shown} only {self.first.label}"
                yield OutputDifference("file", name, message, file=file, cause=_NOT_SAVED)
        for series in dict.fromkeys([*counts[1], *counts[0]]):
            lengths = counts[0][series], counts[1][series]
            if not all(lengths) or (lengths == sizes and sizes[0] != sizes[1]):
                self.left_out[UNPAIRED].append(f"{series} in {shown}")
                del counts[1][series]
            elif lengths[0] != lengths[1]:
                values = f"values of {series}" if series else "values"
                message = f"the number of {values} in {shown} is {self._both(*lengths)}"
                yield OutputDifference("file", series, message, *lengths, file=file, position=-1)
        for name, other in theirs.items():
            if name in ours and series_of(name) in counts[1]:
                in_any_order = last_name(name) in buffers
                for index, text, value, right in self._in_file(ours[name], other, in_any_order):
                    message = (
                        f"{name}{index} in {shown} {text}" if name + index else f"{shown} {text}"
                    )
                    found = OutputDifference("file", name + index, message, value, right, file=file)
                    is_share = _is_share(_shape(ours[name]), _shape(other), *sizes)
                    yield found._replace(cause=_ONE_SHARE if is_share else None)

    def _in_file(self, own: Any, other: Any, in_any_order: bool) -> Iterator[tuple[Any, ...]]:
        """Yield each index, with the words for its difference, and two numbers or None."""
        if not (isinstance(own, StoredTensor) or isinstance(other, StoredTensor)):
            if not self._agree(own, other, 0.0):
                yield "", f"is {self._both(own, other)}", own, other
            return
        text = self._compare(own, other, in_any_order=in_any_order)
        # Beside a column of timestamps, any error in another column is small.
        if _is_table(own, other) and (text or (own.dtype == torch.float64 and not in_any_order)):
            yield from self._cells(own, other)
        elif text:
            yield "", text, None, None

    def _cells(self, own: Any, other: Any) -> Iterator[tuple[Any, ...]]:
        """Judge each number alone, so that one which is measured excuses no other."""
        own, other = _loaded(own), _loaded(other)
        tables = own.reshape(len(own), -1), other.reshape(len(own), -1)
        for column, (ours, theirs) in enumerate(zip(tables[0].T, tables[1].T, strict=True)):
            pairs = zip(ours.tolist(), theirs.tolist(), strict=True)
            for row, pair in enumerate(pairs) if self._compare(ours, theirs) else ():
                if not self._agree(pair[0], pair[1], 0.0, may_be_rounded=False):
                    index = f"[{row}]" if own.ndim == 1 else f"[{row}][{column}]"
                    yield index, f"is {self._both(*pair)}", *pair

    def _logged(self) -> Iterator[OutputDifference]:
        ours, theirs = _by_group(self.run.logged), _by_group(self.first.logged)
        if len(ours) != len(theirs):
            message = f"the number of W&B runs is {self._both(len(ours), len(theirs))}"
            yield OutputDifference("logged", "W&B runs", message, cause=_RUN_COUNT)
            return
        for members, (expected, *_) in zip(ours, theirs, strict=True):
            for key in dict.fromkeys([*expected, *members[0]]):
                own = [member[key] for member in members if key in member]
                yield from self._series(key, own or [[]], expected.get(key, []))

    def _series(
        self, key: str, members: list[_Series], expected: _Series
    ) -> Iterator[OutputDifference]:
        """Where each rank logs to its own run of a group, their mean may stand for the first."""
        own = members[0]
        largest = max((abs(value) for _, value in expected if is_finite(value)), default=0.0)
        for row, ((step, value), (at, other)) in enumerate(zip(own, expected, strict=False)):
            values = [member[row][1] for member in members if row < len(member)]
            has_mean = len(values) > 1 and all(map(is_finite, values))
            mean = sum(values) / len(values) if has_mean else value
            if not (self._agree(value, other, largest) or self._agree(mean, other, largest)):
                message = f"W&B's {key} at step {at} is {self._both(value, other)}"
                yield OutputDifference("logged", key, message, value, other, position=row)
            if step != at:
                message = f"W&B's {key} is logged at step {self._both(step, at)}"
                yield OutputDifference("logged", key, message, position=-2, cause=_OTHER_STEP)
        if len(own) != len(expected):
            message = f"the number of W&B rows with {key} is {self._both(len(own), len(expected))}"
            yield OutputDifference("logged", key, message, position=-1, cause=_ROW_COUNT)

    def _returned(self) -> Iterator[OutputDifference]:
        """A rank may return None, or leave out values that another rank returns."""
        ours, theirs = (list(map(_results, each.returned)) for each in (self.run, self.first))
        expected = {label: value for own in reversed(theirs) for label, value in own.items()}
        for label, other in expected.items() if ours else ():
            name = label.partition(" ")[2] or label  # Without its kind, such as "parameter".
            holders = {rank: own[label] for rank, own in enumerate(ours) if label in own}
            if not holders:
                message = f"{label} is returned only {self.first.label}"
                yield OutputDifference("returned", name, message, cause=_NOT_RETURNED)
            texts = {rank: self._compare(own, other) for rank, own in holders.items()}
            numbers, right = {rank: _number(own) for rank, own in holders.items()}, _number(other)
            cause = None if all(texts.values()) else _ON_SOME_RANKS
            if len(numbers) > 1 and all(map(is_finite, [*numbers.values(), right])):
                if all(rank == number for rank, number in numbers.items()) and not right:
                    cause = IS_THE_RANK
                elif self._agree(sum(numbers.values()) / len(numbers), right, 0.0):
                    cause = _PER_RANK_MEAN
            for rank in filter(texts.get, texts):
                own, is_plain = holders[rank], label.startswith(("value", "the value"))
                is_log = is_plain and _is_table(own, other) and own.dtype.is_floating_point
                whole = [("", texts[rank], numbers[rank], right)]
                for index, text, *pair in self._cells(own, other) if is_log else whole:
                    message = f"{label}{index} that rank {rank} returns {text}"
                    found = OutputDifference("returned", name + index, message, *pair)
                    yield found._replace(cause=cause)

    def _agree(self, value: Any, other: Any, largest: float, may_be_rounded: bool = True) -> bool:
        if value == other or repr(value) == repr(other):
            return True
        if not (is_finite(value) and is_finite(other)) or type(value) is type(other) is int:
            return False
        error = abs(value - other) - may_be_rounded * last_place(value, other)
        return self.tolerance.allows(error, abs(other), largest)

    def _compare(self, own: Any, other: Any, *, in_any_order: bool = False) -> str:
        """Counts must be equal, also as floats. A queue has its gathered samples in any order."""
        labels = self.run.label, self.first.label
        own, other = (_as_tensor(value) for value in (own, other))
        is_count = not isinstance(own, str) and not (
            own.dtype.is_floating_point or own.dtype.is_complex
        )
        is_count |= all(is_finite(n) and n % 1 == 0 for n in map(_number, (own, other)))
        tolerance = EXACT if is_count else self.tolerance
        text = difference(own, other, tolerance, labels)
        if text and in_any_order and _shape(own) == _shape(other) and not own.dtype.is_complex:
            return text if difference(_sorted(own), _sorted(other), tolerance, labels) else ""
        return text

    def _both(self, value: Any, other: Any) -> str:
        are_floats = isinstance(value, float) and isinstance(other, float)
        ours, theirs = distinct_numbers(value, other) if are_floats else map(repr, (value, other))
        return f"{ours} {self.run.label}, and {theirs} {self.first.label}"


def _held_state(outputs: Outputs) -> dict[str, JoinedValue]:
    """Rates and other settings are compared in each step. A schedule may count in any unit."""
    return {
        label: value
        for label, value in join_held([rank.held for rank in outputs.ranks]).items()
        if value.first.kind not in ("optimizer setting", "schedule") and not _counts_batches(label)
    }


def _counts_batches(name: str) -> bool:
    """BatchNorm's own count rightly depends on the accumulation."""
    return last_name(name) == "num_batches_tracked"


def _without_positions(values: FileValues) -> FileValues:
    """Also drop from names what a wrapper adds, since a job may wrap only on several ranks."""
    matches = filter(None, map(_POSITIONS.match, values))
    prefixes = tuple({next(part for part in m.groups() if part is not None) for m in matches})
    kept = (name for name in values if not (_counts_batches(name) or name.startswith(prefixes)))
    return {_WRAPPERS.sub("", name): values[name] for name in kept}


def _tensors_only_in(values: FileValues, other_series: Counter[str]) -> list[str]:
    names = (name for name, value in values.items() if isinstance(value, StoredTensor))
    return [name for name in names if series_of(name) not in other_series]


def _is_share(shape: tuple[int, ...], other: tuple[int, ...], size: int, first_size: int) -> bool:
    cut = [(a, b) for a, b in zip(shape, other, strict=False) if a != b]
    return len(cut) == 1 and cut[0][0] == -(-cut[0][1] * first_size // size)


def _by_group(runs: list[WandbRun]) -> list[list[dict[str, _Series]]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.group or run.id].append(_history(run))
    return list(groups.values())


def _history(run: WandbRun) -> dict[str, _Series]:
    """Return the series of each key. Media and histograms are left out."""
    found: defaultdict[str, _Series] = defaultdict(list)
    start = run.history[0].get("_step", 0) if run.history and len(run.ranks) > 1 else 0
    for row in run.history:
        plain = {k: v for k, v in row.items() if not (isinstance(v, dict) and "_type" in v)}
        for path, value in walk_leaves(plain):
            if not str(path[0]).startswith("_"):
                found[".".join(map(str, path))].append((row.get("_step", 0) - start, value))
    return found


def _results(result: object) -> dict[str, Any]:
    """Whole numbers stay such, where `comparable_values` would make floats of them."""
    entries = state_entries(result, _RESULT_KINDS, by_value=True)
    return {
        entry.label: entry.value if type(entry.value) is int else comparable(entry.value)
        for entry in entries
        if entry.value is not None
    }


def _as_tensor(value: Any) -> Any:
    return comparable(value) if isinstance(value, int | float) else value


def _number(value: Any) -> Any:
    if isinstance(value, Tensor | StoredTensor) and value.shape.numel() == 1:
        return _loaded(value).item()
    return value if isinstance(value, int | float) else None


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _is_table(own: Any, other: Any) -> bool:
    """Say whether both may be a log, with a row for each step and a column for each metric."""
    shape = _shape(own)
    if shape != _shape(other) or not shape or not 0 < shape[0] <= _LONGEST_HISTORY:
        return False
    has_columns = len(shape) == 2 and 0 < shape[1] <= _MOST_COLUMNS and own.dtype.is_floating_point
    return len(shape) == 1 or has_columns


def _sorted(value: Tensor | StoredTensor) -> Tensor:
    return _loaded(value).to(torch.float64).flatten().sort().values


def _loaded(value: Tensor | StoredTensor) -> Tensor:
    return value.load() if isinstance(value, StoredTensor) else value
