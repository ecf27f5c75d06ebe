"""Python runs this as it starts, in the children for which `_common.descendants` has work.

Any Python may run it, so it imports the plugin only in the one that the parent is.
"""

import importlib.machinery
import json
import os
import runpy
import sys


def _make_calls() -> None:
    folder = os.path.dirname(__file__)
    prefix, calls = json.loads(os.environ.get("PYTEST_DDP_STARTUP") or '["", {}]')
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if sys.prefix == prefix:
        del os.environ["PYTEST_DDP_STARTUP"]
        path = [
            entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != folder
        ]
        if path:
            os.environ["PYTHONPATH"] = os.pathsep.join(path)
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(folder))))
        importlib.import_module("pytest_ddp")
        del sys.path[0]
        for name, arguments in calls.items():
            module, _, function = name.partition(":")
            getattr(importlib.import_module(module), function)(*arguments)
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.origin:
        runpy.run_path(hidden.origin, run_name="sitecustomize")


if __name__ == "sitecustomize":
    _make_calls()
