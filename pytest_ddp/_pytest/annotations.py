"""Marking the faulty line of each finding in a pull request, on GitHub Actions.

A workflow takes that order from a line of the job's output. A finding reaches pytest's report as
text, also from a rank or from an xdist worker, so its code and its line are read from there.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

#: A finding's first line, after what pytest and the plugin put before it. A line of the test's
#: source, or of a plain assert, may end in a list.
_HEADLINE = re.compile(
    r"(?m)^(?!>|E +(?:AssertionError: )?(?:assert |[-+?] ))"
    r"(?:E +)?(?:[\w.]*(?:Error|Failed): )?(\S.*) \[([a-z]+(?:-[a-z]+)*)\]$"
)
_PLACE = re.compile(r"([^\s(),/]+\.py):(\d+)")
#: Their files are not the project's.
_FOREIGN_FOLDERS = ("site-packages", "node_modules", "__pycache__")


def are_wanted() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def command(level: str, title: str, text: str, path: str = "", line: object = "") -> str:
    """Return the workflow command for an annotation. `level` is "error" or "warning"."""
    properties = {"title": title}
    if path:
        root = os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or os.curdir)
        file = os.path.relpath(os.path.realpath(path), root)
        properties = {"file": file, "line": str(line), **properties}
    listed = (f"{name}={_escaped(value, ':,')}" for name, value in properties.items())
    return f"::{level} {','.join(listed)}::{_escaped(text)}"


def disarmed(text: str) -> str:
    """Keep a workflow from taking a line of the job's output for an order."""
    return re.sub(r"(?m)^\s*:(?=:)|##(?=\[)", r"\g<0> ", text) if are_wanted() else text


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda found: f"%{ord(found[0]):02X}", text)


def of_failures(reports: Iterable[object], root: Path) -> Iterator[str]:
    """Yield an annotation for each finding in these reports. One with no line marks its test."""
    commands: list[str] = []
    for report in reports if are_wanted() else ():
        if isinstance(report, pytest.TestReport) and report.failed:
            commands += _of_report(report, root)
    yield from dict.fromkeys(commands)


def _of_report(report: pytest.TestReport, root: Path) -> Iterator[str]:
    test_file, whole = root / report.location[0], report.longreprtext
    parts = _HEADLINE.split(whole)
    for headline, code, rest in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        level = "warning" if headline.startswith("warning: ") else "error"
        places = ((_find(name, test_file, root), line) for name, line in _PLACE.findall(headline))
        of_test = test_file, (report.location[1] or 0) + 1
        path, line = next(((path, line) for path, line in places if path), of_test)
        advice = re.search(r"(?m)^(?:E +)?(Remedy: .*)", rest)
        text = "\n".join(
            [headline.removeprefix(f"{level}: "), *(advice.groups() if advice else ())]
        )
        yield command(level, code, text, str(path), line)


def _find(name: str, test_file: Path, root: Path) -> Path | None:
    """A report has only a file's name. Take the one beside the test, or the project's only one."""
    if (beside := test_file.with_name(name)).is_file():
        return beside
    found = []
    for folder, folders, files in os.walk(root):
        folders[:] = (own for own in folders if own[0] != "." and own not in _FOREIGN_FOLDERS)
        found += [Path(folder, name)] * (name in files)
    return found[0] if len(found) == 1 else None
