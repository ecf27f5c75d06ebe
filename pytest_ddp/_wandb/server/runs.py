"""The server's record of one run, and how it merges what the run's writers send.

Outside shared mode, W&B addresses a streamed line by its offset alone. Two clients that open one
run both count from the same offset, so each overwrites the other's lines (wandb/wandb#10349). In
shared mode, each client has an id and offsets of its own, and lines are kept in order of arrival.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_ddp._wandb.server.executor import RequestRefused

# The files whose lines the client sends through file_stream.
HISTORY = "wandb-history.jsonl"
SUMMARY = "wandb-summary.json"
EVENTS = "wandb-events.jsonl"
CONSOLE = "output.log"

#: The entries of a file_stream request. `uploaded` only repeats what the uploads have shown.
_STREAM_ENTRIES = ("files", "complete", "exitcode", "preempting", "uploaded")
_ROW = "1 history row"

# The client sends each `define_metric` as a protobuf MetricRecord, with fields keyed by number.
_METRIC_NAME, _METRIC_GLOB, _STEP_METRIC_NAME, _STEP_METRIC_INDEX = "1", "2", "4", "5"


class Writer(NamedTuple):
    """A client that streams to a run."""

    #: None if the client is not in a rank.
    rank: int | None
    #: The id that the client sends in shared mode. It is empty in any other mode.
    client_id: str


class Line(NamedTuple):
    """One streamed line, and the rank that sent it."""

    text: str
    rank: int | None


class StreamedFile(dict[tuple[str, int], Line]):
    """The lines of a file, by their writer's `client_id` and offset. So a retry adds nothing."""

    def ordered(self) -> list[Line]:
        """Return the lines by offset or, if any came in shared mode, in order of arrival."""
        is_shared = any(client_id for client_id, _ in self)
        return [self[address] for address in (self if is_shared else sorted(self))]

    def texts(self) -> list[str]:
        return [line.text for line in self.ordered()]


