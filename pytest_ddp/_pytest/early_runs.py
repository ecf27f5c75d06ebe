"""Making a check's next runs ahead of their turn, side by side, where the machine has room.

The check still takes the runs one by one and in its own order, so its report is the same. A run
that has failed beside others is dropped, and made again alone: it may only have met a port in use.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import psutil

from pytest_ddp._common import disks, turns
from pytest_ddp._common.unpatched import mocks_lifted, os
from pytest_ddp._pytest import sandboxes
from pytest_ddp._pytest.jobs import JobRun, JobRunner, ReadyJob
from pytest_ddp._run.script_spec import Script

K = TypeVar("K", bound=Hashable)
#: A check learns from each run, so with more than this many too much is made in vain.
_MOST_AT_ONCE = 8


def how_many_fit(cores: int, free_bytes: int, ranks: int, bytes_of_a_run: int) -> int:
    """Give each rank a core, and leave half of the free memory alone."""
    return max(1, min(_MOST_AT_ONCE, cores // ranks, free_bytes // (2 * bytes_of_a_run)))


class EarlyRuns(Generic[K]):
    """The runs of one job that have been made and not yet taken, each in a home of its own."""

    def __init__(self, runner: JobRunner, job: ReadyJob) -> None:
        self._runner, self._job = runner, job
        self._made: dict[K, tuple[Path, JobRun] | None] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._made

    @property
    def room(self) -> int:
        """How many runs can go at once. A script's can, if nothing ties it to one home or GPU."""
        runner, job, settings = self._runner, self._job, self._runner.settings
        is_free = isinstance(job.target, Script) and str(runner.folder) not in repr(job)
        if not is_free or settings.sandbox or not settings.shared_disk or runner.has_real_gpus:
            return 1
        if settings.parallel_runs or not runner.peak_bytes:
            return settings.parallel_runs or 1
        process = psutil.Process()
        cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
        sessions = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
        free = psutil.virtual_memory().available // sessions
        return how_many_fit((cores or 1) // sessions, free, settings.world_size, runner.peak_bytes)

    def make(self, runs: Mapping[K, tuple[Path | None, Callable[[JobRunner], JobRun]]]) -> None:
        """Each has the home that it starts from, if any, and the call that makes it."""
        __tracebackhide__ = True
        runners = {key: self._runner.with_own_home() for key in runs}
        for key, (start, _) in runs.items():
            if start is None:
                runners[key].clear()
            else:
                disks.copy_tree(start, runners[key].home)
        with mocks_lifted():
            made = turns.side_by_side([partial(runs[key][1], runners[key]) for key in runs])
        for (key, runner), run in zip(runners.items(), made, strict=True):
            self._made[key] = (runner.home, run) if run and run.has_finished else None
            if self._made[key] is None:
                sandboxes.remove_folder(runner.home)

    def take(self, key: K) -> JobRun | None:
        """Return the run if it has been made and has ended well, and give the runner its files."""
        if (made := self._made.pop(key, None)) is None:
            return None
        sandboxes.remove_folder(self._runner.home)
        made[0].rename(self._runner.home)
        return made[1]

    def drop(self) -> None:
        for home, _ in filter(None, self._made.values()):
            sandboxes.remove_folder(home)
        self._made.clear()
