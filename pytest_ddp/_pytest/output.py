"""What the terminal and the report show while ranks run: their output, and a test's progress."""

import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pytest

from pytest_ddp._common.text import label_lines
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import plugins
from pytest_ddp._config.keys import IS_REPEAT
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.channel import Stream

#: The most bytes of one rank's stream that one phase of a report holds.
REPORT_LIMIT = 1 << 20
#: The seconds of silence after which a line is shown.
INTERVAL = 10.0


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
        """Return the stdout and stderr of a request that has ended, unless they were shown live."""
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


class Progress:
    """Shows now and then how far a test has got."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._shown_at = time.monotonic()

    def begin_run(self, text: str, extra_seconds: float = 0.0) -> None:
        """Start pytest-timeout's clock anew, since the test's limit holds for each run."""
        plugins.restart_timeout(
            self._item, extra_seconds, in_body=IS_REPEAT not in self._item.stash
        )
        config = self._item.config
        if time.monotonic() - self._shown_at < INTERVAL:
            return
        self._shown_at = time.monotonic()
        with plugins.uncaptured(config):
            line = f"ddp: {self._item.name}: {text}"
            reporter = config.pluginmanager.getplugin("terminalreporter")
            if reporter is None or hasattr(config, "workerinput"):  # A worker has only stderr.
                print(line, file=sys.stderr, flush=True)
            else:
                reporter.write(f"\n{line} ", flush=True)
