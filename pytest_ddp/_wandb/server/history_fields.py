"""These resolvers answer the GraphQL fields from which resuming and `wandb.Api` read a history."""

import json
import math
from typing import Any

from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.executor import Object
from pytest_ddp._wandb.server.runs import CONSOLE, EVENTS, HISTORY, Run

Row = dict[str, Any]


def history_fields(run: Run) -> Object:
    """Return the fields of a GraphQL `Run` that hold its streamed lines."""
    history, events = run.lines[HISTORY], run.lines[EVENTS]
    return {
        "historyLineCount": len(history),
        "eventsLineCount": len(events),
        "logLineCount": len(run.lines[CONSOLE]),
        "historyTail": lambda _: json.dumps(history.texts()[-1:]),
        "eventsTail": lambda _: json.dumps(events.texts()[-1:]),
        "events": lambda args: _sample(events.texts(), args.get("samples")),
        "history": lambda args: _history(run, args),
        "sampledHistory": lambda args: [_sampled(run, spec) for spec in args.decoded("specs")],
        "historyKeys": lambda _: _history_keys(run),
        "parquetHistory": lambda args: {
            "parquetUrls": [],
            "liveData": _as_strict_json(_with_keys(run.numbered_history, args.get("liveKeys"))),
        },
    }


def _history(run: Run, arguments: Arguments) -> list[str]:
    """Return whole rows as JSON texts. The step `maxStep` is left out."""
    rows = _in_range(run, arguments.get("minStep"), arguments.get("maxStep"))
    return [json.dumps(row) for row in _sample(rows, arguments.get("samples"))]


def _sampled(run: Run, spec: Arguments) -> Any:
    """Return the rows that have the wanted keys. Here the step `maxStep` is included."""
    last = spec.get("maxStep")
    rows = _in_range(run, spec.get("minStep"), None if last is None else last + 1)
    return _as_strict_json(_sample(_with_keys(rows, spec.get("keys")), spec.get("samples")))


def _in_range(run: Run, start: int | None, stop: int | None) -> list[Row]:
    end = math.inf if stop is None else stop
    return [row for row in run.numbered_history if (start or 0) <= row["_step"] < end]


def _with_keys(rows: list[Row], keys: list[str] | None) -> list[Row]:
    """Return the rows that have all of `keys`, reduced to those. Without keys, return them all."""
    if not keys:
        return rows
    return [{key: row[key] for key in keys} for row in rows if row.keys() >= set(keys)]


def _sample(rows: list[Any], samples: int | None) -> list[Any]:
    """Return at most `samples` rows, evenly spaced from the first to the last."""
    count = len(rows) if samples is None else min(samples, len(rows))
    return [rows[index * (len(rows) - 1) // max(1, count - 1)] for index in range(count)]


def _history_keys(run: Run) -> Object:
    """Return the last step of the history, and the last value logged under each key."""
    rows = run.numbered_history
    keys = {
        key: {"previousValue": value} for row in _as_strict_json(rows) for key, value in row.items()
    }
    return {"lastStep": max((row["_step"] for row in rows), default=-1), "keys": keys, "sets": []}


def _as_strict_json(rows: list[Row]) -> Any:
    """Turn NaN and Infinity into text, since the client's JSON parser refuses them as numbers."""
    return json.loads(json.dumps(rows), parse_constant=str)
