"""Running a user's whole training job on new processes, and observing it."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from pytest_ddp._common.errors import is_peer_loss
from pytest_ddp._compat.torch import unpickling
from pytest_ddp._config.settings import Settings
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._pytest import reports, sandboxes
from pytest_ddp._pytest.driver import FunctionCall
from pytest_ddp._pytest.handle import GroupHandle, driver_and_settings, named_script
from pytest_ddp._rules.explanation import OPT_OUT
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import RequestResult
from pytest_ddp._state import shards
from pytest_ddp.trace.events import OptimizerStepped

#: A function that each rank calls with the folder, or a script and its arguments.
Job = Callable[[Path], object] | Sequence[object]
#: In a script's arguments, it stands for the job's folder.
FOLDER = "{folder}"


@dataclass(frozen=True)
class JobRun:
    """One run of a job, however it has ended."""

    result: RequestResult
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
    """Runs one job for a check, with the settings of a `ddp_group`.

    All that the runs write is below `home`: the job's folder, and their view of all other files.
    So a run finds what the one before has left, until `clear` is called.
    """

    def __init__(self, check: str, group: GroupHandle, job: Job, home: Path) -> None:
        __tracebackhide__ = True
        self._driver, settings = driver_and_settings(group)
        if settings.inject:
            raise ValueError(f"{check} takes no faults, got inject=; leave that out")
        self._settings = replace(settings, explore=False)
        self._function, self._home, self.folder = job if callable(job) else None, home, home / "job"
        self._refused: set[str] = set()
        if not callable(job):
            path, *arguments = _script_arguments(check, job, self.folder)
            self._script = named_script(path, arguments, {}, None)

    def clear(self) -> None:
        """Let the next run be the job's first, with an empty folder."""
        __tracebackhide__ = True
        sandboxes.remove_folder(self._home)
        with sandboxes.naming_full_disk(self._home):
            self.folder.mkdir(parents=True)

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
        config, returned = self._driver.item.config, list[Any]()
        view, scratch = self._home / "sandbox", self._home.parent
        with sandboxes.open_sandbox(config, self._settings, view, shared=[scratch]) as sandbox:
            settings = replace(
                self._settings,
                world_size=world_size,
                extra_seconds=extra_seconds,
                training_plan=training_plan,
                sandbox=sandbox,
            )
            with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
                result = self._launch(settings, steering, may_stop)
            self._explain_sandbox(sandbox, result, output.getvalue())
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

    def _launch(
        self, settings: Settings, steering: Steering | None, may_stop: bool
    ) -> RequestResult:
        __tracebackhide__ = True
        if self._function is None:
            return self._driver.launch_script(settings, self._script, steering)[1]
        call: FunctionCall = _call_job, (self._function, self.folder, may_stop), {}
        try:
            return self._driver.call_function(settings, call, steering)
        finally:
            self._driver.discard_ranks(settings)

    def _explain_sandbox(self, sandbox: Sandbox, result: RequestResult, output: str) -> None:
        """Add what the sandbox has refused to a failed run's report, and else remark on it once."""
        __tracebackhide__ = True
        causes = [cause.outcome for cause in result.verdict.causes]
        failure = "\n".join(f"{one.summary}\n{one.details}\n{output}" for one in causes)
        sandboxes.require_room(sandbox, failure)
        refused = sandboxes.refusals(sandbox)
        if not causes:
            sandboxes.remark_on([one for one in refused if one not in self._refused])
            self._refused.update(refused)
        elif text := sandboxes.explain_refusals(refused, failure):
            result.verdict.notes.append(f"\n{text}")


def require_group(check: str, ddp_group: object) -> None:
    __tracebackhide__ = True
    if not isinstance(ddp_group, GroupHandle):
        raise TypeError(f"{check} takes the ddp_group fixture first, got {ddp_group!r}")


@contextmanager
def scratch_folder(group: GroupHandle) -> Iterator[Path]:
    """Give a check a folder below pytest's temporary one, and remove it afterwards."""
    __tracebackhide__ = True
    folder = sandboxes.new_folder_name(driver_and_settings(group)[0].item.config, "job")
    try:
        with sandboxes.naming_full_disk(folder):
            folder.mkdir(0o700)
            yield folder
    finally:
        sandboxes.remove_folder(folder)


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
