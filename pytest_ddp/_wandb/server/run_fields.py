"""These resolvers answer the GraphQL fields that write and read runs.

Each mutation here is given its `input` argument as `inputs`.
"""

import json
import math
from typing import Any

from pytest_ddp._wandb.server import artifact_fields
from pytest_ddp._wandb.server.caller import Caller, project_info
from pytest_ddp._wandb.server.errors import RequestRefused, checked_name
from pytest_ddp._wandb.server.executor import Arguments, Object, paginate
from pytest_ddp._wandb.server.runs import EVENTS, HISTORY, Run
from pytest_ddp._wandb.server.store import ENTITY

#: The fields of a run that are read back under the name by which they were written.
_VERBATIM_FIELDS = ("displayName", "description", "notes", "commit", "jobType", "host")
#: `wandb.Api` asks for a numeric project id. One number serves for every project.
_PROJECT_NUMBER = "1"


def upsert_bucket(caller: Caller, inputs: Arguments) -> Object:
    """Create, reopen or update a run, which W&B's API calls a "bucket"."""
    run, inserted = _find_or_open_run(caller, inputs)
    names = (*_VERBATIM_FIELDS, "groupName", "tags", "sweep")
    run.fields.update({name: inputs[name] for name in names if inputs.get(name) not in (None, "")})
    if inputs.get("config"):
        run.set_config(caller.rank, inputs["config"])
    if inputs.get("summaryMetrics"):
        run.set_summary((caller.rank, ""), inputs["summaryMetrics"])
    settings: Object = {"serverMessages": []}
    return {"bucket": run_object(caller, run), "inserted": inserted, "serverSettings": settings}


def _find_or_open_run(caller: Caller, inputs: Arguments) -> tuple[Run, bool]:
    """Return the run that an upsert is for, and whether it is new.

    An update names its run by the storage id. `wandb.init` sends none: it makes a run, or reopens
    one that may have finished.
    """
    store = caller.store
    if storage_id := inputs.get("id"):
        if storage_id not in store.runs:
            raise RequestRefused(404, f"there is no run with the storage id {storage_id!r}")
        return store.runs[storage_id], False
    entity, project = inputs.get("entityName"), inputs.get("modelName")
    existing = store.find_run(entity, project, inputs["name"])
    run = existing or store.add_run(entity, project, inputs["name"], caller.rank)
    run.exit_code = None
    if caller.rank not in run.ranks:
        run.ranks.append(caller.rank)
    return run, existing is None


def create_run_files(caller: Caller, inputs: Arguments) -> Object:
    """Note the files that a run is about to upload, and give the client a URL for each."""
    run = caller.named_run(inputs)
    names = [checked_name(name) for name in inputs["files"]]
    for name in names:
        run.files.setdefault(name, None)
    files = [{"name": name, "uploadUrl": caller.upload_url(run.key, name)} for name in names]
    return {"runID": run.key, "uploadHeaders": [], "files": files}


def alert(caller: Caller, inputs: Arguments) -> Object:
    """Record a call of `run.alert`."""
    level = inputs.get("severity") or "INFO"
    entry = {"title": inputs["title"], "text": inputs["text"], "level": level}
    caller.named_run(inputs).alerts.append(entry)
    return {"success": True}


def run_object(caller: Caller, run: Run) -> Object:
    """Return a run as a GraphQL `Run`."""

    def artifacts(keys: list[str], arguments: Arguments) -> Object:
        found = [
            artifact_fields.artifact_object(caller, caller.store.get_artifact(k)) for k in keys
        ]
        return paginate(found, arguments)

    return {
        "__typename": "Run",
        "id": run.key,
        "name": run.id,
        **{name: run.fields.get(name) for name in _VERBATIM_FIELDS},
        "group": run.fields.get("groupName"),
        "tags": run.fields.get("tags", []),
        "sweepName": run.fields.get("sweep"),
        "state": run.state,
        "stopped": False,
        "readOnly": False,
        "createdAt": run.created_at,
        "heartbeatAt": run.created_at,
        "updatedAt": run.created_at,
        "user": {"name": ENTITY, "username": ENTITY},
        "project": project_info(run.entity, run.project),
        "projectId": _PROJECT_NUMBER,
        "config": lambda _: json.dumps(run.raw_config),
        # Without a "t" key the client takes the run to be absent, and does not resume it.
        "wandbConfig": lambda _: json.dumps({"t": {}, **(run.config.get("_wandb") or {})}),
        "summaryMetrics": lambda _: json.dumps(run.summary),
        "systemMetrics": "{}",
        "fileCount": sum(digest is not None for digest in run.files.values()),
        "files": lambda args: paginate(caller.file_objects(run.files, args.get("names")), args),
        "outputArtifacts": lambda args: artifacts(run.logged_artifacts, args),
        "inputArtifacts": lambda args: artifacts(run.used_artifacts, args),
        **_history_fields(run),
    }


def _history_fields(run: Run) -> Object:
    """Return the fields of a `Run` from which resuming and `wandb.Api` read its history."""
    return {
        "historyLineCount": len(run.rows[HISTORY]),
        "eventsLineCount": len(run.rows[EVENTS]),
        "logLineCount": lambda _: len(run.console),
        "historyTail": json.dumps(run.rows[HISTORY][-1:]),
        "eventsTail": json.dumps(run.rows[EVENTS][-1:]),
        "events": run.rows[EVENTS],
        "history": lambda args: [json.dumps(row) for row in _select_rows(run, args)],
        "sampledHistory": lambda args: [
            _as_strict_json(_select_rows(run, json.loads(s))) for s in args["specs"]
        ],
        "historyKeys": lambda _: _history_keys(run),
        "parquetHistory": lambda args: {
            "parquetUrls": [],
            "liveData": _as_strict_json(_select_rows(run, {"keys": args.get("liveKeys")})),
        },
    }


def _numbered_rows(run: Run) -> list[dict[str, Any]]:
    """Return the history with a `_step` in every row. In shared mode the client sends none."""
    return [{"_step": index, **row} for index, row in enumerate(run.history)]


def _select_rows(run: Run, spec: Arguments) -> list[dict[str, Any]]:
    """Return the rows in a range of steps that have the wanted keys, sampled evenly."""
    low, high = spec.get("minStep") or 0, spec.get("maxStep")
    rows = [
        row
        for row in _numbered_rows(run)
        if low <= row["_step"] < (math.inf if high is None else high)
    ]
    if keys := spec.get("keys"):
        rows = [{key: row[key] for key in keys} for row in rows if row.keys() >= set(keys)]
    samples = min(spec.get("samples") or len(rows), len(rows))
    return [rows[index * (len(rows) - 1) // max(1, samples - 1)] for index in range(samples)]


def _history_keys(run: Run) -> Object:
    """Return the last step of the history, and the last value logged under each key."""
    rows = _numbered_rows(run)
    keys = {
        key: {"previousValue": value} for row in _as_strict_json(rows) for key, value in row.items()
    }
    return {"lastStep": max((row["_step"] for row in rows), default=-1), "keys": keys, "sets": []}


def _as_strict_json(rows: list[dict[str, Any]]) -> Any:
    """Turn NaN and Infinity into text, since the client's JSON parser refuses them as numbers."""
    return json.loads(json.dumps(rows), parse_constant=str)
