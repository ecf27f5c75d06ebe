"""The files that `pytest-ddp audit` is asked to write. None replaces one of the user's."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from pytest_ddp._cli import page
from pytest_ddp._cli.launchers import WrongCall
from pytest_ddp._cli.session import Request
from pytest_ddp._pytest.commands import Job
from pytest_ddp.checks.auditing.report import CHECKS, AuditReport

_TEST_BEGINS = '"""Makes the checks of `pytest-ddp audit` on each run of pytest."""'
#: By its option, how each of our files begins.
_BEGINNINGS = {
    "--json": '{\n  "version": 1,\n  "checks"',
    "--html": page.BEGINS,
    "--write-test": _TEST_BEGINS,
}


class ResultFiles:
    """Making it refuses a path that could not be written, so that no audit is made in vain."""

    def __init__(self, as_json: str | None, html: str | None, test: str | None) -> None:
        self._json, self._html, self._test = as_json, html, test
        given = zip(_BEGINNINGS, (None if as_json == "-" else as_json, html, test), strict=True)
        paths = {option: Path(path) for option, path in given if path is not None}
        if len({path.resolve() for path in paths.values()}) < len(paths):
            raise WrongCall(f"{' and '.join(paths)} name one file; give each its own")
        for option, path in paths.items():
            _require_writable(option, path)

    def write(self, report: AuditReport, request: Request) -> Iterator[str]:
        """Write them, and yield a line on each."""
        text = json.dumps(report.as_json(), indent=2) + "\n"
        if self._json == "-":
            print(text, end="")
        elif self._json:
            yield _write(Path(self._json), text)
        assert not callable(request.job.command)
        if self._html:
            title = shlex.join(map(str, request.job.command))
            yield _write(Path(self._html), page.render(report, title))
        if self._test:
            path, text = Path(self._test), _as_a_test(request, Path(self._test).absolute().parent)
            if path.is_file() and path.read_bytes() not in (b"", text.encode()):
                yield f"Left {path} as it is, since it may have been edited; remove it first."
            else:
                yield _write(path, text)


def _require_writable(option: str, path: Path) -> None:
    nearest = next(own for own in (path, *path.absolute().parents) if own.exists())
    if (nearest == path) == nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise WrongCall(f"{option} cannot write the file {str(path)!r}; give another path")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(len(beginning := _BEGINNINGS[option].encode()))
        if start not in (b"", beginning):
            raise WrongCall(
                f"{option} would replace {str(path)!r}, which the audit has not written; give "
                "another path, or remove that file"
            )


def _write(path: Path, text: str) -> str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise WrongCall(f"{path} could not be written: {error}") from None
    return f"Wrote {path}."


def _as_a_test(request: Request, folder: Path) -> str:
    """Return a test file for `folder`, which works from any working folder and in any checkout."""
    job, options = request.job, request.options
    assert not callable(job.command)
    cwd = os.path.relpath(os.path.realpath(job.cwd or os.curdir), os.path.realpath(folder))
    given = {own.name: getattr(job, own.name) for own in fields(Job) if own.kw_only}
    arguments = [
        f"{name}={_literal(value)}" for name, value in given.items() if value and name != "cwd"
    ]
    here = "Path(__file__).resolve().parent" + (f" / {_literal(cwd)}" if cwd != "." else "")
    chosen = {
        "only": options.are_named and options.checks,
        "skip": not options.are_named and [name for name in CHECKS if name not in options.checks],
        "strict": options.strict,
        "rtol": options.rtol,
        "ignore": options.ignore,
    }
    more = "".join(f", {name}={_literal(value)}" for name, value in chosen.items() if value)
    script = str(job.command[job.command[0] == "-m"]).removesuffix(".py")
    lines = [
        _TEST_BEGINS,
        "\nfrom pathlib import Path\n\nimport pytest\n",
        "from pytest_ddp import Job\nfrom pytest_ddp.checks import audit",
        *["from pytest_ddp.strategies import RankEnvironment"] * ("env" in request.marker),
        "\nJOB = Job(",
        *(f"    {text}," for text in (_literal(job.command), f"cwd={here}", *arguments)),
        ")\n\n",
        f"@pytest.mark.ddp({', '.join(f'{k}={_literal(v)}' for k, v in request.marker.items())})",
        f"def test_{re.sub('[^0-9A-Za-z]', '_', Path(script).name)}(ddp_group):",
        f"    audit(ddp_group, JOB{more})\n",
    ]
    return "\n".join(lines)


def _literal(value: object) -> str:
    """Write a value as Python, with the double quotes that formatters want."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_literal(k)}: {_literal(v)}' for k, v in value.items())}}}"
    text = repr(value)
    is_simple = isinstance(value, str) and not set("\"'") & set(value)
    return f'"{text[1:-1]}"' if is_simple else text
