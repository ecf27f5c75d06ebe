"""Showing what the ranks print, with each line labelled by its rank."""

import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pytest

from pytest_ddp._common.text import label_lines
from pytest_ddp._compat import plugins
from pytest_ddp._process.rank_process import RankProcess
from pytest_ddp._protocol.streams import Stream

#: The most bytes of one rank's stream that one phase of a report holds.
REPORT_LIMIT = 1 << 20


class Output:
    """Passes the ranks' output on to the report, or under `-s` to the terminal."""

    def __init__(self, config: pytest.Config, overflow_folder: Path | None) -> None:
        self._config = config
        self._overflow_folder = overflow_folder
        self._live = config.getoption("capture", "no") in ("no", "tee-sys")

    def follow(self, ranks: Sequence[RankProcess], *, final: bool = False) -> None:
        """Pass on what should be seen at once. Unfinished lines wait for the `final` call."""
        for process in ranks:
            if process.terminal.unread():
                self._show_on_terminal(process, final)
            if self._live:
                _copy(process.rank, process.stdout, sys.stdout, final)
                _copy(process.rank, process.stderr, sys.stderr, final)

    def collect(self, ranks: Sequence[RankProcess]) -> tuple[str, str]:
        """Return the stdout and stderr of a step that has ended, unless they were shown live."""
        self.follow(ranks, final=True)
        out = "".join(self._clipped(process.rank, process.stdout) for process in ranks)
        err = "".join(self._clipped(process.rank, process.stderr) for process in ranks)
        for stream in itertools.chain.from_iterable(process.streams for process in ranks):
            stream.recycle()
        return out, err

    def say(self, text: str) -> None:
        """Write to the terminal now. An xdist worker has only its stderr for that."""
        reporter = self._config.pluginmanager.getplugin("terminalreporter")
        with plugins.uncaptured(self._config):
            if hasattr(self._config, "workerinput") or reporter is None:
                print(text, file=sys.stderr, flush=True)
            else:
                reporter.write_line(text)

    def _show_on_terminal(self, process: RankProcess, final: bool) -> None:
        reporter = self._config.pluginmanager.getplugin("terminalreporter")
        text = b"".join(process.terminal.chunks(whole_lines=not final)).decode(errors="replace")
        lines = "\n".join(line for line in text.splitlines() if line.strip())
        if reporter is not None and lines:
            with plugins.uncaptured(self._config):
                reporter.write_line(label_lines(process.rank, lines).rstrip("\n"))

    def _clipped(self, rank: int, stream: Stream) -> str:
        """Return the unread text; if it is too long, its ends and the name of a file."""
        size = stream.unread()
        if size <= REPORT_LIMIT:
            return label_lines(rank, stream.text()) if size else ""
        half = REPORT_LIMIT // 2
        head = tail = b""
        with tempfile.NamedTemporaryFile(
            prefix=f"rank{rank}-output-", suffix=".txt", dir=self._overflow_folder, delete=False
        ) as whole:
            for chunk in stream.chunks():
                whole.write(chunk)
                head, tail = head or chunk[:half], (tail + chunk)[-half:]
        note = f"\n... {size - 2 * half} bytes left out; all of it is in {whole.name}\n"
        return label_lines(
            rank, head.decode(errors="replace") + note + tail.decode(errors="replace")
        )


def _copy(rank: int, stream: Stream, target: TextIO, final: bool) -> None:
    for chunk in stream.chunks(whole_lines=not final):
        target.write(label_lines(rank, chunk.decode(errors="replace")))
        target.flush()
