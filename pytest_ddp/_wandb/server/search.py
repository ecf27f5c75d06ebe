"""The `filters` and `order` of `wandb.Api().runs`."""

import json
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from pytest_ddp._wandb.server.errors import Unanswerable
from pytest_ddp._wandb.server.runs import Run

_OPERATORS: dict[str, Callable[[Any, Any], object]] = {
    "$eq": operator.eq,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
    "$in": lambda value, wanted: value in wanted,
    "$regex": lambda value, pattern: re.search(pattern, value),
    "$exists": lambda value, wanted: (value is not None) == wanted,
}
_NEGATIONS = {"$ne": "$eq", "$nin": "$in"}
_FIELDS = {"displayname": "displayName", "group": "groupName", "jobtype": "jobType", "tags": "tags"}


def search(runs: Iterable[Run], filters: str | None, order: str | None) -> list[Run]:
    found = [run for run in runs if _matches(run, json.loads(filters or "{}"))]
    key, descending = (order or "").lstrip("+-") or "created_at", (order or "").startswith("-")
    if key not in ("created_at", "createdAt"):
        found.sort(key=lambda run: ((value := _value(run, key)) is not None, value or 0))
    return found[::-1] if descending else found


def _matches(run: Run, filters: dict[str, Any]) -> bool:
    return all(_holds(run, key, wanted) for key, wanted in filters.items())


def _holds(run: Run, key: str, wanted: Any) -> bool:
    if key in ("$and", "$or"):
        return (all if key == "$and" else any)(_matches(run, part) for part in wanted)
    value = _value(run, key)
    tests = wanted if isinstance(wanted, dict) else {"$eq": wanted}
    values = [*value, value] if isinstance(value, list) else [value]
    return all(
        any(_test(_NEGATIONS.get(name, name), v, operand) for v in values) != (name in _NEGATIONS)
        for name, operand in tests.items()
    )


def _test(name: str, value: Any, operand: Any) -> bool:
    if name not in _OPERATORS:
        raise Unanswerable(f"runs cannot be filtered with {name} here")
    try:
        return bool(_OPERATORS[name](value, operand))
    except TypeError:
        return False


def _value(run: Run, key: str) -> Any:
    head, _, rest = key.partition(".")
    head = head.replace("_", "").lower()
    if head in ("config", "summarymetrics", "summary"):
        value: Any = run.config if head == "config" else run.summary
        if rest in value:
            return value[rest]
        for part in rest.removesuffix(".value").split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value
    own = {"name": run.id, "state": run.state, "createdat": run.created_at}
    if head not in own and head not in _FIELDS:
        raise Unanswerable(f"runs cannot be filtered or ordered by {key} here")
    return own[head] if head in own else run.fields.get(_FIELDS[head])
