"""This module turns the store into plain data, which `records.read_run` reads in the test."""

import json
from typing import Any

from pytest_ddp._wandb.server.artifacts import Artifact
from pytest_ddp._wandb.server.runs import CONSOLE, HISTORY, Run
from pytest_ddp._wandb.server.store import Store


def describe_runs(store: Store) -> list[dict[str, Any]]:
    """Return the fields of a `WandbRun` for each run, with digests in place of files' contents."""
    return [_describe_run(store, run) for run in store.runs.values()]


def describe_overwritten(store: Store) -> list[str]:
    """Say which rows and values were lost because a run had several writers."""
    losses = []
    for run in store.runs.values():
        for (loser, winner), count in run.overwritten.items():
            rows = "1 history row" if count == 1 else f"{count} history rows"
            losses.append(_describe_loss(run, loser, winner, rows))
        losses += [_describe_loss(run, *loss) for loss in run.overwritten_values]
    return losses


def _describe_loss(run: Run, loser: int | None, winner: int | None, what: str) -> str:
    sender = "" if loser is None else f" from rank {loser}"
    other = "a client outside the ranks" if winner is None else f"rank {winner}"
    return (
        f"file_stream{sender}: {what} of {run.id}, overwritten by {other}, "
        "because the run has several writers and is not in shared mode"
    )


def _describe_run(store: Store, run: Run) -> dict[str, Any]:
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
        "config": _without_wandb_key(run.config),
        "summary": _without_wandb_key(run.summary),
        "history": run.lines[HISTORY].texts(),
        "step_metrics": run.step_metrics,
        "console": run.lines[CONSOLE].texts(),
        "alerts": list(run.alerts),
        "files": _uploaded(run.files),
        "artifacts": _describe_committed(store, run.logged_artifacts),
        "used_artifacts": _describe_committed(store, run.used_artifacts),
        "exit_code": run.exit_code,
    }


def _describe_committed(store: Store, keys: list[str]) -> list[dict[str, Any]]:
    """Describe those of the artifacts with these keys that have been committed."""
    return [_describe_artifact(a) for a in map(store.get_artifact, keys) if a.version is not None]


def _describe_artifact(artifact: Artifact) -> dict[str, Any]:
    return {
        "name": artifact.name,
        "type": artifact.type,
        "version": f"v{artifact.version}",
        "aliases": list(artifact.aliases),
        "metadata": json.loads(artifact.fields.get("metadata") or "{}"),
        "files": dict(artifact.files),
    }


def _uploaded(files: dict[str, str | None]) -> dict[str, str]:
    """Leave out the files that were announced but have not arrived."""
    return {name: digest for name, digest in files.items() if digest is not None}


def _without_wandb_key(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out the entry in which the client keeps its own bookkeeping."""
    return {key: value for key, value in values.items() if key != "_wandb"}
