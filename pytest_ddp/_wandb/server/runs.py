"""This module holds the server's record of one run, and merges what its writers send."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._wandb.server.errors import RequestRefused

# The files whose lines the client sends through file_stream.
HISTORY = "wandb-history.jsonl"
SUMMARY = "wandb-summary.json"
EVENTS = "wandb-events.jsonl"
CONSOLE = "output.log"

#: Identifies a client by its rank and, in shared mode, its id. Each counts its lines from 0.
Writer = tuple[int | None, str]

# The client sends each `define_metric` as a protobuf MetricRecord, with fields keyed by number.
_METRIC_NAME, _METRIC_GLOB, _STEP_METRIC_NAME, _STEP_METRIC_INDEX = "1", "2", "4", "5"


@dataclass(eq=False)
class Run:
    """Everything that the server knows of one run. Several clients may write to it."""

    #: The server's own id for the run, which W&B calls its storage id.
    key: str
    #: The id that the client chose, which is unique within a project.
    id: str
    entity: str
    project: str
    #: The rank that created the run.
    rank: int | None
    created_at: str
    #: The values that `upsertBucket` has set, under their GraphQL names.
    fields: dict[str, Any] = field(default_factory=dict)
    #: Every rank that has opened the run.
    ranks: list[int | None] = field(default_factory=list)
    exit_code: int | None = None
    #: The digest of each file; None from when its upload is announced until it arrives.
    files: dict[str, str | None] = field(default_factory=dict)
    alerts: list[dict[str, Any]] = field(default_factory=list)
    #: The keys of the artifacts that the run has logged, and of those that it has used.
    logged_artifacts: list[str] = field(default_factory=list)
    used_artifacts: list[str] = field(default_factory=list)
    #: The lines of the history and of the system events, by file name, as unparsed JSON.
    rows: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _seen_lines: set[tuple[Writer, int, str]] = field(default_factory=set)
    _console: dict[tuple[Writer, int], str] = field(default_factory=dict)
    _configs: dict[object, dict[str, Any]] = field(default_factory=dict)
    _summaries: dict[object, dict[str, Any]] = field(default_factory=dict)

    def apply_file_stream(self, writer: Writer, body: dict[str, Any]) -> None:
        """Store the lines and the exit code of a file_stream request.

        All lines are checked before any is stored. A retry repeats its lines, so those that this
        writer has already sent at the same offset are dropped.
        """
        chunks = {
            name: _checked_lines(name, chunk) for name, chunk in (body.get("files") or {}).items()
        }
        for name, lines in chunks.items():
            for offset, line in lines:
                if name == SUMMARY:
                    self.set_summary(writer, line)
                elif name == CONSOLE:
                    self._console[writer, offset] = line
                elif (writer, offset, line) not in self._seen_lines:
                    self._seen_lines.add((writer, offset, line))
                    self.rows[name].append(line)
        if body.get("complete"):
            self.exit_code = int(body.get("exitcode") or 0)

    def set_config(self, writer: object, text: str) -> None:
        _set_latest(self._configs, writer, _json_object("config", text))

    def set_summary(self, writer: object, text: str) -> None:
        _set_latest(self._summaries, writer, _json_object(SUMMARY, text))

    @property
    def raw_config(self) -> dict[str, Any]:
        """The config of all writers as they sent it, with each entry as `{"value": ...}`."""
        return {key: value for part in self._configs.values() for key, value in part.items()}

    @property
    def config(self) -> dict[str, Any]:
        """The config of all writers, with plain values."""
        return {k: v.get("value") if isinstance(v, dict) else v for k, v in self.raw_config.items()}

    @property
    def summary(self) -> dict[str, Any]:
        return {key: value for part in self._summaries.values() for key, value in part.items()}

    @property
    def history(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.rows[HISTORY]]

    @property
    def console(self) -> list[str]:
        return list(self._console.values())

    @property
    def state(self) -> str:
        if self.exit_code is None:
            return "running"
        return "failed" if self.exit_code else "finished"

    @property
    def step_metrics(self) -> dict[str, str]:
        """The x-axis that `define_metric` gave each metric or pattern."""
        metrics = (self.config.get("_wandb") or {}).get("m") or []
        names = [metric.get(_METRIC_NAME) or metric.get(_METRIC_GLOB) for metric in metrics]
        axes = {}
        for name, metric in zip(names, metrics, strict=True):
            if index := metric.get(_STEP_METRIC_INDEX):
                axes[name] = names[index - 1]  # The index counts from 1.
            elif axis := metric.get(_STEP_METRIC_NAME):
                axes[name] = axis
        return axes


def _checked_lines(name: str, chunk: dict[str, Any]) -> list[tuple[int, str]]:
    """Return each line of one file's chunk with its offset, or refuse a malformed chunk."""
    offset, content = chunk["offset"], chunk["content"]
    if not isinstance(offset, int) or offset < 0 or not isinstance(content, list):
        raise RequestRefused(
            400, f"{name} needs an offset of at least 0 and a list of lines, got {chunk!r:.80}"
        )
    for line in content:
        if not isinstance(line, str):
            raise RequestRefused(400, f"a line of {name} is not text: {line!r:.80}")
        if name in (HISTORY, SUMMARY, EVENTS):
            _json_object(name, line)
    return list(enumerate(content, offset))


def _json_object(what: str, text: str) -> dict[str, Any]:
    """Parse `text`, and refuse it unless it is a JSON object."""
    value = json.loads(text)
    if not isinstance(value, dict):
        raise RequestRefused(400, f"{what} must hold JSON objects, got {text!r:.80}")
    return value


def _set_latest(parts: dict[object, Any], writer: object, value: object) -> None:
    """Replace a writer's part of a config or a summary, and move that part to the end.

    Each writer sends the whole of its own part every time. The parts are merged in order, so the
    latest wins where they overlap.
    """
    parts.pop(writer, None)
    parts[writer] = value
