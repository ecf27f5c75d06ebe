"""Drawing a timeline: its last rows as a table for the report, and all of it as one HTML page."""

import itertools
import json
import linecache
import math
from collections.abc import Sequence
from functools import partial
from importlib import resources
from string import Template
from typing import Any

from pytest_ddp._common.text import first_line, group_ranks, name_ranks, table
from pytest_ddp._timeline.lanes import Caption, Item
from pytest_ddp._timeline.rows import TimelineRow, folds_in

_MOST_ROWS, _MOST_COLUMNS, _WIDTH = 8, 4, 48
_MARK = ">"
_COUNTERPARTS = {"send": "recv", "recv": "send"}


def last_events(rows: Sequence[TimelineRow]) -> str:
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


def _cells(only_file: str, row: TimelineRow) -> dict[int, str]:
    cells = {item.rank: _cell_text(item, only_file) for item in row.items}
    wanted = _COUNTERPARTS.get(row.items[0].description.kind)
    gap = f"no matching {wanted}" if wanted else "never makes this call"
    return cells | dict.fromkeys(row.missing, f"  ({gap})")


def _is_marked(cells: dict[int, str]) -> bool:
    return any(text.startswith(_MARK) for text in cells.values())


def _cell_text(item: Item, only_file: str) -> str:
    """Where all is in one file, its name would only fill the table."""
    kind, label, place, *_ = item.description
    place = place.replace(f"{only_file}:", "line ", 1) if only_file else place
    place = f" ({place.partition(',')[0]})" if place else ""
    label = f"{label} {item.note}" if kind == "step" else label
    label = first_line(label, max(20, _WIDTH - len(place)))
    return f"{_MARK if item.is_marked else ' '} {label}{place}"


#: The most characters of the report that the page repeats.
_MOST_TEXT = 100_000


def render_page(
    test: str, headline: str, report: str, rows: Sequence[TimelineRow], dropped: int
) -> str:
    """Return a page that needs no server. `dropped` counts the calls that came before the rows."""
    items = [item for row in rows for item in row.items]
    start = min((item.time for item in items if math.isfinite(item.time)), default=0)
    descriptions = {key: n for n, key in enumerate(dict.fromkeys(i.description for i in items))}
    meetings = {key: n for n, key in enumerate(dict.fromkeys([None, *(i.meeting for i in items)]))}

    def cell(item: Item, row: TimelineRow) -> list[Any]:
        at = round((item.time - start) / 1e6, 2) if math.isfinite(item.time) else None
        numbers = item.rank, descriptions[item.description], meetings[item.meeting]
        return [*numbers, at, round(_waited(item, row) / 1e6, 1), int(item.is_marked), item.note]

    data = {
        "test": test,
        "headline": headline,
        "report": report[:_MOST_TEXT],
        "ranks": max((item.rank for item in items), default=0) + 1,
        "dropped": dropped,
        "descriptions": list(map(_describe, descriptions)),
        "rows": [[[cell(item, row) for item in row.items], row.missing] for row in rows],
        "folds": folds_in(rows),
    }
    # With no "<" in it, no text of the user's can end the element that holds the data.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    parts = {name: _asset(f"page.{name}") for name in ("css", "js")}
    return Template(_asset("page.html")).substitute(parts, data=encoded)


def _waited(item: Item, row: TimelineRow) -> float:
    """Where no wait was recorded, as inside DDP, a collective lasts until its last rank comes."""
    if item.waited or item.description.kind != "collective":
        return item.waited
    return max(call.time for call in row.items) - item.time


def _describe(description: Caption) -> dict[str, Any]:
    kind, label, place, site, facts = description
    source = linecache.getline(site.path, site.line).strip() if site else ""
    return {"kind": kind, "label": label, "place": place, "source": source, "facts": facts}


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
