"""Judging a job's saves by the files that its runs have written and read."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_ddp._rules.races import changes_files
from pytest_ddp.checks.support.jobs import JobRun
from pytest_ddp.trace.events import FileAccessed, OptimizerStepped

#: Parts of the names of logs that are not text.
_BINARY_LOGS = ("tfevents", ".wandb")


def accesses_with_steps(run: JobRun) -> Iterator[tuple[int, FileAccessed, int]]:
    """Yield each access between its rank and the number of steps that the rank had ended."""
    steps: dict[int, int] = {}
    for rank, event in run.steering.events():
        if isinstance(event, OptimizerStepped):
            steps[rank] = event.number
        elif isinstance(event, FileAccessed):
            yield rank, event, steps.get(rank, 0)


def emergency_changes(signalled: JobRun, whole: JobRun) -> list[tuple[int, FileAccessed]]:
    """Return the changes that a run made after SIGTERM, from lines that a whole run never uses."""
    usual = {access.site for _, access in whole.steering.accesses()}
    accesses = signalled.steering.accesses()
    return [(rank, one) for rank, one in accesses if changes_files(one) and one.site not in usual]


def files_read(run: JobRun) -> set[str]:
    return {one.path for _, one in run.steering.accesses() if one.kind == "read" and one.existed}


def may_hold_weights(path: str) -> bool:
    """Say whether this file is there, and is neither text nor a known kind of log."""
    if not Path(path).is_file() or any(part in Path(path).name for part in _BINARY_LOGS):
        return False
    with open(path, "rb") as file:
        return b"\0" in file.read(4096)


def newer_checkpoint(whole: JobRun, resumed: JobRun) -> tuple[str, str] | None:
    """Find a file that a run has resumed from, and a later one of its series that it passed over.

    The run must have started on the whole run's last folder, in which every save is complete.
    """
    changes = ((one, step) for _, one, step in accesses_with_steps(whole) if changes_files(one))
    written = {one.path: step for one, step in changes if one.kind != "delete"}
    read = files_read(resumed)
    for old in sorted(read & written.keys()):
        series = [path for path in written if _without_numbers(path) == _without_numbers(old)]
        newest = max(series, key=written.__getitem__)
        is_redone = resumed.steps >= whole.steps - written[old] > whole.steps - written[newest]
        if is_redone and newest not in read and may_hold_weights(newest):
            return old, newest
    return None


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "#", path)
