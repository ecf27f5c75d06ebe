"""The `filters` and the `order` of `wandb.Api().runs`."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from typing import Any

from pytest_ddp._wandb.server.executor import UnsupportedQuery
from pytest_ddp._wandb.server.runs import StoredRun

_OPERATORS: dict[str, Callable[[Any, Any], object]] = {
    "$eq": operator.eq,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
    "$in": lambda value, wanted: value in wanted,
    "$regex": lambda value, pattern: re.search(pattern, value),
}
#: Stands for the value of a key that a run does not have.
_MISSING = object()
#: Maps each negative operator to the one that it negates.
_NEGATIONS = {"$ne": "$eq", "$nin": "$in"}
#: Maps a filter's key, in lower case and without underscores, to its key in `Run.fields`.
_FIELDS = {"displayname": "displayName", "group": "groupName", "jobtype": "jobType", "tags": "tags"}


def search(runs: Iterable[StoredRun], filters: str | None, order: str | None) -> list[StoredRun]:
    """Return the runs that match MongoDB-style `filters`, in an `order` such as "-config.lr".

    `runs` must be in order of creation, which is also the default order.
    """
    found = [run for run in runs if _matches(run, json.loads(filters or "{}"))]
    order = order or ""
    key = order.lstrip("+-") or "created_at"
    if key.replace("_", "").lower() != "createdat":
        found.sort(key=lambda run: _sort_key(_field_value(run, key)))
    return found[::-1] if order.startswith("-") else found


def _sort_key(value: Any) -> tuple[int, Any]:
    """Return a key that puts missing values first, then NaN, numbers, texts and all others.

    This follows MongoDB, whose syntax the filters have. NaN needs a place of its own: it compares
    false with everything, so it would leave the numbers around it unsorted.
    """
    if value is None or value is _MISSING:
        return 0, 0
    if isinstance(value, int | float):
        return (1, 0) if math.isnan(value) else (2, value)
    return (3, value) if isinstance(value, str) else (4, json.dumps(value, sort_keys=True))


def _matches(run: StoredRun, filters: dict[str, Any]) -> bool:
    return all(_meets_condition(run, key, wanted) for key, wanted in filters.items())


def _meets_condition(run: StoredRun, key: str, wanted: Any) -> bool:
    """Return whether a run meets one entry of a filter."""
    if key == "$and":
        return all(_matches(run, part) for part in wanted)
    if key == "$or":
        return any(_matches(run, part) for part in wanted)
    value = _field_value(run, key)
    operands = wanted if isinstance(wanted, dict) else {"$eq": wanted}
    return all(_satisfies(value, name, operand) for name, operand in operands.items())


def _satisfies(value: Any, name: str, operand: Any) -> bool:
    """Apply an operator to a value. A list satisfies it if an item does, or the list as a whole."""
    if name in ("$in", "$nin") and not isinstance(operand, list):
        raise UnsupportedQuery(f"{name} needs a list, got {operand!r}")
    if name in _NEGATIONS:
        return not _satisfies(value, _NEGATIONS[name], operand)
    if name == "$exists":
        return (value is not _MISSING) == bool(operand)
    if isinstance(value, datetime):
        operand = list(map(_moment, operand)) if name == "$in" else _moment(operand)
    value = None if value is _MISSING else value
    candidates = [*value, value] if isinstance(value, list) else [value]
    return any(_apply_operator(name, candidate, operand) for candidate in candidates)


def _apply_operator(name: str, value: Any, operand: Any) -> bool:
    """Apply a positive operator. Values that cannot be compared do not match."""
    if name not in _OPERATORS:
        supported = ", ".join([*_OPERATORS, *_NEGATIONS, "$exists"])
        raise UnsupportedQuery(f"runs cannot be filtered with {name}; use one of {supported}")
    try:
        return bool(_OPERATORS[name](value, operand))
    except TypeError:
        return False
    except re.error as error:
        raise UnsupportedQuery(f"the pattern {operand!r} cannot be read: {error}") from None


def _moment(text: Any) -> datetime:
    """Read a time in ISO 8601 form. One with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(str(text).replace("Z", "+00:00"))
    except ValueError:
        raise UnsupportedQuery(
            f"created_at cannot be compared with {text!r}; give a time such as 2026-01-31T12:00:00Z"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _look_up(value: Any, path: str) -> Any:
    """Follow a dotted path through dicts and lists. A key may itself hold dots."""
    entries = enumerate(value) if isinstance(value, list) else ()
    for key, inner in value.items() if isinstance(value, dict) else entries:
        if path == str(key):
            return inner
        if path.startswith(f"{key}."):
            found = _look_up(inner, path.removeprefix(f"{key}."))
            if found is not _MISSING:
                return found
    return _MISSING


def _field_value(run: StoredRun, key: str) -> Any:
    """Return a run's value for a key such as "state" or "config.lr", or `_MISSING`."""
    head, _, rest = key.partition(".")
    head = head.replace("_", "").lower()
    if head in ("config", "summarymetrics", "summary"):
        # W&B keeps each entry of a config as {"value": ...}, and a key may spell that out.
        sources = [run.config, run.raw_config] if head == "config" else [run.summary]
        paths = rest, rest.removesuffix(".value")
        found = (_look_up(source, path) for path in paths for source in sources)
        return next((value for value in found if value is not _MISSING), _MISSING)
    built_in = {"name": run.id, "state": run.state, "createdat": _moment(run.created_at)}
    if rest or (head not in built_in and head not in _FIELDS):
        raise UnsupportedQuery(
            f"runs cannot be filtered or ordered by {key}; use config.KEY, summary_metrics.KEY, "
            "name, display_name, state, created_at, group, job_type or tags"
        )
    return built_in[head] if head in built_in else run.fields.get(_FIELDS[head], _MISSING)
