"""The store as plain data, for the test's handle."""

import json
from typing import Any

from pytest_ddp._wandb.server.runs import HISTORY, Run
from pytest_ddp._wandb.server.store import Artifact, Store


def describe_runs(store: Store) -> list[dict[str, Any]]:
    return [_run(store, run) for run in store.runs.values()]


def _run(store: Store, run: Run) -> dict[str, Any]:
    return {
        "id": run.id,
        "name": run.fields["displayName"],
        "entity": run.entity,
        "project": run.project,
        "group": run.fields.get("groupName"),
        "job_type": run.fields.get("jobType"),
        "tags": list(run.fields.get("tags", [])),
        "rank": run.rank,
        "ranks": list(run.ranks),
        "config": _public(run.config),
        "summary": _public(run.summary),
        "history": list(run.rows[HISTORY]),
        "step_metrics": run.step_metrics,
        "console": run.console,
        "alerts": list(run.alerts),
        "files": _arrived(run.files),
        "artifacts": _artifacts(store, run.logged),
        "used_artifacts": _artifacts(store, run.used),
        "exit_code": run.exit_code,
    }


def _artifacts(store: Store, keys: list[str]) -> list[dict[str, Any]]:
    return [_artifact(a) for a in map(store.artifact, keys) if a.version is not None]


def _artifact(artifact: Artifact) -> dict[str, Any]:
    return {
        "name": artifact.name,
        "type": artifact.fields["artifactTypeName"],
        "version": f"v{artifact.version}",
        "aliases": list(artifact.aliases),
        "metadata": json.loads(artifact.fields.get("metadata") or "{}"),
        "files": _arrived(artifact.files),
    }


def _arrived(files: dict[str, str | None]) -> dict[str, str]:
    return {name: digest for name, digest in files.items() if digest is not None}


def _public(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "_wandb"}
