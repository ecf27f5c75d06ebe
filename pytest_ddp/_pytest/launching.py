"""Running a test's script in the way that its arguments ask for, and showing what it prints."""

import sys
from collections.abc import Sequence

import pytest

from pytest_ddp._common.text import label_lines
from pytest_ddp._common.unpatched import os
from pytest_ddp._pytest.output import REPORT_LIMIT
from pytest_ddp._run import own_ranks, restarts, scripts
from pytest_ddp._run.script_spec import RunSpec, Script, ScriptResult
from pytest_ddp._run.supervisor import RequestResult

#: For each of a test's scripts, the most restarts that it has needed outside a repeat.
_RESTARTS_NEEDED = pytest.StashKey[dict[object, int]]()


def launch(
    item: pytest.Item, script: Script, spec: RunSpec
) -> tuple[list[ScriptResult], RequestResult]:
    """Return how each process has ended, and what that comes to."""
    __tracebackhide__ = True
    if script.max_restarts:
        processes, result = _with_restarts(item, script, spec)
    else:
        processes, result = (own_ranks if script.own_ranks else scripts).run(script, spec)
    _show_output(processes)
    return processes, result


def _with_restarts(
    item: pytest.Item, script: Script, spec: RunSpec
) -> tuple[list[ScriptResult], RequestResult]:
    __tracebackhide__ = True
    if script.own_ranks or not scripts.has_torchrun(spec):
        other = "own_ranks=True" if script.own_ranks else f"env={spec.settings.env!r}"
        raise ValueError(
            f"max_restarts imitates torchrun, which does not start a script with {other}; "
            "leave one of the two out"
        )
    # A repeat of the test may have its script in another folder.
    key = os.path.basename(script.argv[0]), script.max_restarts, spec.settings.inject
    needed = item.stash.setdefault(_RESTARTS_NEEDED, {})
    # In a repeat under another order of the ranks, one more restart would hide a race.
    limit = needed.get(key, script.max_restarts) if spec.settings.sandbox else script.max_restarts
    processes, result = restarts.run(script, spec, limit, _show_restart)
    if not spec.settings.sandbox:
        needed[key] = max(needed.get(key, 0), processes[0].restarts)
    return processes, result


def _show_restart(processes: Sequence[ScriptResult], reason: str) -> None:
    _show_output(processes)
    for stream in (sys.stdout, sys.stderr):
        stream.write(f"ddp: {reason}\n")


def _show_output(processes: Sequence[ScriptResult]) -> None:
    for process in processes:
        sys.stdout.write(label_lines(process.rank, process.stdout[-REPORT_LIMIT:]))
        sys.stderr.write(label_lines(process.rank, process.stderr[-REPORT_LIMIT:]))
