"""Keeping the terminal and the time limit right while one test makes many runs."""

import sys

import pytest

from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import plugins
from pytest_ddp._config.keys import IS_REPEAT

#: The seconds of silence after which a line is shown.
INTERVAL = 10.0


class Progress:
    """Shows now and then how far a test has got."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._shown_at = time.monotonic()

    def begin_run(self, text: str, extra_seconds: float = 0.0) -> None:
        """Start pytest-timeout's clock anew, since the test's limit holds for each run."""
        plugins.restart_timeout(
            self._item, extra_seconds, in_body=IS_REPEAT not in self._item.stash
        )
        config = self._item.config
        if time.monotonic() - self._shown_at < INTERVAL:
            return
        self._shown_at = time.monotonic()
        with plugins.uncaptured(config):
            line = f"ddp: {self._item.name}: {text}"
            reporter = config.pluginmanager.getplugin("terminalreporter")
            if reporter is None or hasattr(config, "workerinput"):  # A worker has only stderr.
                print(line, file=sys.stderr, flush=True)
            else:
                reporter.write(f"\n{line} ", flush=True)
