"""The GraphQL fields that write and read runs."""

import json
import math
from typing import Any

from pytest_ddp._wandb.server import artifact_fields
from pytest_ddp._wandb.server.caller import Caller, project_info
from pytest_ddp._wandb.server.errors import Refusal, checked_name
from pytest_ddp._wandb.server.executor import Object, connection
from pytest_ddp._wandb.server.runs import EVENTS, HISTORY, Run
from pytest_ddp._wandb.server.store import ENTITY

Arguments = dict[str, Any]

_PLAIN = ("displayName", "description", "notes", "commit", "jobType", "host")
#: A project's id as a number, which the public API asks for.
_PROJECT_NUMBER = "1"


def upsert_bucket(caller: Caller, given: Arguments) -> Object:
    store, where = caller.store, (given.get("entityName"), given.get("modelName"))
    if given.get("id"):
        run = store.runs.get(given["id"])
        if run is None:
            raise Refusal(404, f"there is no run with the storage id {given['id']!r}")
    else:
        run = store.find_run(*where, given["name"])
    inserted = run is None
    run = run or store.add_run(*where, given["name"], caller.rank)
    if not given.get("id"):  # An init, which reopens a finished run.
        run.exit_code = None
        run.ranks += [caller.rank] * (caller.rank not in run.ranks)
    names = (*_PLAIN, "groupName", "tags", "sweep")
    run.fields.update({name: given[name] for name in names if given.get(name) not in (None, "")})
    if given.get("config"):
        run.set_config(caller.rank, given["config"])
    if given.get("summaryMetrics"):
        run.set_summary((caller.rank, ""), given["summaryMetrics"])
    settings: Object = {"serverMessages": []}
    return {"bucket": run_object(caller, run), "inserted": inserted, "serverSettings": settings}


def create_run_files(caller: Caller, given: Arguments) -> Object:
    run = named_run(caller, given)
    names = [checked_name(name) for name in given["files"]]
    for name in names:
        run.files.setdefault(name, None)
    files = [{"name": name, "uploadUrl": caller.upload_url(run.key, name)} for name in names]
    return {"runID": run.key, "uploadHeaders": [], "files": files}


def alert(caller: Caller, given: Arguments) -> Object:
    level = given.get("severity") or "INFO"
    entry = {"title": given["title"], "text": given["text"], "level": level}
    named_run(caller, given).alerts.append(entry)
    return {"success": True}


def named_run(caller: Caller, given: Arguments) -> Run:
    return caller.store.run(given.get("entityName"), given.get("projectName"), given["runName"])


def run_object(caller: Caller, run: Run) -> Object:
    def artifacts(keys: list[str], arguments: Arguments) -> Object:
        found = [artifact_fields.artifact_object(caller, caller.store.artifact(k)) for k in keys]
        return connection(found, arguments)

    return {
        "__typename": "Run",
        "id": run.key,
        "name": run.id,
        **{name: run.fields.get(name) for name in _PLAIN},
        "group": run.fields.get("groupName"),
        "tags": run.fields.get("tags", []),
        "sweepName": run.fields.get("sweep"),
        "state": run.state,
        **dict.fromkeys(("stopped", "readOnly"), False),
        **dict.fromkeys(("createdAt", "heartbeatAt", "updatedAt"), run.created_at),
        "user": {"name": ENTITY, "username": ENTITY},
        "project": project_info(run.entity, run.project),
        "projectId": _PROJECT_NUMBER,
        "config": lambda _: json.dumps(run.raw_config),
        # Without a "t" key the client takes the run to be absent, and does not resume it.
        "wandbConfig": lambda _: json.dumps({"t": {}, **(run.config.get("_wandb") or {})}),
        "summaryMetrics": lambda _: json.dumps(run.summary),
        "systemMetrics": "{}",
        "fileCount": sum(digest is not None for digest in run.files.values()),
        "files": lambda a: connection(caller.files(run.files, a.get("names")), a),
        "outputArtifacts": lambda a: artifacts(run.logged, a),
        "inputArtifacts": lambda a: artifacts(run.used, a),
        **_history_fields(run),
    }


def _history_fields(run: Run) -> Object:
    return {
        "historyLineCount": len(run.rows[HISTORY]),
        "eventsLineCount": len(run.rows[EVENTS]),
        "logLineCount": lambda _: len(run.console),
        "historyTail": json.dumps(run.rows[HISTORY][-1:]),
        "eventsTail": json.dumps(run.rows[EVENTS][-1:]),
        "events": run.rows[EVENTS],
        "history": lambda a: [json.dumps(row) for row in _select(run, a)],
        "sampledHistory": lambda a: [_strict(_select(run, json.loads(s))) for s in a["specs"]],
        "historyKeys": lambda _: _history_keys(run),
        "parquetHistory": lambda a: {
            "parquetUrls": [],
            "liveData": _strict(_select(run, {"keys": a.get("liveKeys")})),
        },
    }


def _stepped(run: Run) -> list[dict[str, Any]]:
    """In shared mode it is the service that numbers the rows."""
    return [{"_step": index, **row} for index, row in enumerate(run.history)]


def _select(run: Run, spec: Arguments) -> list[dict[str, Any]]:
    low, high = spec.get("minStep") or 0, spec.get("maxStep")
    rows = [
        row for row in _stepped(run) if low <= row["_step"] < (math.inf if high is None else high)
    ]
    if keys := spec.get("keys"):
        rows = [{key: row[key] for key in keys} for row in rows if row.keys() >= set(keys)]
    samples = min(spec.get("samples") or len(rows), len(rows))
    return [rows[index * (len(rows) - 1) // max(1, samples - 1)] for index in range(samples)]


def _history_keys(run: Run) -> Object:
    rows = _stepped(run)
    keys = {key: {"previousValue": value} for row in _strict(rows) for key, value in row.items()}
    return {"lastStep": max((row["_step"] for row in rows), default=-1), "keys": keys, "sets": []}


def _strict(rows: list[dict[str, Any]]) -> Any:
    """NaN and Infinity as text: outside a JSON string, the client's parser refuses them."""
    return json.loads(json.dumps(rows), parse_constant=str)
