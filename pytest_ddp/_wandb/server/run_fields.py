"""These resolvers answer the GraphQL fields that read runs."""

import json

from pytest_ddp._wandb.server import artifact_fields
from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.caller import Caller, run_info
from pytest_ddp._wandb.server.executor import Object, paginate
from pytest_ddp._wandb.server.file_fields import run_files
from pytest_ddp._wandb.server.history_fields import history_fields
from pytest_ddp._wandb.server.runs import EVENTS, Run
from pytest_ddp._wandb.server.store import ENTITY

#: The fields of a run that are read back under the name by which they were written.
VERBATIM_FIELDS = ("displayName", "description", "notes", "commit", "jobType", "host")
#: `wandb.Api` asks for a numeric project id. One number serves for every project.
_PROJECT_NUMBER = "1"


def run_object(caller: Caller, run: Run) -> Object:
    """Return a run as a GraphQL `Run`."""

    return {
        **run_info(run),
        **{name: run.fields.get(name) for name in VERBATIM_FIELDS},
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
        "projectId": _PROJECT_NUMBER,
        "config": lambda _: json.dumps(run.raw_config),
        "wandbConfig": lambda args: _wandb_config(run, args.get("keys")),
        "summaryMetrics": lambda _: json.dumps(run.summary),
        "systemMetrics": lambda _: next(reversed(run.lines[EVENTS].texts()), "{}"),
        "fileCount": sum(digest is not None for digest in run.files.values()),
        "files": lambda args: run_files(caller, run, args),
        "outputArtifacts": lambda args: _artifacts(caller, run.logged_artifacts, args),
        "inputArtifacts": lambda args: _artifacts(caller, run.used_artifacts, args),
        **history_fields(run),
    }


def _wandb_config(run: Run, keys: list[str] | None) -> str:
    """Return the client's own entry of the config as JSON; given `keys`, only those."""
    # Without a "t" key the client takes the run to be absent, and does not resume it.
    entry = {"t": {}, **(run.config.get("_wandb") or {})}
    return json.dumps({key: value for key, value in entry.items() if not keys or key in keys})


def _artifacts(caller: Caller, keys: list[str], arguments: Arguments) -> Object:
    """Return a page of the committed ones among the artifacts with these keys."""
    found = [a for a in map(caller.store.get_artifact, keys) if a.version is not None]
    return paginate([artifact_fields.artifact_object(caller, a) for a in found], arguments)
