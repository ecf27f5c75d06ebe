"""Finding the runs of rows that a loop repeats."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pytest_ddp._timeline.rows import Row

#: A run is folded if it comes this often, and at most this many of its lengths are tried.
_LEAST_TIMES, _MOST_TRIES = 3, 64
_LONGEST = 2000


class Fold(NamedTuple):
    """`length` rows from `start` on, which come `times` times in a row."""

    start: int
    length: int
    times: int


def folds_in(rows: Sequence[Row]) -> list[Fold]:
    """Return the folds, which do not overlap. A marked row is in none."""
    numbers: dict[Hashable, int] = {}
    shapes = [numbers.setdefault(_shape(row), len(numbers)) for row in rows]
    next_alike = [len(rows)] * len(rows)
    latest: dict[int, int] = {}
    for position in reversed(range(len(rows))):
        next_alike[position], latest[shapes[position]] = (
            latest.get(shapes[position], len(rows)),
            position,
        )
    folds, start = [], 0
    while start < len(rows):
        fold = _best_fold(shapes, next_alike, start)
        folds += [fold] * (fold.times >= _LEAST_TIMES)
        start += fold.length * fold.times if fold.times >= _LEAST_TIMES else 1
    return folds


def _best_fold(shapes: list[int], next_alike: list[int], start: int) -> Fold:
    """Try as lengths the distances to the next rows like this one, and take what hides most."""
    best, position = Fold(start, 1, 1), next_alike[start]
    for _ in range(_MOST_TRIES):
        length = position - start
        if position >= len(shapes) or length > _LONGEST:
            break
        if length % best.length or length >= best.length * best.times:
            times = _times(shapes, start, length)
            if times >= _LEAST_TIMES and length * (times - 1) > best.length * (best.times - 1):
                best = Fold(start, length, times)
        position = next_alike[position]
    return best


def _times(shapes: list[int], start: int, length: int) -> int:
    end = start + length
    while end < len(shapes) and shapes[end] == shapes[end - length]:
        end += 1
    return (end - start) // length


def _shape(row: Row) -> Hashable:
    """Return what is equal for rows of different laps, whose steps and files have other numbers."""
    if row.is_marked or row.missing:
        return row
    parts = []
    for item in row.items:
        kind, label, place, *_ = description = item.description
        is_numbered = kind in ("file", "step")
        parts.append(
            (item.rank, (re.sub(r"\d+", "", label), place) if is_numbered else description)
        )
    return frozenset(parts)
