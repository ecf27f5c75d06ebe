"""The last rows of a timeline, as a table for a failure's report."""

import itertools
from collections.abc import Sequence
from functools import partial

from pytest_ddp._common.text import first_line, group_ranks, name_ranks, table
from pytest_ddp._timeline.lanes import Item
from pytest_ddp._timeline.rows import Row

_MOST_ROWS, _MOST_COLUMNS, _WIDTH = 8, 4, 48
_MARK = ">"
_COUNTERPARTS = {"send": "recv", "recv": "send"}


def last_events(rows: Sequence[Row]) -> str:
    """Lay the ranks side by side. Those that did the same share a column."""
    files = {item.description.place.partition(":")[0] for row in rows for item in row.items} - {""}
    cells_of = partial(_cells, files.pop() if len(files) == 1 else "")
    shown = [(cells, len(list(same))) for cells, same in itertools.groupby(map(cells_of, rows))]
    first_marked = next((n for n, (cells, _) in enumerate(shown) if _is_marked(cells)), len(shown))
    start = max(0, min(len(shown) - _MOST_ROWS, first_marked - 2))
    shown, later = shown[start : start + _MOST_ROWS], len(shown) - start - _MOST_ROWS
    ranks = sorted({rank for cells, _ in shown for rank in cells})
    columns = group_ranks(
        {rank: tuple(cells.get(rank, "") for cells, _ in shown) for rank in ranks}
    )
    chosen = sorted(columns, key=lambda texts: not any(t.startswith(_MARK) for t in texts))
    kept = sorted(chosen[:_MOST_COLUMNS], key=lambda texts: columns[texts])
    lines = [
        [*(texts[number] for texts in kept), f"{times} times" * (times > 1)]
        for number, (_, times) in enumerate(shown)
    ]
    header = [*(f"  {name_ranks(columns[texts])}" for texts in kept), ""]
    text = table(header, [line for line in lines if any(line[:-1])])
    if later > 0:
        text += f"\n  and {later} more"
    if others := [rank for texts in chosen[_MOST_COLUMNS:] for rank in columns[texts]]:
        text += f"\nNot shown: {name_ranks(others)}."
    return text


def _cells(only_file: str, row: Row) -> dict[int, str]:
    cells = {item.rank: _text(item, only_file) for item in row.items}
    wanted = _COUNTERPARTS.get(row.items[0].description.kind)
    gap = f"no matching {wanted}" if wanted else "never makes this call"
    return cells | dict.fromkeys(row.missing, f"  ({gap})")


def _is_marked(cells: dict[int, str]) -> bool:
    return any(text.startswith(_MARK) for text in cells.values())


def _text(item: Item, only_file: str) -> str:
    """Where all is in one file, its name would only fill the table."""
    kind, label, place, *_ = item.description
    place = place.replace(f"{only_file}:", "line ", 1) if only_file else place
    place = f" ({place.partition(',')[0]})" if place else ""
    label = f"{label} {item.note}" if kind == "step" else label
    label = first_line(label, max(20, _WIDTH - len(place)))
    return f"{_MARK if item.is_marked else ' '} {label}{place}"
