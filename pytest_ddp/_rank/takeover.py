"""Turning a whole pytest, forked or newly started, into a rank's quiet copy."""

import faulthandler
import sys
from io import FileIO, TextIOWrapper

import pytest

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import CONTROLLER_NAME
from pytest_ddp._protocol.streams import STACK_SIGNAL, RankFds

#: Plugins whose work the controller does for the whole test.
_CONTROLLERS_PLUGINS = (
    CONTROLLER_NAME, "timeout", "rerunfailures", "faulthandler", "pdbinvoke",
    "ddp-explorer", "ddp-launched", "_cov", "_cov_contexts",
)  # fmt: skip
#: Hooks by which plugins write reports, or talk to xdist.
_REPORTING_HOOKS = (
    "pytest_runtest_logreport",
    "pytest_runtest_logstart",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_exception_interact",
)


def silence_reporting(config: pytest.Config) -> None:
    """Take out the plugins and the hooks whose work the controller does."""
    manager = config.pluginmanager
    for name, plugin in manager.list_name_plugin():
        if plugin is not None and (
            name in _CONTROLLERS_PLUGINS or type(plugin).__name__ == "WorkerInteractor"
        ):
            manager.unregister(plugin)
    compat.silence_hooks(config, _REPORTING_HOOKS)
    config.option.usepdb = False


def redirect(config: pytest.Config, fds: RankFds, out: int, err: int) -> None:
    """Send all output to the files that the controller reads. `out` and `err` are those files."""
    os.dup2(out, 1)
    os.dup2(err, 2)
    sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
    # Copies of the descriptors, which `capfd` does not move.
    compat.hand_over_capture(config, _unbuffered(out), _unbuffered(err))
    compat.redirect_terminal(config, _unbuffered(fds.terminal))
    enable_stack_dumps(fds)


def enable_stack_dumps(fds: RankFds) -> None:
    """Have the stacks written to their file on a crash, and on the controller's signal."""
    faulthandler.enable(fds.stacks)
    faulthandler.register(STACK_SIGNAL, fds.stacks)


def _unbuffered(fd: int) -> TextIOWrapper:
    raw = FileIO(fd, "w", closefd=False)
    return TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
