"""Ending a script that starts ranks of its own, although it was started as torchrun would.

Nothing would watch those ranks, and each copy of the script would start a set of them.
"""

import signal
from pathlib import Path

from pytest_ddp._common import descendants
from pytest_ddp._common.modules import after_import
from pytest_ddp._common.unpatched import os


def refuse(report_file: str) -> None:
    """If a descendant joins a default group before this process has, it writes there and dies."""
    _Guard(report_file, os.getpid())


def _refuse_in_child(report_file: str) -> None:
    _Guard(report_file, None)


class _Guard:
    """Once the script's process has a group, its children are helpers, as `async_save`'s is."""

    def __init__(self, report_file: str, script_pid: int | None) -> None:
        self._report_file, self._script_pid, self._is_over = report_file, script_pid, False
        descendants.carry(_refuse_in_child, report_file)
        after_import("torch", self._attach)

    def _attach(self) -> None:
        from pytest_ddp._compat import notices
        from pytest_ddp._compat.torch import groups

        with notices.best_effort("the guard against a script's own ranks"):
            groups.before_joining(lambda seat: self._check())

    def _check(self) -> None:
        if self._is_over or os.getpid() == self._script_pid:
            self._is_over = True
            descendants.drop(_refuse_in_child)
        else:
            Path(self._report_file).touch()
            os.kill(os.getpid(), signal.SIGKILL)
