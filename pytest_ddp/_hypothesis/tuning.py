"""This module adjusts Hypothesis's settings for properties that involve other processes."""

from collections.abc import Iterable

import pytest
from hypothesis import HealthCheck, Phase, settings

from pytest_ddp._compat import hypothesis as compat
from pytest_ddp._compat.pytest import function_scoped_homes, uses_fixture
from pytest_ddp._config.keys import FIXTURES_MODULE, SETTINGS

_PER_TEST_FIXTURES = ("wandb_server", "ddp_tmp_path")


def tune_properties(items: Iterable[pytest.Item]) -> None:
    """Adjust the settings of each `@given` test that uses ranks or one of our fixtures."""
    for item in items:
        fixtures = (uses_fixture(item, name, FIXTURES_MODULE) for name in _PER_TEST_FIXTURES)
        if isinstance(item, pytest.Function) and (SETTINGS in item.stash or any(fixtures)):
            _tune(item)


def _tune(item: pytest.Function) -> None:
    """Drop the default deadline, the explain phase, and the health checks that do not apply."""
    own = compat.own_settings(item.obj)
    if own is None:
        return
    # `differing_executors` would fail a method that runs at several world sizes, since each size
    # calls it on another instance.
    suppressed = {*own.suppress_health_check, HealthCheck.too_slow, HealthCheck.differing_executors}
    if function_scoped_homes(item) <= {FIXTURES_MODULE}:
        # The only such fixtures are ours, which are meant to last for all of a test's examples.
        suppressed.add(HealthCheck.function_scoped_fixture)
    tuned = settings(
        own,
        deadline=compat.chosen_deadline(own),
        phases=[phase for phase in own.phases if phase is not Phase.explain],
        suppress_health_check=list(suppressed),
    )
    compat.replace_settings(item.obj, tuned)
