"""What the service knows of one run."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._wandb.server.errors import Refusal

HISTORY, SUMMARY, EVENTS, CONSOLE = (
    "wandb-history.jsonl", "wandb-summary.json", "wandb-events.jsonl", "output.log"
)  # fmt: skip

#: The rank, and the client's id in shared mode. Each writer counts its lines from 0.
Writer = tuple[int | None, str]


@dataclass(eq=False)
class Run:
    key: str
    id: str
    entity: str
    project: str
    rank: int | None
    created_at: str
    #: What upserts set, under their GraphQL names.
    fields: dict[str, Any] = field(default_factory=dict)
    ranks: list[int | None] = field(default_factory=list)
    exit_code: int | None = None
    #: The digest of each file; None from when its upload is announced until it arrives.
    files: dict[str, str | None] = field(default_factory=dict)
    alerts: list[dict[str, Any]] = field(default_factory=list)
    logged: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    #: History and system events, as the JSON text that came.
    rows: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _seen: set[tuple[Writer, int, str]] = field(default_factory=set)
    _console: dict[tuple[Writer, int], str] = field(default_factory=dict)
    _configs: dict[object, dict[str, Any]] = field(default_factory=dict)
    _summaries: dict[object, dict[str, Any]] = field(default_factory=dict)

    def stream(self, writer: Writer, body: dict[str, Any]) -> None:
        """Take in a file_stream request, wholly or not at all. A retry repeats its lines."""
        chunks = {name: _lines(name, chunk) for name, chunk in (body.get("files") or {}).items()}
        for name, lines in chunks.items():
            for offset, line in lines:
                if name == SUMMARY:
                    self.set_summary(writer, line)
                elif name == CONSOLE:
                    self._console[writer, offset] = line
                elif (writer, offset, line) not in self._seen:
                    self._seen.add((writer, offset, line))
                    self.rows[name].append(line)
        if body.get("complete"):
            self.exit_code = int(body.get("exitcode") or 0)

    def set_config(self, writer: object, text: str) -> None:
        _replace_last(self._configs, writer, _json_object("config", text))

    def set_summary(self, writer: object, text: str) -> None:
        _replace_last(self._summaries, writer, _json_object(SUMMARY, text))

    @property
    def raw_config(self) -> dict[str, Any]:
        return {key: value for part in self._configs.values() for key, value in part.items()}

    @property
    def config(self) -> dict[str, Any]:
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
        return "running" if self.exit_code is None else "failed" if self.exit_code else "finished"

    @property
    def step_metrics(self) -> dict[str, str]:
        """`define_metric`'s axes, which the client sends as protobuf fields by number."""
        metrics = (self.config.get("_wandb") or {}).get("m") or []
        names = [metric.get("1") or metric.get("2") for metric in metrics]
        return {
            name: names[metric["5"] - 1] if metric.get("5") else metric["4"]
            for name, metric in zip(names, metrics, strict=True)
            if metric.get("5") or metric.get("4")
        }


def _lines(name: str, chunk: dict[str, Any]) -> list[tuple[int, str]]:
    offset, content = chunk["offset"], chunk["content"]
    if not isinstance(offset, int) or offset < 0 or not isinstance(content, list):
        raise Refusal(400, f"{name} needs an offset of at least 0 and a list of lines")
    for line in content:
        if not isinstance(line, str):
            raise Refusal(400, f"a line of {name} is not text: {line!r:.80}")
        if name in (HISTORY, SUMMARY, EVENTS):
            _json_object(name, line)
    return list(enumerate(content, offset))


def _json_object(what: str, text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise Refusal(400, f"{what} must hold JSON objects, got {text!r:.80}")
    return value


def _replace_last(parts: dict[object, Any], writer: object, value: object) -> None:
    """Each writer sends the whole of its own part, and the latest wins where parts overlap."""
    parts.pop(writer, None)
    parts[writer] = value
