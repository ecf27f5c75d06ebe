"""This module carries a running coverage.py measurement over into the ranks."""

import sys
from typing import Any

from pytest_ddp._common.unpatched import os

_COPIED_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _running_coverage() -> Any:
    """Return the active `Coverage` object or None, without importing coverage."""
    module = sys.modules.get("coverage")
    return module.Coverage.current() if module else None


def describe(config: Any) -> dict[str, Any] | None:
    """Return the settings with which a rank can measure as this process does, or None.

    None means that coverage is not being measured.
    """
    running = _running_coverage()
    if running is None:
        return None
    arguments = {name: running.get_option(f"run:{name}") for name in _COPIED_OPTIONS}
    arguments["data_file"] = os.path.abspath(running.get_option("run:data_file"))
    arguments["config_file"] = running.config.config_file or False
    # A script may run in another folder.
    sources = arguments["source"] or ()
    arguments["source"] = [os.path.abspath(s) if os.path.isdir(s) else s for s in sources] or None
    return {"arguments": arguments, "contexts": config.getoption("cov_context", "") == "test"}


def writing_to(folder: str, description: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with the data file in another folder."""
    arguments = description["arguments"]
    data_file = os.path.join(folder, os.path.basename(arguments["data_file"]))
    return description | {"arguments": arguments | {"data_file": data_file}}


def stop_inherited() -> None:
    """Stop, without saving, every measurement that this process has inherited."""
    while (running := _running_coverage()) is not None:
        # Otherwise its exit handler could save the parent's data a second time.
        running._auto_save = False
        running.stop()


class RankCoverage:
    """Measures coverage in a rank, from the settings that `describe` returned.

    It writes a data file of its own, which pytest-cov or `coverage combine` picks up.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        import coverage

        self._contexts = description["contexts"]
        self._coverage = coverage.Coverage(data_suffix=True, **description["arguments"])
        # A rank may run none of the measured code, or have imported it before this point.
        self._coverage._warn_no_data = False
        self._coverage._warn_unimported_source = False
        self._coverage._warn_preimported_source = False
        self._coverage.start()

    def enter(self, nodeid: str, phase: str) -> None:
        """Switch to the context of a test's phase, named as pytest-cov names it.

        `switch_context` also writes out what was measured so far, which a crash would lose. So it
        is called even when contexts are off.
        """
        context = f"{nodeid}|{'run' if phase == 'call' else phase}"
        self._coverage.switch_context(context if self._contexts else "")

    def save(self) -> None:
        """Stop measuring, and write the data file."""
        self._coverage.stop()
        self._coverage.save()
