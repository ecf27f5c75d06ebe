"""Adding the timeline to the report of a test that has failed."""

import re
import zlib
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_ddp._common.text import first_line
from pytest_ddp._common.unpatched import mocks_lifted
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import IS_REPEAT, OPTIONS, RECORDING
from pytest_ddp._rules.recording import Recording
from pytest_ddp._timeline.drawing import last_events, render_page
from pytest_ddp._timeline.lanes import lanes_of
from pytest_ddp._timeline.rows import rows_of

_LONGEST_NAME = 120
_NOT_RECORDED = "No events were recorded, since check_collectives is off."


class Timelines:
    """The plugin. It must be registered after the explorer, whose reports it adds to."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        recording = item.stash.get(RECORDING, None)
        if recording is None or IS_REPEAT in item.stash:
            return report
        del item.stash[RECORDING]
        folder = item.config.stash[OPTIONS].timeline
        path = Path(folder, _file_name(item.nodeid, report.when)) if folder else None
        if report.failed:
            with mocks_lifted():
                _add_timeline(report, recording, path)
        elif path is not None:
            with suppress(OSError):  # An earlier run's page would tell of a failure that is gone.
                _remove_page(path)
        return report


def _add_timeline(report: pytest.TestReport, recording: Recording, path: Path | None) -> None:
    lanes = lanes_of(recording)
    dropped = sum(calls.total() for calls in recording.log.dropped)
    rows = rows_of(lanes, are_whole=not dropped)
    lines = [last_events(rows)] if any(len(items) > 1 for items in lanes.values()) else []
    if path is not None:
        crash = getattr(report.longrepr, "reprcrash", None)
        headline = first_line(crash.message if crash else report.longreprtext)
        if not recording.log.events:
            lines.append(_NOT_RECORDED)
            headline += f" ({_NOT_RECORDED})"
        content = render_page(report.nodeid, headline, report.longreprtext, rows, dropped)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_page(path)
            with path.open("x", encoding="utf-8") as file:
                file.write(content)
            lines.append(f"Timeline: {path}")
        except OSError as error:
            lines.append(f"The timeline could not be written: {error}")
    if lines:
        compat.add_to_failure(report, "the ranks' last events", _encodable("\n".join(lines)))


def _remove_page(path: Path) -> None:
    """Remove an earlier run's page, but no link and no other file that has its name."""
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            start = file.read(1024)
        if not start or b"<title>Timeline</title>" in start:  # A full disk leaves an empty one.
            path.unlink()


def _encodable(words: str) -> str:
    """A file's name may hold bytes that are no UTF-8."""
    return words.encode(errors="backslashreplace").decode()


def _file_name(nodeid: str, when: str | None) -> str:
    """A checksum keeps tests apart whose ids differ only in what a file's name cannot hold."""
    plain = re.sub(r"[^A-Za-z0-9_.]+", "-", nodeid)[-_LONGEST_NAME:].strip("-.")
    phase = "" if when == "call" else f"-{when}"
    return f"{plain}{phase}-{zlib.crc32(nodeid.encode(errors='replace')):08x}.html"
