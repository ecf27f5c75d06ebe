"""Running a command under `supervisor`, with a deadline."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_ddp._cases.releases import supervisor
from pytest_ddp._common.text import describe_exit

_CLEAN_UP_TIMEOUT = 30.0


class ReleaseError(Exception):
    """The case could not be run on a release."""


@dataclass(frozen=True)
class Ended:
    #: None if it ran out of time.
    code: int | None
    how: str
    output: str


def run(
    command: Sequence[str],
    timeout: float,
    *,
    environ: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    offline: bool = False,
) -> Ended:
    """Nothing that the command starts outlives this call, or this process."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile("w+") as orders:
        environ = dict(os.environ if environ is None else environ)
        json.dump([command, environ, cwd and str(cwd), offline], orders)
        orders.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-m", supervisor.__name__, str(orders.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[orders.fileno()],
            start_new_session=True,
        )
        code = None
        try:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(timeout)
        finally:
            _dismiss(process)
        log.seek(0)
        how = f"did not end within {timeout:g} s" if code is None else describe_exit(code)
        return Ended(code, how, log.read().decode(errors="replace"))


def _dismiss(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.communicate(b"end", _CLEAN_UP_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