@dataclass(eq=False)
class StoredRun:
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
    #: The state of the run while it has no exit code.
    live_state: str = "running"
    #: The digest of each file; None from when its upload is announced until it arrives.
    files: dict[str, str | None] = field(default_factory=dict)
    alerts: list[dict[str, Any]] = field(default_factory=list)
    #: When the last alert of each title was sent, by the monotonic clock.
    alert_times: dict[str, float] = field(default_factory=dict)
    #: The keys of the artifacts that the run has logged, and of those that it has used.
    logged_artifacts: list[str] = field(default_factory=list)
    used_artifacts: list[str] = field(default_factory=list)
    #: The lines of the history, of the system events and of the console, by file name.
    lines: dict[str, StreamedFile] = field(
        default_factory=lambda: {name: StreamedFile() for name in (HISTORY, EVENTS, CONSOLE)}
    )
    #: How often a rank's data was overwritten: by that rank, the one that won, and what was lost.
    _losses: Counter[tuple[int | None, int | None, str]] = field(default_factory=Counter)
    #: The ranks that have opened the run and have not finished it.
    _live_ranks: set[int | None] = field(default_factory=set)
    #: The writer that gave the exit code, if others had the run open then.
    _ended_by: Writer | None = None
    _configs: dict[object, dict[str, Any]] = field(default_factory=dict)
    _summaries: dict[object, dict[str, Any]] = field(default_factory=dict)

    def open(self, rank: int | None) -> None:
        """Make the run live, as `wandb.init` does even if it has finished."""
        self.exit_code, self.live_state, self._ended_by = None, "running", None
        self._live_ranks.add(rank)
        if rank not in self.ranks:
            self.ranks.append(rank)

    def apply_file_stream(self, writer: Writer, body: dict[str, Any]) -> list[str]:
        """Store the lines and the state of a file_stream request, and name the parts ignored.

        All lines are checked before any is stored.
        """
        files = body.get("files") or {}
        chunks = {name: _checked_lines(name, chunk) for name, chunk in files.items()}
        for name, lines in chunks.items():
            for offset, text in lines:
                self._store_line(writer, name, offset, text)
        if body.get("preempting"):
            self.live_state = "preempting"
        if body.get("complete"):
            self._end(writer, int(body.get("exitcode") or 0))
        return [
            *(f"the entry {key}" for key in body if body[key] and key not in _STREAM_ENTRIES),
            *(f"the file {name}" for name in files if name not in (SUMMARY, *self.lines)),
        ]

    def _end(self, writer: Writer, exit_code: int) -> None:
        earlier = self._ended_by
        if earlier and earlier.rank != writer.rank and self.exit_code and not exit_code:
            self._note_loss(earlier, writer, f"the exit code {self.exit_code}")
        self._live_ranks.discard(writer.rank)
        self.exit_code, self._ended_by = exit_code, writer if self._live_ranks else None

    def _note_lost_summary(self, writer: Writer, text: str) -> None:
        """Note the entries of other ranks' summaries that this one does not have."""
        kept = _json_object(SUMMARY, text)
        for earlier, summary in self._summaries.items():
            lost = [key for key in summary if key not in kept and not key.startswith("_")]
            if lost and isinstance(earlier, Writer) and earlier.rank != writer.rank:
                self._note_loss(earlier, writer, f"the summary's {', '.join(sorted(lost)):.200}")

    def _note_loss(self, loser: Writer, winner: Writer, what: str) -> None:
        if not winner.client_id:
            self._losses[loser.rank, winner.rank, what] += 1

    def _store_line(self, writer: Writer, name: str, offset: int, text: str) -> None:
        if name == SUMMARY:
            self._note_lost_summary(writer, text)
            self.set_summary(writer, text, alone=not writer.client_id)
        elif name in self.lines:
            lines, address = self.lines[name], (writer.client_id, offset)
            previous, lines[address] = lines.get(address), Line(text, writer.rank)
            if name == HISTORY and previous and not _is_same_row(previous.text, text):
                self._losses[previous.rank, writer.rank, _ROW] += 1

    def describe_losses(self) -> Iterator[str]:
        """Say which rows and values were lost because the run had several writers, rows first."""
        for loss in sorted(self._losses, key=lambda loss: loss[2] != _ROW):
            loser, winner, what = loss
            if what == _ROW and self._losses[loss] > 1:
                what = f"{self._losses[loss]} history rows"
            sender = "" if loser is None else f" from rank {loser}"
            other = "a client outside the ranks" if winner is None else f"rank {winner}"
            yield (
                f"file_stream{sender}: {what} of {self.id}, overwritten by {other}, "
                "because the run has several writers and is not in shared mode"
            )

    def lines_until(self, step: float) -> list[Line]:
        """Return the lines of the history up to and including a step."""
        pairs = zip(self.lines[HISTORY].ordered(), self.numbered_history, strict=True)
        return [line for line, row in pairs if row["_step"] <= step]

    def restart_from(self, lines: list[Line]) -> None:
        """Make these lines the whole history, and their last values the summary."""
        self.lines[HISTORY] = StreamedFile({("", n): line for n, line in enumerate(lines)})
        self._summaries = {None: {k: v for row in self.history for k, v in row.items()}}

    def set_config(self, writer: object, text: str, *, alone: bool) -> None:
        """Set a writer's part of the config. With `alone`, drop the parts of the others."""
        _set_latest(self._configs, writer, _json_object("config", text), alone)

    def set_summary(self, writer: object, text: str, *, alone: bool) -> None:
        """Set a writer's part of the summary. With `alone`, drop the parts of the others."""
        _set_latest(self._summaries, writer, _json_object(SUMMARY, text), alone)

    @property
    def uploaded(self) -> dict[str, str]:
        """The digest of each file that has arrived, in the order of their announcement."""
        return {name: digest for name, digest in self.files.items() if digest is not None}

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
        return [json.loads(line) for line in self.lines[HISTORY].texts()]

    @property
    def numbered_history(self) -> list[dict[str, Any]]:
        """The history with a `_step` in every row. In shared mode the client sends none."""
        return [{"_step": index, **row} for index, row in enumerate(self.history)]

    @property
    def state(self) -> str:
        if self.exit_code is None:
            return self.live_state
        if self.exit_code == 0:
            return "finished"
        return "preempted" if self.live_state == "preempting" else "failed"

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


def _is_same_row(first: str, second: str) -> bool:
    """Return whether two lines hold one row. A second `wandb sync` may order its keys anew."""
    return len({json.dumps(json.loads(text), sort_keys=True) for text in (first, second)}) == 1


def _set_latest(parts: dict[object, Any], writer: object, value: object, alone: bool) -> None:
    """Replace a writer's part of a config or a summary, and move that part to the end.

    Each writer sends the whole of its own part every time. The parts are merged in order, so the
    latest wins where they overlap.
    """
    if alone:
        parts.clear()
    parts.pop(writer, None)
    parts[writer] = value
