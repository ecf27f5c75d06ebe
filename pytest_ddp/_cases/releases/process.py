"""This module runs a command under `supervisor`, with a deadline."""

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
class CommandResult:
    """How a supervised command ended, and what it printed."""

    #: The exit code, or None if the command ran out of time.
    code: int | None
    #: How the command ended, in words such as "exited with code 1".
    ending: str
    #: Its stdout and stderr together.
    output: str


def run(
    command: Sequence[str],
    timeout: float,
    *,
    environ: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    offline: bool = False,
) -> CommandResult:
    """Run a command for at most `timeout` seconds. `offline` asks for a network namespace.

    Nothing that the command starts outlives this call. That holds even if this process is killed,
    because the supervisor then sees its stdin close.
    """
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile("w+") as arguments_file:
        environ = dict(os.environ if environ is None else environ)
        json.dump([command, environ, cwd and str(cwd), offline], arguments_file)
        arguments_file.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-m", supervisor.__name__, str(arguments_file.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[arguments_file.fileno()],
            start_new_session=True,
        )
        code = None
        try:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(timeout)
        finally:
            _stop_supervisor(process)
        log.seek(0)
        ending = f"did not end within {timeout:g} s" if code is None else describe_exit(code)
        return CommandResult(code, ending, log.read().decode(errors="replace"))


def _stop_supervisor(process: "subprocess.Popen[bytes]") -> None:
    """Tell the supervisor to clean up and exit, and kill it if it takes too long."""
    try:
        process.communicate(b"end", _CLEAN_UP_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
