"""Carrying a sandbox over into the programs that its processes start."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any

from pytest_ddp._common import linux
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import file_calls
from pytest_ddp._protocol.encoding import encode
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._sandbox.redirects import Redirects
from pytest_ddp._sandbox.view import is_below

_PACKAGE_FOLDER = str(Path(__file__).parents[2])
#: The same Python, started as a child, enters the sandbox. It then runs what this file hides.
_SITECUSTOMIZE = """
import importlib.machinery, os, runpy, sys

if sys.prefix == {prefix!r}:
    sys.path.insert(0, {package!r})
    from pytest_ddp._sandbox.inside import enter_as_child
    del sys.path[0]
    enter_as_child({sandbox!r})
path = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
if hidden and hidden.origin:
    runpy.run_path(hidden.origin)
"""
_active: list["Children"] = []


def startup_folder(sandbox: Sandbox) -> str:
    """Return the folder that must be on the PYTHONPATH of children."""
    return f"{sandbox.temporary}/startup"


def write_startup_file(sandbox: Sandbox) -> None:
    (folder := Path(startup_folder(sandbox))).mkdir(exist_ok=True)
    text = _SITECUSTOMIZE.format(
        prefix=sys.prefix, package=_PACKAGE_FOLDER, sandbox=encode(sandbox)[0]
    )
    (folder / "sitecustomize.py").write_text(text, encoding="utf-8")


def kernel_writable(sandbox: Sandbox) -> list[str]:
    """Return the folders in which native code may write."""
    return [*sandbox.writable, "/dev", "/proc"]


class Children:
    """Starts each child in the view of its working folder, and with these proxies if any.

    Unless this process `is_confined` by the kernel already, each child is.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        redirects: Redirects,
        proxies: Mapping[str, str],
        *,
        is_confined: bool,
    ) -> None:
        self._sandbox, self._redirects = sandbox, redirects
        self._proxies, self._is_confined = proxies, is_confined

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Do that during the block. Native code in this process gets the proxies too."""
        _wrap_popen()
        _active.append(self)
        names = self._export()
        try:
            with file_calls.redirected({os.system: _system}):
                yield
        finally:
            _active.remove(self)
            for name in names:
                os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)

    def adapt(self, command: Any, arguments: dict[str, Any]) -> Any:
        """Change the keyword arguments of a `Popen`, and return its command."""
        cwd = arguments.get("cwd") or os.curdir
        arguments["cwd"] = self._redirects.folder_on_disk(cwd, for_child=True)
        if isinstance(command, list | tuple):
            command = [*command[:1], *map(self._redirects.argument_on_disk, command[1:])]
        if (environ := arguments.get("env")) is None:
            self._export()
        else:
            arguments["env"] = {**environ, **self._variables(environ)}
        if not self._is_confined:
            arguments["preexec_fn"] = functools.partial(self._confine, arguments.get("preexec_fn"))
        return command

    def _variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        path = [startup_folder(self._sandbox), *environ.get("PYTHONPATH", "").split(os.pathsep)]
        has_own = is_below(environ.get("TMPDIR", "."), self._sandbox.writable)
        return {
            **self._proxies,
            "PYTHONPATH": os.pathsep.join(filter(None, dict.fromkeys(path))),
            "TMPDIR": environ["TMPDIR"] if has_own else self._sandbox.temporary,
        }

    def _export(self) -> list[str]:
        """Set the variables where native code and children see them, and `os.environ` does not."""
        variables = self._variables(os.environ)
        for name, value in variables.items():
            os.putenv(name, value)
        return list(variables)

    def _confine(self, then: Callable[[], object] | None) -> None:
        linux.write_only_below(kernel_writable(self._sandbox))
        if then is not None:
            then()


@functools.cache
def _wrap_popen() -> None:
    """Wrap it for good, since a test's own mock of it may come and go meanwhile."""
    start = Popen.__init__

    @functools.wraps(start)
    def start_inside(self: Any, args: Any, *others: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        start(self, _active[-1].adapt(args, kwargs) if _active else args, *others, **kwargs)

    Popen.__init__ = start_inside  # type: ignore[method-assign]


def _system(original: object, command: Any) -> int:
    """Do what `os.system` does, by way of `Popen`."""
    code = Popen(command, shell=True, close_fds=False).wait()
    return code << 8 if code >= 0 else -code
