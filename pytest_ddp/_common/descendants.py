"""Having each Python that this process starts call functions of ours, before any code of its own.

That is how a child enters its parent's sandbox, gets its virtual GPUs, and is followed as a rank.
The route is a `sitecustomize` on PYTHONPATH. Children see the variables, and `os.environ` does not.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from json import dumps
from pathlib import Path
from subprocess import Popen
from typing import Any

from pytest_ddp._common.environment import VIRTUAL_GPUS
from pytest_ddp._common.modules import after_import
from pytest_ddp._common.unpatched import os

_FOLDER = str(Path(__file__).with_name("startup"))
_CALLS_VARIABLE = "PYTEST_DDP_STARTUP"
#: By "module:function", the arguments of each call.
_calls: dict[str, tuple[str, ...]] = {}
_thread = threading.local()

#: Each changes the keyword arguments of a `Popen`, and returns its command. Only the last is used.
adapters: list[Callable[[Any, dict[str, Any]], Any]] = []


def carry(function: Callable[..., object], *arguments: str) -> None:
    """From now on, have children make this call. To reach their children, it must `carry` again."""
    _wrap_starts()
    _calls[_name_of(function)] = arguments
    _export()


def drop(function: Callable[..., object]) -> None:
    """Undo `carry`."""
    if _calls.pop(_name_of(function), None) is not None:
        _export()


@contextmanager
def left_alone() -> Iterator[None]:
    """Carry nothing into a child that this thread starts with an `env=` during the block."""
    _thread.is_left_alone = True
    try:
        yield
    finally:
        _thread.is_left_alone = False


def _name_of(function: Callable[..., object]) -> str:
    return f"{function.__module__}:{function.__name__}"


def _variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return what a child with these variables needs besides."""
    if not _calls:
        return {}
    path = filter(None, dict.fromkeys([_FOLDER, *environ.get("PYTHONPATH", "").split(os.pathsep)]))
    variables = {"PYTHONPATH": os.pathsep.join(path), _CALLS_VARIABLE: dumps([sys.prefix, _calls])}
    if count := environ.get(VIRTUAL_GPUS, os.environ.get(VIRTUAL_GPUS)):
        variables[VIRTUAL_GPUS] = count  # No `env=` takes a machine's GPUs away.
    return variables


def _export() -> None:
    variables = _variables(os.environ)
    for name in ("PYTHONPATH", _CALLS_VARIABLE):
        value = variables.get(name, os.environ.get(name))
        os.unsetenv(name) if value is None else os.putenv(name, value)


@functools.cache
def _wrap_starts() -> None:
    """Wrap them for good, since a test's own mock of one may come and go meanwhile."""
    start = Popen.__init__

    @functools.wraps(start)
    def start_with_calls(self: Any, args: Any, *others: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        args = adapters[-1](args, kwargs) if adapters else args
        if (environ := kwargs.get("env")) is None:
            _export()  # The code may have set PYTHONPATH since.
        elif _calls and not getattr(_thread, "is_left_alone", False):
            kwargs["env"] = {**environ, **_variables(environ)}
        start(self, args, *others, **kwargs)

    Popen.__init__ = start_with_calls  # type: ignore[method-assign]
    after_import("multiprocessing.util", _wrap_spawn)


def _wrap_spawn() -> None:
    util: Any = sys.modules["multiprocessing.util"]
    spawn = util.spawnv_passfds

    def spawn_with_calls(*args: Any) -> Any:
        _export()
        return spawn(*args)

    util.spawnv_passfds = spawn_with_calls
