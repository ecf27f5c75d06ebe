"""Exploring a test whose own code runs in pytest's process, as that of a `ddp_group` test does.

This process is treated as the ranks are: in the first run it keeps the originals of the files that
it changes, and in a repeat it is in the sandbox. But it lives on afterwards, with all that is open.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from pytest_ddp._common.environment import replace_environ
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat import wandb
from pytest_ddp._config.keys import IS_PLACEHOLDER, IS_REPEAT, ON_RANKS, SETTINGS, STEERING
from pytest_ddp._config.settings import Settings
from pytest_ddp._explore.calls import originals_of
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._sandbox import inside, open_files, wandb_account
from pytest_ddp._sandbox.originals import keeping_originals
from pytest_ddp._sandbox.view import View, is_below


class OwnProcess:
    """Surrounds each phase of an explored test."""

    def __init__(self) -> None:
        #: How many fixtures that outlast the test are being set up. A repeat keeps their files.
        self._wide_fixtures = 0
        self._changed_databases: list[str] = []

    @contextmanager
    def following(self, item: pytest.Item) -> Iterator[None]:
        """Keep the originals during a phase of the first run, or sandbox a phase of a repeat."""
        if STEERING not in item.stash or item.stash[ON_RANKS] or IS_PLACEHOLDER in item.stash:
            yield
        elif (sandbox := item.stash[SETTINGS].sandbox) is not None:
            with compat.basetemp_at(item.config, Path(sandbox.basetemp)), inside.entered(sandbox):
                yield
        else:
            is_wanted = partial(self._is_the_tests, _folders_of(item))
            with keeping_originals([str(originals_of(item))], is_wanted):
                yield

    @contextmanager
    def setting_up(self, scope: str) -> Iterator[None]:
        self._wide_fixtures += (is_wide := scope != "function")
        try:
            yield
        finally:
            self._wide_fixtures -= is_wide

    @contextmanager
    def watching_databases(self, item: pytest.Item) -> Iterator[None]:
        """Note the files, open to read and write, that the first run of the test's body changes."""
        if IS_REPEAT in item.stash or item.stash.get(ON_RANKS, True):
            yield
            return
        before = open_files.states_of_databases()
        yield
        after = open_files.states_of_databases() if before else {}
        self._changed_databases = [
            path
            for path, state in after.items()
            if before.get(path, state) != state and is_below(path, _folders_of(item))
        ]

    def obstacle(self) -> str:
        """Say what the torn-down test has open through which a repeat would leave its sandbox."""
        databases = open_files.states_of_databases().keys() & self._changed_databases
        if not (databases or wandb.has_open_run()):
            return ""
        return (
            f"explore did not repeat the test, since each repeat would write to "
            f"{min(databases, default='a W&B run')}, which stays open in pytest's process; open it "
            "in a function-scoped fixture, or explore one call with ddp_group.using(explore=True)"
        )

    def _is_the_tests(self, folders: list[str], path: str) -> bool:
        return not self._wide_fixtures and is_below(path, folders)


@contextmanager
def repeating(driver: Driver, settings: Settings) -> Iterator[None]:
    """Surround all phases of one repeat, so that nothing of its sandbox outlasts it."""
    assert settings.sandbox is not None
    wandb.reset_client()  # The first run's service is outside the sandbox, and has the user's key.
    environ = dict(os.environ)
    replace_environ(driver.environ_for(settings))
    wandb_account.follow_client()
    try:
        yield
    finally:
        wandb.reset_client()
        replace_environ(environ)
        open_files.hand_back(View(settings.sandbox.folder))


def _folders_of(item: pytest.Item) -> list[str]:
    """Return where the test's own files are. Elsewhere, a library may keep a folder for good."""
    folders = item.config.rootpath, os.getcwd(), compat.basetemp(item.config)
    return [os.path.realpath(one) for one in folders if one]
