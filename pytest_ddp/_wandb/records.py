"""A test reads these records back. Each is a snapshot, taken when `wandb_server.runs` was read."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._common.text import table

#: Fetches a file's contents from the server, given their digest.
Download = Callable[[str], bytes]


class Files(Mapping[str, bytes]):
    """Maps file names to their contents, which are downloaded each time they are asked for."""

    def __init__(self, digests: dict[str, str], download: Download) -> None:
        self._digests = digests
        self._download = download

    def __getitem__(self, name: str) -> bytes:
        return self._download(self._digests[name])

    def __contains__(self, name: object) -> bool:
        return name in self._digests

    def __iter__(self) -> Iterator[str]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)

    def __repr__(self) -> str:
        return f"<files {list(self._digests)}>"


@dataclass(frozen=True)
class WandbArtifact:
    """One committed version of an artifact."""

    name: str
    type: str
    version: str
    aliases: list[str]
    metadata: dict[str, Any] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class WandbRun:
    """A run as the server had it when `wandb_server.runs` was read."""

    id: str
    name: str
    project: str
    group: str | None
    #: The rank that created the run; None if it was created outside the ranks.
    rank: int | None
    #: None until the run finishes. It stays None if the client died or gave up.
    exit_code: int | None
    entity: str = field(repr=False)
    job_type: str | None = field(repr=False)
    tags: list[str] = field(repr=False)
    #: Every rank that opened the run. There can be several in shared mode, or after a resume.
    ranks: list[int | None] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    #: The x-axis that `define_metric` gave each metric or pattern.
    step_metrics: dict[str, str] = field(repr=False)
    console: list[str] = field(repr=False)
    #: Each alert has the keys "title", "text" and "level".
    alerts: list[dict[str, str]] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)
    artifacts: list[WandbArtifact] = field(repr=False)
    used_artifacts: list[WandbArtifact] = field(repr=False)


def read_run(data: dict[str, Any], download: Download) -> WandbRun:
    """Build a `WandbRun` from one entry of the server's `snapshot.describe_runs`."""

    def with_files(owner: dict[str, Any]) -> dict[str, Any]:
        return {**owner, "files": Files(owner["files"], download)}

    fields = with_files(data)
    fields["history"] = [json.loads(line) for line in data["history"]]
    for name in ("artifacts", "used_artifacts"):
        fields[name] = [WandbArtifact(**with_files(artifact)) for artifact in data[name]]
    return WandbRun(**fields)


def runs_table(runs: list[WandbRun], limit: int = 16) -> str:
    """Format the first `limit` runs as a table, for a failure message or a report."""
    if not runs:
        return "no run was created"
    header = ("rank", "run", "name", "project", "group", "rows", "exit code")
    text = table(header, [_table_row(run) for run in runs[:limit]])
    if len(runs) > limit:
        text += f"\n... and {len(runs) - limit} more"
    return text


def _table_row(run: WandbRun) -> tuple[str, ...]:
    ranks = ", ".join("-" if rank is None else str(rank) for rank in run.ranks)
    exit_code = "unfinished" if run.exit_code is None else str(run.exit_code)
    return ranks, run.id, run.name, run.project, run.group or "-", str(len(run.history)), exit_code
