"""Running a file or a module as `__main__`, and ending the process, as the interpreter does."""

import builtins
import ctypes
import importlib.machinery
import importlib.util
import signal
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

from pytest_ddp._common.modules import modules_in
from pytest_ddp._common.stacks import is_harness
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import exiting


def run_as_main(argv: list[str]) -> None:
    """Run what `python` would, given these arguments: a file, or `-m` and a module.

    `runpy` would put the old `__main__` back before the script's threads and exit handlers end.
    """
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    if argv[0] == "-m":
        sys.argv[:] = ["-m", *argv[2:]]
        _put_first_on_path(os.getcwd())
        code = _load_module(argv[1], module)
        sys.argv[0] = str(module.__file__)
    else:
        sys.argv[:] = argv
        _put_first_on_path(os.path.dirname(os.path.realpath(argv[0])))
        loader = importlib.machinery.SourceFileLoader("__main__", argv[0])
        vars(module).update(__file__=argv[0], __loader__=loader, __cached__=None)
        code = loader.source_to_code(Path(argv[0]).read_bytes(), argv[0])
    exec(code, vars(module))


def hide_our_frames(error: BaseException) -> None:
    """Let the traceback of an error that ended the script begin in the script."""
    entry = error.__traceback__
    while entry is not None and is_harness(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    error.with_traceback(entry)


def report(error: BaseException | None) -> int:
    """Print what the interpreter would of an error that ended the script. Return the exit code."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        print(error.code, file=sys.stderr)
        return 1
    sys.excepthook(type(error), error, error.__traceback__)
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def exit_interpreter(code: int) -> NoReturn:
    """Wait for threads, run exit handlers and finalizers, and exit; by a signal if it is negative.

    A `SystemExit` would not do, since a fork has the frames of its server above it.
    """
    if code < 0:
        _die_of(-code)
    ctypes.pythonapi.Py_Exit(code)
    raise AssertionError("the interpreter has not exited")


def _put_first_on_path(folder: str) -> None:
    """Also forget the modules that the folder hides, which the plugin has imported for itself."""
    sys.path.insert(0, folder)
    loaded = list(sys.modules)
    # A new interpreter has all up to `site` too, and no folder hides one that is part of it.
    later = loaded[loaded.index("site") + 1 :]
    hidden = {
        name
        for name in (modules_in(folder) - {"__main__", "pytest_ddp"}).intersection(later)
        if getattr(getattr(sys.modules[name], "__spec__", None), "has_location", False)
        and not str(sys.modules[name].__file__).startswith(os.path.join(folder, name))
    }
    for name in later:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]


def _die_of(number: int) -> None:
    exiting.clean_up()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _load_module(name: str, main: ModuleType) -> CodeType:
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        name += ".__main__"
        spec = importlib.util.find_spec(name)
    if spec is None or not hasattr(spec.loader, "get_code"):
        raise SystemExit(f"{sys.executable}: No module named {name}")
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    code: CodeType = spec.loader.get_code(name)  # type: ignore[union-attr]
    return code
