"""What a test reads back: snapshots, taken when `wandb_server.runs` was read."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._common.text import table

Download = Callable[[str], bytes]


class Files(Mapping[str, bytes]):
    """Contents by name, fetched when they are asked for."""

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
    """A run as the service had it when it was read."""

    id: str
    name: str
    project: str
    group: str | None
    #: Who created it; None outside a rank.
    rank: int | None
    #: None while it runs, and if its client died or gave up.
    exit_code: int | None
    entity: str = field(repr=False)
    job_type: str | None = field(repr=False)
    tags: list[str] = field(repr=False)
    #: Every rank that opened it, as in shared mode or on resuming.
    ranks: list[int | None] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    #: The x-axis that `define_metric` gave each metric or pattern.
    step_metrics: dict[str, str] = field(repr=False)
    console: list[str] = field(repr=False)
    #: Each has a title, a text and a level.
    alerts: list[dict[str, str]] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)
    artifacts: list[WandbArtifact] = field(repr=False)
    used_artifacts: list[WandbArtifact] = field(repr=False)


def read_run(data: dict[str, Any], download: Download) -> WandbRun:
    def with_files(owner: dict[str, Any]) -> dict[str, Any]:
        return {**owner, "files": Files(owner["files"], download)}

    fields = with_files(data)
    fields["history"] = [json.loads(line) for line in data["history"]]
    for name in ("artifacts", "used_artifacts"):
        fields[name] = [WandbArtifact(**with_files(artifact)) for artifact in data[name]]
    return WandbRun(**fields)


def runs_table(runs: list[WandbRun], limit: int = 16) -> str:
    if not runs:
        return "no run was created"
    rows = [
        (
            ", ".join("-" if rank is None else str(rank) for rank in run.ranks),
            *(run.id, run.name, run.project, run.group or "-", str(len(run.history))),
            "unfinished" if run.exit_code is None else str(run.exit_code),
        )
        for run in runs[:limit]
    ]
    more = f"\n... and {len(runs) - limit} more" * (len(runs) > limit)
    return table(("rank", "run", "name", "project", "group", "rows", "exit code"), rows) + more
