"""Laying the lanes side by side, so that calls which meet share a row, and folding loops.

Rows follow each lane's own order, and between lanes the clock. They are not to scale, since a few
long waits would otherwise squeeze out all else.
"""

import heapq
import re
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_ddp._timeline.lanes import Item

#: How many rows back an item may go, to stand beside its like.
_LOOK_BACK = 16


@dataclass(eq=False)
class TimelineRow:
    """Items of different ranks."""

    items: list[Item]
    #: The ranks that never made the call which these items need.
    missing: tuple[int, ...] = ()

    @property
    def is_marked(self) -> bool:
        return any(item.is_marked for item in self.items)


def rows_of(lanes: Mapping[int, list[Item]], *, are_whole: bool) -> list[TimelineRow]:
    """Return the rows. Unless the lanes `are_whole`, a call may lack only its partner's record."""
    layout = _Layout(lanes)
    rows: list[TimelineRow] = []
    # For each rank, the position of the last row that has an item of it.
    latest = dict.fromkeys(lanes, -1)
    has_met = are_whole
    while items := layout.take_next():
        first, missing = items[0], layout.missing_ranks(items[0])
        free = range(max(latest[first.rank] + 1, len(rows) - _LOOK_BACK), len(rows))
        position = next((n for n in free if _fits_beside(first, rows[n])), len(rows))
        is_marked = any(item.is_marked for item in items)
        has_met |= len(items) == len(lanes)
        if position == len(rows):
            rows.append(TimelineRow([], missing if has_met or is_marked else ()))
        rows[position].items += items
        for item in items:
            item.is_marked, latest[item.rank] = is_marked, position
    return rows


def _fits_beside(item: Item, row: TimelineRow) -> bool:
    """Ranks that do the same on their own share a row. File accesses keep their exact order."""
    other = row.items[0]
    if item.meeting is not None or other.meeting is not None or item.description.kind == "file":
        return False
    if item.description.kind == "wait":
        return item.description.label == other.description.label
    return (item.description.kind, item.note) == (other.description.kind, other.note)


class _Layout:
    """Takes items off the fronts of the lanes."""

    def __init__(self, lanes: Mapping[int, list[Item]]) -> None:
        self._lanes = {rank: deque(items) for rank, items in lanes.items()}
        #: All calls of each meeting, and those of them that are at the front of their lanes.
        self._meetings: defaultdict[Hashable, list[Item]] = defaultdict(list)
        self._arrived: defaultdict[Hashable, list[Item]] = defaultdict(list)
        self._left: dict[Hashable, int] = {}
        for item in (item for items in lanes.values() for item in items):
            if item.meeting is not None:
                self._meetings[item.meeting].append(item)
        self._ready: list[tuple[float, int, list[Item]]] = []
        for rank in lanes:
            self._offer(rank)

    def take_next(self) -> list[Item]:
        """Return the earliest item, or meeting, that nothing comes before."""
        if self._ready:
            items = heapq.heappop(self._ready)[2]
        elif self._arrived:  # Ranks have made their calls in different orders.
            meeting = min(self._arrived, key=lambda key: self._arrived[key][0].time)
            items = self._arrived.pop(meeting)
            for item in self._meetings[meeting]:
                item.note = item.note or "its match is on another row"
            self._left[meeting] = self._expected(meeting) - len(items)
        else:
            return []
        for item in items:
            self._lanes[item.rank].popleft()
            self._offer(item.rank)
        return sorted(items, key=lambda item: item.rank)

    def missing_ranks(self, item: Item) -> tuple[int, ...]:
        made = self._meetings.get(item.meeting, ())
        if len(made) >= len(item.needs):
            return ()
        return tuple(sorted(set(item.needs) - {call.rank for call in made}))

    def _expected(self, meeting: Hashable) -> int:
        return self._left.get(meeting, len(self._meetings[meeting]))

    def _offer(self, rank: int) -> None:
        if not self._lanes[rank]:
            return
        item = self._lanes[rank][0]
        items = [item]
        if item.meeting is not None:
            (items := self._arrived[item.meeting]).append(item)
            if len(items) < self._expected(item.meeting):
                return
            del self._arrived[item.meeting]
        # A call that never meets comes after all that the other ranks do instead.
        at = sys.float_info.max if self.missing_ranks(item) else max(call.time for call in items)
        heapq.heappush(self._ready, (at, rank, items))


#: A run is folded if it comes this often, and at most this many of its lengths are tried.
_LEAST_TIMES, _MOST_TRIES = 3, 64
_LONGEST = 2000


class Fold(NamedTuple):
    """`length` rows from `start` on, which come `times` times in a row."""

    start: int
    length: int
    times: int


def folds_in(rows: Sequence[TimelineRow]) -> list[Fold]:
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


def _shape(row: TimelineRow) -> Hashable:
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
