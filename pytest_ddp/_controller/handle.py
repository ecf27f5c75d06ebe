"""The value of the `ddp_group` fixture."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pytest_ddp._common.unpatched import os
from pytest_ddp._controller.driver import Driver
from pytest_ddp._controller.scripts import ScriptResult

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
        arguments = self._arguments | marker_arguments
        self._driver.settings(arguments)
        return GroupHandle(self._driver, arguments)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `fn` on every rank, and return the results in rank order.

        Raises `RankError` if a rank raises, exits or runs out of time.
        """
        __tracebackhide__ = True
        return self._driver.run(self._driver.settings(self._arguments), (fn, args, kwargs))

    def run_script(self, path: str | os.PathLike[str], /, *args: object) -> list[ScriptResult]:
        """Run a Python script once per rank, as torchrun would, and return how each ended.

        Raises `RankError` only if the script runs out of time.
        """
        __tracebackhide__ = True
        if not os.path.isfile(path):
            raise FileNotFoundError(
                f"ddp_group.run_script found no script at {os.fspath(path)!r}; "
                f"a relative path starts from {os.getcwd()!r}"
            )
        argv = [os.path.abspath(path), *map(str, args)]
        return self._driver.run_script(self._driver.settings(self._arguments), argv)
