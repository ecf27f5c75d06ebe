"""Carrying a running coverage measurement over into the ranks."""

import os
import sys
from typing import Any

_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _current() -> Any:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if module else None


def describe(*, contexts: bool) -> dict[str, Any] | None:
    """How this process measures coverage, or None if it does not."""
    running = _current()
    if running is None:
        return None
    arguments = {name: running.get_option(f"run:{name}") for name in _OPTIONS}
    arguments["data_file"] = os.path.abspath(running.get_option("run:data_file"))
    arguments["config_file"] = running.config.config_file or False
    return {"arguments": arguments, "contexts": contexts}


def stop_inherited() -> None:
    while (running := _current()) is not None:
        running._auto_save = False
        running.stop()


class RankCoverage:
    """Writes a data file of its own, which pytest-cov or `coverage combine` picks up."""

    def __init__(self, description: dict[str, Any]) -> None:
        import coverage

        self._contexts = description["contexts"]
        self._coverage = coverage.Coverage(data_suffix=True, **description["arguments"])
        self._coverage._warn_no_data = False
        self._coverage._warn_unimported_source = False
        self._coverage._warn_preimported_source = False
        self._coverage.start()

    def enter(self, nodeid: str, phase: str) -> None:
        """Also writes out what was measured so far, which a crash would lose."""
        context = f"{nodeid}|{'run' if phase == 'call' else phase}"
        self._coverage.switch_context(context if self._contexts else "")

    def save(self) -> None:
        self._coverage.stop()
        self._coverage.save()
