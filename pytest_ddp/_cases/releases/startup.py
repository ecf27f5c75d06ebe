"""Every Python process on an old release runs this first, to guard sockets and install shims.

A copy of this file is the sandbox's `sitecustomize`, so it must import the standard library only.
"""

import __future__

import contextlib
import json
import os
import site
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

#: This file, beside the copy, lists the installed folders and the shims.
PLAN_FILE = "plan.json"
#: The guard appends each host that it refuses to this file, also beside the copy.
REFUSED_FILE = "refused.txt"
#: The name of the copy of `socket_guard` that is beside it too.
GUARD_MODULE = "pytest_ddp_socket_guard"


def guard_sockets(log: str) -> None:
    """Make Python's sockets refuse every host but loopback, and list those hosts in `log`."""

    def objection(host: str, is_look_up: bool) -> str:
        with contextlib.suppress(OSError), open(log, "a") as file:
            file.write(f"{host!r}\n")
        return f"pytest-ddp lets an old release reach loopback only, not {host!r}"

    import_module(GUARD_MODULE).guard_sockets(objection)


class _ShimFinder:
    """An import hook that hands each named module to its shim, once the module has run."""

    def __init__(self, sources: dict[str, dict[str, str]]) -> None:
        self._sources = sources
        #: The modules being looked up now. `importlib.util.find_spec` calls this finder again.
        self._finding: set[str] = set()

    def install(self) -> None:
        """Put this hook first on `sys.meta_path`, and shim the modules that are loaded already."""
        loaded = [name for name in self._sources if name in sys.modules]
        sys.meta_path.insert(0, self)
        for name in loaded:
            self.apply(name)

    def apply(self, name: str) -> None:
        """Compile the shim of a module that has been imported, and call it with the module."""
        source, scope = self._sources[name], dict[str, Any]()
        # The imports of the shim's file are absent, so annotations must stay unevaluated.
        postponed = __future__.annotations.compiler_flag
        exec(compile(source["text"], source["path"], "exec", postponed), scope)
        scope[source["name"]](sys.modules[name])

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._sources or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _ShimmedLoader(spec.loader, lambda: self.apply(name))  # type: ignore[assignment]
        return spec


class _ShimmedLoader:
    """Wraps a module's loader, to call the shim once the module has run."""

    def __init__(self, loader: Any, shim: Callable[[], None]) -> None:
        self._loader, self._shim = loader, shim

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._shim()


def _run_hidden_sitecustomize(folder: str) -> None:
    """Run the `sitecustomize` that Python would have found if this copy did not come first."""
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != folder])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


def _start(folder: str) -> None:
    """Set this process up from the plan in `folder`, or exit if that fails."""
    try:
        guard_sockets(os.path.join(folder, REFUSED_FILE))
        with open(os.path.join(folder, PLAN_FILE)) as file:
            plan = json.load(file)
        for installed in plan["folders"]:
            site.addsitedir(installed)  # It is on PYTHONPATH already; this runs its .pth files.
        _ShimFinder(plan["shims"]).install()
    except BaseException:
        # `site` would print one line about the error and carry on, without the guard.
        traceback.print_exc()
        os._exit(1)
    _run_hidden_sitecustomize(folder)


if __name__ == "sitecustomize":
    _start(os.path.dirname(__file__))
