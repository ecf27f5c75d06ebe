"""The GraphQL resolvers of runs: first the fields that read one, then the mutations.

A mutation is given its `input` argument as `inputs`.
"""

import json
import math
import re
from typing import Any

from pytest_ddp._common.unpatched import time
from pytest_ddp._wandb.server.artifact_api import artifact_object
from pytest_ddp._wandb.server.executor import (
    Arguments,
    Object,
    RequestRefused,
    UnsupportedQuery,
    paginate,
)
from pytest_ddp._wandb.server.objects import (
    MISSING,
    Caller,
    file_object,
    run_info,
    upload_target,
)
from pytest_ddp._wandb.server.runs import CONSOLE, EVENTS, HISTORY, StoredRun
from pytest_ddp._wandb.server.store import ENTITY

#: The fields of a run that are read back under the name by which they were written.
_VERBATIM_FIELDS = ("displayName", "description", "notes", "commit", "jobType", "host")
#: `wandb.Api` asks for a numeric project id. One number serves for every project.
_PROJECT_NUMBER = "1"
_LIKE_WILDCARDS = {"%": ".*", "_": "."}

_Row = dict[str, Any]


def run_object(caller: Caller, run: StoredRun) -> Object:
    """Return a run as a GraphQL `Run`."""
    return {
        **run_info(run),
        **{name: run.fields.get(name) for name in _VERBATIM_FIELDS},
        "group": run.fields.get("groupName"),
        "tags": run.fields.get("tags", []),
        "sweepName": run.fields.get("sweep"),
        "state": run.state,
        "stopped": False,
        "readOnly": False,
        **dict.fromkeys(("createdAt", "heartbeatAt", "updatedAt"), run.created_at),
        "user": {"name": ENTITY, "username": ENTITY},
        "projectId": _PROJECT_NUMBER,
        "config": lambda _: json.dumps(run.raw_config),
        "wandbConfig": lambda args: _wandb_config(run, args.get("keys")),
        "summaryMetrics": lambda _: json.dumps(run.summary),
        "systemMetrics": lambda _: next(reversed(run.lines[EVENTS].texts()), "{}"),
        "fileCount": len(run.uploaded),
        "files": lambda args: _files(caller, run, args),
        "outputArtifacts": lambda args: _artifacts(caller, run.logged_artifacts, args),
        "inputArtifacts": lambda args: _artifacts(caller, run.used_artifacts, args),
        **_history_fields(run),
    }


def _wandb_config(run: StoredRun, keys: list[str] | None) -> str:
    """Return the client's own entry of the config as JSON; given `keys`, only those."""
    # Without a "t" key the client takes the run to be absent, and does not resume it.
    entry = {"t": {}, **(run.config.get("_wandb") or {})}
    return json.dumps({key: value for key, value in entry.items() if not keys or key in keys})


def _artifacts(caller: Caller, keys: list[str], arguments: Arguments) -> Object:
    """Return a page of the committed ones among the artifacts with these keys."""
    found = caller.store.committed_among(keys)
    return paginate([artifact_object(caller, artifact) for artifact in found], arguments)


def _files(caller: Caller, run: StoredRun, arguments: Arguments) -> Object:
    """Return a page of a run's files. A file that is asked for by name is listed even if absent."""
    names = arguments.get("names") or list(run.uploaded)
    if pattern := arguments.get("pattern"):  # It has the syntax of SQL's LIKE.
        tokens = re.findall(r"\\.|.", re.sub(r"(?<!\\)%+", "%", pattern), re.DOTALL)
        regex = "".join(_LIKE_WILDCARDS.get(token) or re.escape(token[-1]) for token in tokens)
        names = [name for name in names if re.fullmatch(regex, name, re.DOTALL)]
    files = [file_object(caller, run.key, name, run.files.get(name) or MISSING) for name in names]
    return paginate(files, arguments)


def _history_fields(run: StoredRun) -> Object:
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


def _history(run: StoredRun, arguments: Arguments) -> list[str]:
    """Return whole rows as JSON texts. The step `maxStep` is left out."""
    rows = _in_range(run, arguments.get("minStep"), arguments.get("maxStep"))
    return [json.dumps(row) for row in _sample(rows, arguments.get("samples"))]


def _sampled(run: StoredRun, spec: Arguments) -> Any:
    """Return the rows that have the wanted keys. Here the step `maxStep` is included."""
    last = spec.get("maxStep")
    rows = _in_range(run, spec.get("minStep"), None if last is None else last + 1)
    return _as_strict_json(_sample(_with_keys(rows, spec.get("keys")), spec.get("samples")))


def _in_range(run: StoredRun, start: int | None, stop: int | None) -> list[_Row]:
    end = math.inf if stop is None else stop
    return [row for row in run.numbered_history if (start or 0) <= row["_step"] < end]


def _with_keys(rows: list[_Row], keys: list[str] | None) -> list[_Row]:
    """Return the rows that have all of `keys`, reduced to those. Without keys, return them all."""
    if not keys:
        return rows
    return [{key: row[key] for key in keys} for row in rows if row.keys() >= set(keys)]


