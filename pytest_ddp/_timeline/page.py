"""Writing a timeline as one HTML file, which needs no server and no network."""

import json
import linecache
import math
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from pytest_ddp._timeline.folding import folds_in
from pytest_ddp._timeline.lanes import Description, Item
from pytest_ddp._timeline.rows import Row

#: The most characters of the report that the page repeats.
_MOST_TEXT = 100_000


def render(test: str, headline: str, report: str, rows: Sequence[Row], dropped: int) -> str:
    """Return the page. `dropped` counts the earlier calls that are not in the rows."""
    items = [item for row in rows for item in row.items]
    start = min((item.time for item in items if math.isfinite(item.time)), default=0)
    descriptions = {one: n for n, one in enumerate(dict.fromkeys(i.description for i in items))}
    meetings = {one: n for n, one in enumerate(dict.fromkeys([None, *(i.meeting for i in items)]))}

    def cell(item: Item, row: Row) -> list[Any]:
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


def _waited(item: Item, row: Row) -> float:
    """Where no wait was recorded, as inside DDP, a collective lasts until its last rank comes."""
    if item.waited or item.description.kind != "collective":
        return item.waited
    return max(one.time for one in row.items) - item.time


def _describe(description: Description) -> dict[str, Any]:
    kind, label, place, site, facts = description
    source = linecache.getline(site.path, site.line).strip() if site else ""
    return {"kind": kind, "label": label, "place": place, "source": source, "facts": facts}


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
