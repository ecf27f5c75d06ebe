"""The value of the `ddp_group` fixture."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, TypeVar

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.unpatched import os
from pytest_ddp._config.settings import Settings, merged
from pytest_ddp._explore.calls import explore_call
from pytest_ddp._pytest import commands, jobs
from pytest_ddp._pytest.check_log import CheckLog
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._run.script_spec import ScriptResult
from pytest_ddp.trace import Trace

T = TypeVar("T")


class GroupHandle:
    """Drives ranks from an ordinary test. Within a test, calls share their processes."""

    def __init__(self, driver: Driver, arguments: Mapping[str, Any] | None = None) -> None:
        self._driver = driver
        self._arguments = dict(arguments or {})

    def __repr__(self) -> str:
        return f"<ddp_group{''.join(f' {k}={v!r}' for k, v in self._arguments.items())}>"

    @property
    def world_size(self) -> int:
        """The number of ranks that `run` and `run_script` use."""
        return self._driver.settings(self._arguments).world_size

    def using(self, **marker_arguments: Any) -> "GroupHandle":
        """Return a handle with other settings. It takes the arguments of the `ddp` marker."""
        __tracebackhide__ = True
        arguments = merged(self._arguments, marker_arguments)
        CheckLog.of(self._driver.item).expect(self._driver.settings(arguments))
        return GroupHandle(self._driver, arguments)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `fn` on every rank, and return the results in rank order.

        Raises `RankError` if a rank raises, exits or runs out of time.
        """
        __tracebackhide__ = True
        driver = self._driver
        make_call = partial(driver.run, call=(fn, args, kwargs))
        return explore_call(driver, driver.settings(self._arguments), make_call)

    def run_script(
        self,
        path: str | PathLike[str],
        /,
        *args: object,
        check: bool = True,
        environ: Mapping[str, object] | None = None,
        cwd: str | PathLike[str] | None = None,
        own_ranks: bool = False,
        max_restarts: int = 0,
    ) -> list[ScriptResult]:
        """Run a Python script once per rank, as torchrun would, and return how each ended.

        `path` may be "-m", with a module as the first argument. `environ` adds variables, and `cwd`
        is the script's working folder, from which a relative path starts. Raises `RankError` for a
        diagnosis, a failed check or a timeout; and, unless `check=False`, if the script fails.

        With `own_ranks` the script is started once, and followed into the ranks that it starts.
        With `max_restarts`, a rank's death starts all ranks again, up to that many times.
        """
        __tracebackhide__ = True
        driver, path = self._driver, os.fspath(path)
        job = commands.Job([path, *args], cwd=cwd, environ=environ, own_ranks=own_ranks)
        require_count("max_restarts", max_restarts, least=0)
        script = commands.named_script("ddp_group.run_script", job)
        script = replace(script, max_restarts=max_restarts)
        make_call = partial(driver.run_script, script=script, check=check)
        return explore_call(driver, driver.settings(self._arguments), make_call)

    def record(self, job: jobs.AnyJob, /) -> Trace:
        """Run a job once, on new processes and in a sandbox, and return what its ranks did.

        `job` is a `Job`, or its command alone. Raises `RankError` if the job fails.
        """
        __tracebackhide__ = True
        return jobs.record(self._driver, self._driver.settings(self._arguments), job)


def driver_and_settings(check: str, handle: object) -> tuple[Driver, Settings]:
    """Open a handle up, for a check that makes many runs of a job."""
    __tracebackhide__ = True
    if not isinstance(handle, GroupHandle):
        raise TypeError(f"{check} takes the ddp_group fixture first, got {handle!r}")
    return handle._driver, handle._driver.settings(handle._arguments)