def _sample(rows: list[Any], samples: int | None) -> list[Any]:
    """Return at most `samples` rows, evenly spaced from the first to the last."""
    count = len(rows) if samples is None else min(samples, len(rows))
    return [rows[index * (len(rows) - 1) // max(1, count - 1)] for index in range(count)]


def _history_keys(run: StoredRun) -> Object:
    """Return the last step of the history, and the last value logged under each key."""
    rows = run.numbered_history
    keys = {
        key: {"previousValue": value} for row in _as_strict_json(rows) for key, value in row.items()
    }
    return {"lastStep": max((row["_step"] for row in rows), default=-1), "keys": keys, "sets": []}


def _as_strict_json(rows: list[_Row]) -> Any:
    """Turn NaN and Infinity into text, since the client's JSON parser refuses them as numbers."""
    return json.loads(json.dumps(rows), parse_constant=str)


def upsert_bucket(caller: Caller, inputs: Arguments) -> Object:
    """Create, reopen or update a run, which W&B's API calls a "bucket"."""
    inputs.accept("jobProgram", "jobRepo", "debug")  # The client never reads these back.
    store, place = caller.store, (inputs.get("entityName"), inputs.get("modelName"))
    if (key := inputs.get("id")) and key not in store.runs:
        raise RequestRefused(404, f"there is no run with the storage id {key!r}")
    run = store.runs[key] if key else store.find_run(*place, inputs["name"])
    # A fork or a rewind says in its config from which run and step it branches off.
    config = json.loads(inputs.get("config") or "{}")
    point = ((config.get("_wandb") or {}).get("value") or {}).get("branch_point")
    inserted = run is None
    if run is None:
        lines = store.get_run(*place, point["run_id"]).lines_until(point["step"]) if point else []
        run = store.add_run(*place, inputs["name"], caller.rank)
        run.restart_from(lines)
    elif point:
        _check_not_a_new_fork(run, point)
    if _is_init(caller, run, inputs):
        run.open(caller.rank)
    _update(caller, run, inputs)
    settings: Object = {"serverMessages": []}
    return {"bucket": run_object(caller, run), "inserted": inserted, "serverSettings": settings}


def _check_not_a_new_fork(run: StoredRun, point: dict[str, Any]) -> None:
    """Refuse to fork into a run that exists. Later upserts repeat a run's own branch point."""
    known = (run.config.get("_wandb") or {}).get("branch_point")
    if point["run_id"] != run.id and point != known:
        raise UnsupportedQuery(f"the run {run.id} exists already; give the fork an id of its own")


def _is_init(caller: Caller, run: StoredRun, inputs: Arguments) -> bool:
    """Return whether an upsert comes from `wandb.init`, which reopens a finished run.

    A resuming init has the storage id, and any init names its program. An edit through `wandb.Api`
    has no run id, and a live run's config update has neither a storage id nor a program.
    """
    opens = inputs.get("id") or inputs.get("jobProgram") or caller.rank not in run.ranks
    return bool(inputs.get("name") and opens)


def _update(caller: Caller, run: StoredRun, inputs: Arguments) -> None:
    """Store an upsert's values. An edit through `wandb.Api` replaces those of all writers."""
    is_edit = not inputs.get("name")
    values = inputs.given(*_VERBATIM_FIELDS, "groupName", "tags", "sweep")
    run.fields.update({name: value for name, value in values.items() if is_edit or value != ""})
    if config := inputs.get("config"):
        run.set_config(caller.rank, config, alone=is_edit)
    if summary := inputs.get("summaryMetrics"):
        run.set_summary(None, summary, alone=True)
    if (state := inputs.get("state")) in ("running", "pending"):
        run.live_state = state
    else:
        inputs.decline("state")


def rewind(caller: Caller, inputs: Arguments) -> Object:
    """Drop the rows after a step from a run's history, as `resume_from` asks."""
    metric, step = inputs["metricName"], inputs["metricValue"]
    if metric != "_step":
        raise UnsupportedQuery(f"a run cannot be rewound by {metric}; use _step")
    place = inputs.get("entityName"), inputs.get("projectName")
    run = caller.store.find_run(*place, inputs["runName"])
    if run is None:
        return {"rewoundRun": None}
    run.restart_from(run.lines_until(step))
    return {"rewoundRun": run_object(caller, run)}


def create_files(caller: Caller, inputs: Arguments) -> Object:
    """Give the client a URL for each file that a run is about to upload."""
    run = caller.named_run(inputs)
    files = [upload_target(caller, run.key, name) for name in inputs["files"]]
    for name in inputs["files"]:
        run.files.setdefault(name, None)
    return {"runID": run.key, "uploadHeaders": [], "files": files}


def mark_files_uploaded(caller: Caller, inputs: Arguments) -> Object:
    """Return whether the named files of a run have arrived."""
    run = caller.named_run(inputs)
    return {"success": all(run.files.get(name) for name in inputs["files"])}


def alert(caller: Caller, inputs: Arguments) -> Object:
    """Record a call of `run.alert`, unless the run sent one of that title too short a time ago."""
    run, title, now = caller.named_run(inputs), inputs["title"], time.monotonic()
    entry = {"title": title, "text": inputs["text"], "level": inputs.get("severity") or "INFO"}
    wait = (inputs.get("waitDuration") or 0) / 1000
    if title not in run.alert_times or now - run.alert_times[title] >= wait:
        run.alert_times[title] = now
        run.alerts.append(entry)
    return {"success": True}
