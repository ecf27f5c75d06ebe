"""These resolvers answer the GraphQL mutations of runs.

Each mutation here is given its `input` argument as `inputs`.
"""

import json
from typing import Any

from pytest_ddp._common.unpatched import time
from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.caller import Caller
from pytest_ddp._wandb.server.errors import RequestRefused, UnsupportedQuery, checked_name
from pytest_ddp._wandb.server.executor import Object
from pytest_ddp._wandb.server.file_fields import upload_target
from pytest_ddp._wandb.server.run_fields import VERBATIM_FIELDS, run_object
from pytest_ddp._wandb.server.runs import Run


def upsert_bucket(caller: Caller, inputs: Arguments) -> Object:
    """Create, reopen or update a run, which W&B's API calls a "bucket"."""
    inputs.accept("jobProgram", "jobRepo", "debug")  # The client never reads these back.
    found = _find_run(caller, inputs)
    run = found or _add_run(caller, inputs)
    if (point := _branch_point(inputs)) and found:
        _check_not_a_new_fork(run, point)
    if _is_init(caller, run, inputs):
        run.open(caller.rank)
    _update(caller, run, inputs)
    settings: Object = {"serverMessages": []}
    bucket = run_object(caller, run)
    return {"bucket": bucket, "inserted": found is None, "serverSettings": settings}


def _find_run(caller: Caller, inputs: Arguments) -> Run | None:
    """Return the run that an upsert names by its storage id or by its path; None if it is new."""
    store = caller.store
    entity, project = inputs.get("entityName"), inputs.get("modelName")
    if storage_id := inputs.get("id"):
        if storage_id not in store.runs:
            raise RequestRefused(404, f"there is no run with the storage id {storage_id!r}")
        return store.runs[storage_id]
    return store.find_run(entity, project, inputs["name"])


def _add_run(caller: Caller, inputs: Arguments) -> Run:
    """Add a run. If it is a fork, give it its parent's history up to the branch point."""
    store, point = caller.store, _branch_point(inputs)
    place = inputs.get("entityName"), inputs.get("modelName")
    inherited = store.get_run(*place, point["run_id"]).lines_until(point["step"]) if point else []
    run = store.add_run(*place, inputs["name"], caller.rank)
    run.restart_from(inherited)
    return run


def _branch_point(inputs: Arguments) -> Any:
    """Return the run and the step from which an upsert's config says to branch, or None."""
    config = json.loads(inputs.get("config") or "{}")
    return ((config.get("_wandb") or {}).get("value") or {}).get("branch_point")


def _check_not_a_new_fork(run: Run, point: dict[str, Any]) -> None:
    """Refuse to fork into a run that exists. Later upserts repeat a run's own branch point."""
    known = (run.config.get("_wandb") or {}).get("branch_point")
    if point["run_id"] != run.id and point != known:
        raise UnsupportedQuery(f"the run {run.id} exists already; give the fork an id of its own")


def _is_init(caller: Caller, run: Run, inputs: Arguments) -> bool:
    """Return whether an upsert comes from `wandb.init`, which reopens a finished run.

    A resuming init has the storage id, and any init names its program. An edit through `wandb.Api`
    has no run id, and a live run's config update has neither a storage id nor a program.
    """
    opens = inputs.get("id") or inputs.get("jobProgram") or caller.rank not in run.ranks
    return bool(inputs.get("name") and opens)


def _update(caller: Caller, run: Run, inputs: Arguments) -> None:
    """Store an upsert's values. An edit through `wandb.Api` replaces those of all writers."""
    is_edit = not inputs.get("name")
    values = inputs.given(*VERBATIM_FIELDS, "groupName", "tags", "sweep")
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
    """Note the files that a run is about to upload, and give the client a URL for each."""
    run = caller.named_run(inputs)
    names = [checked_name(name) for name in inputs["files"]]
    for name in names:
        run.files.setdefault(name, None)
    files = [upload_target(caller, run.key, name) for name in names]
    return {"runID": run.key, "uploadHeaders": [], "files": files}


def mark_files_uploaded(caller: Caller, inputs: Arguments) -> Object:
    """Say whether the named files of a run have arrived."""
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
