"""Running a user's whole training job on new processes, and observing it."""

import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from pytest_ddp._analyze.explanation import OPT_OUT
from pytest_ddp._common.errors import is_peer_loss
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat.torch import unpickling
from pytest_ddp._controller import reports
from pytest_ddp._controller.driver import FunctionCall
from pytest_ddp._controller.group import StepResult
from pytest_ddp._controller.handle import GroupHandle, driver_and_settings, named_script
from pytest_ddp._controller.steering import Steering
from pytest_ddp._observe.events import OptimizerStepped
from pytest_ddp._protocol.watch import Watch
from pytest_ddp.checks.support import shards

#: A function that each rank calls with the folder, or a script and its arguments.
Job = Callable[[Path], object] | Sequence[object]
#: In a script's arguments, it stands for the job's folder.
FOLDER = "{folder}"


@dataclass(frozen=True)
class JobRun:
    """One run of a job, however it has ended."""

    result: StepResult
    steering: Steering
    #: What each rank's function has returned; empty for a script, and for a run that has failed.
    returned: list[Any]
    #: The ranks that have lost the connection to another.
    cut_off: list[int]
    #: What the ranks have printed.
    output: str

    @property
    def has_finished(self) -> bool:
        return self.result.verdict.status == "passed"

    @property
    def steps_by_rank(self) -> dict[int, int]:
        """How many optimizer steps each rank has ended, if it has any."""
        events = self.steering.events()
        return {rank: one.number for rank, one in events if isinstance(one, OptimizerStepped)}

    @property
    def steps(self) -> int:
        return max(self.steps_by_rank.values(), default=0)

    def describe_failure(self, root: Path) -> str:
        """Return the run's report, less the advice to turn off the observer that a check needs."""
        report = "".join(map(str, reports.describe(self.result.verdict, root)))
        return report.replace(f"\n{OPT_OUT}", "").rstrip()


@dataclass(frozen=True)
class _Stopped:
    """Stands for the result of a function that has raised, as one may after SIGTERM."""

    lost_peer: bool


class JobRunner:
    """Runs one job for a check, with the settings of a `ddp_group`."""

    def __init__(self, check: str, group: GroupHandle, job: Job, folder: Path) -> None:
        __tracebackhide__ = True
        self._driver, settings = driver_and_settings(group)
        if settings.inject:
            raise ValueError(f"{check} takes no faults, got inject=; leave that out")
        self._settings = replace(settings, new_ranks=True, explore=False)
        self._function, self._folder = job if callable(job) else None, folder
        if not callable(job):
            path, *arguments = _script_arguments(check, job, folder)
            self._script = named_script(path, arguments, {}, None)

    def run(
        self,
        steering: Steering | None,
        world_size: int,
        *,
        may_stop: bool = False,
        extra_seconds: float = 0.0,
        training_plan: str = "",
    ) -> JobRun:
        """Run the job. With `may_stop`, a function may raise, and the other ranks go on."""
        __tracebackhide__ = True
        settings = replace(
            self._settings,
            world_size=world_size,
            extra_seconds=extra_seconds,
            training_plan=training_plan,
        )
        returned: list[Any] = []
        with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
            if self._function is None:
                _, result = self._driver.launch_script(settings, self._script, steering)
            else:
                call: FunctionCall = _call_job, (self._function, self._folder, may_stop), {}
                result = self._driver.call_function(settings, call, steering)
                self._driver.discard_ranks(settings)
        if result.verdict.status in ("skipped", "xfailed"):
            reports.raise_for(result.verdict)
        if self._function is not None and result.verdict.status == "passed":
            returned = shards.joined(
                [unpickling.loads(outcome.payload, "cpu") for outcome in result.outcomes]
            )
        cut_off = [outcome.rank for outcome in result.outcomes if outcome.peer_lost]
        cut_off += [
            n for n, one in enumerate(returned) if isinstance(one, _Stopped) and one.lost_peer
        ]
        return JobRun(result, steering or Steering(Watch()), returned, cut_off, output.getvalue())


def require_group(check: str, ddp_group: object) -> None:
    __tracebackhide__ = True
    if not isinstance(ddp_group, GroupHandle):
        raise TypeError(f"{check} takes the ddp_group fixture first, got {ddp_group!r}")


@contextmanager
def scratch_folder(group: GroupHandle) -> Iterator[Path]:
    """Give a check a folder below pytest's temporary one, and remove it afterwards."""
    parent = compat.basetemp(driver_and_settings(group)[0].item.config)
    with tempfile.TemporaryDirectory(prefix="ddp-job-", dir=parent) as name:
        yield Path(name).resolve()


def _call_job(function: Callable[[Path], object], folder: Path, may_stop: bool) -> object:
    """In a rank, call the job. An exit with code 0 is as good as a return."""
    __tracebackhide__ = True
    try:
        return shards.detached(function(folder))
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        if may_stop:
            return _Stopped(is_peer_loss(error))
        if isinstance(error, SystemExit) and not error.code:
            return None
        raise


def _script_arguments(check: str, job: object, folder: Path) -> list[str]:
    __tracebackhide__ = True
    if isinstance(job, str | bytes | PathLike) or not isinstance(job, Sequence) or not job:
        raise TypeError(
            f"{check} takes a function of a folder, or a list with a script and its arguments, "
            f"got {job!r}; write, for example, ['train.py', '--out', '{FOLDER}']"
        )
    return [str(argument).replace(FOLDER, str(folder)) for argument in job]
