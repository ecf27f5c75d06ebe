"""What `pytest-ddp audit` shows: its progress, each finding when it is known, and a summary."""

import linecache
import math
import re
import sys
from dataclasses import replace
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

from pytest_ddp._common import clock
from pytest_ddp._pytest import annotations
from pytest_ddp._pytest.output import INTERVAL
from pytest_ddp.checks.auditing.auditor import Listener
from pytest_ddp.checks.auditing.report import AuditReport, Entry
from pytest_ddp.trace import Finding

_STYLES = {
    "error": "bold red", "failed": "bold red", "warning": "bold yellow", "not checked": "yellow",
    "passed": "green",
}  # fmt: skip
#: The checks name the arguments that a test would give them. The command has an option for each.
_ARGUMENT = re.compile(
    r"\b(steps|resume|checkpoint|ignore|rtol|timeout|explore_limit|budget|local_parameters|accept)="
    r"(?=[\s,;.)]|$)"
)
_PHRASES = {
    "pass allow_network=True to the ddp marker": "pass --allow-network",
    "with shared_disk=False": "with --no-shared-disk",
    "only=srun": "--only srun",
    "leave own_ranks=True out": "leave python out of the command",
    "Set world_size=": "Pass --world-size ",
    " in the ddp marker, or give": ", or give",
}
#: Output that is no terminal's is not folded, so that each check has one line.
_UNFOLDED = 2000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminal(Listener):
    """Progress goes to standard error. As a context manager, it shows a bar on a terminal."""

    def __init__(self, file: TextIO) -> None:
        self._console = _console(file)
        self._errors = (
            self._console if file.isatty() and sys.stderr.isatty() else _console(sys.stderr)
        )
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=self._errors,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._errors.is_interactive,
        )
        self._task = self._bar.add_task("", total=None)
        self._began = self._shown_at = clock.seconds()
        self._check = ""

    def __enter__(self) -> None:
        self._bar.start()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str | Text) -> None:
        self._console.print(_plain(text) if isinstance(text, str) else text, soft_wrap=True)

    def running(self, check: str, stage: str, seconds_left: float | None) -> None:
        now, text = clock.seconds(), f"{check}: {stage}"
        if seconds_left is not None:
            text += f"; about {_duration(seconds_left)} left"
        taken = now - self._began
        total = None if seconds_left is None else taken + seconds_left
        self._bar.update(self._task, description=text, completed=taken, total=total)
        if self._bar.disable and (check != self._check or now - self._shown_at > INTERVAL):
            self._check, self._shown_at = check, now
            self._errors.print(_plain(text), soft_wrap=True)

    def reworded(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=_with_phrases(finding.message),
            details=_with_phrases(finding.details),
            remedy=_with_options(finding.remedy),
        )

    def found(self, entry: Entry) -> None:
        headline, _, rest = annotations.disarmed(str(entry)).partition("\n")
        text = _plain(f"\n{headline}\n{_source_line(entry)}{rest}")
        text.stylize("bold", 0, len(headline) + 1)
        text.stylize(_STYLES[entry.finding.severity], 0, len(entry.finding.severity) + 2)
        text.highlight_regex(r"(?m)^(Cause|Remedy|Replay):", "bold")
        self.say(text)

    def sum_up(self, report: AuditReport) -> None:
        report.checks[:] = (own._replace(note=_with_options(own.note)) for own in report.checks)
        table = Table(box=None, show_header=False, pad_edge=False)
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        for name, status, note in report.checks:
            table.add_row(name, Text(status, _STYLES[status]), _plain(note))
        self.say("")
        for parts in self._console.render_lines(table, pad=False):
            row = Text.assemble(*((part.text, part.style or "") for part in parts))
            row.rstrip()  # A table pads its last column too.
            self.say(row)
        for entry in report.entries:
            for effect in entry.effects:
                self.say(f"{entry.finding.code}: {effect[0].lower()}{effect[1:]}")
        for remark in report.remarks:
            self.say(Text(_plain(_with_options(remark)).plain, "dim"))
        style = _STYLES["failed" if report.has_failed else "passed"]
        taken = _duration(clock.seconds() - self._began, rounded_to=1)
        self.say(Text(f"\n{report.headline.capitalize()}, in {taken}.", style))
        for entry in report.entries if annotations.are_wanted() else ():
            level = "error" if report.counts(entry.finding) else "warning"
            line = entry.finding.where.rpartition(":")[2]
            self.say(annotations.command(level, entry.finding.code, str(entry), entry.path, line))


def _console(file: TextIO) -> Console:
    return Console(file=file, width=None if file.isatty() else _UNFOLDED, highlight=False)


def _plain(text: str) -> Text:
    """A job's words are neither markup nor orders to the terminal."""
    return Text(_CONTROL.sub("?", text.encode(errors="backslashreplace").decode()))


def _source_line(entry: Entry) -> str:
    number = entry.finding.where.rpartition(":")[2]
    code = linecache.getline(entry.path, int(number)).strip() if entry.path else ""
    return code and f"  {number} | {code}\n"


def _with_phrases(text: str) -> str:
    for phrase, replacement in _PHRASES.items():
        text = text.replace(phrase, replacement)
    return text


def _with_options(text: str) -> str:
    text = re.sub(r'\baccept=\["([a-z-]+)"\]', r"--accept \1", text)
    return _ARGUMENT.sub(lambda found: f"--{found[1].replace('_', '-')}", _with_phrases(text))


def _duration(seconds: float, rounded_to: int = 5) -> str:
    if seconds < 100:
        return f"{rounded_to * math.ceil(seconds / rounded_to)} s"
    return f"{seconds / 60:.0f} min"
