"""Defaults that suit a property whose examples involve other processes."""

import pytest
from hypothesis import HealthCheck, Phase, settings

from pytest_ddp.compat import hypothesis as compat
from pytest_ddp.compat.pytest import function_scoped_homes
from pytest_ddp.keys import FIXTURES_MODULE


def tune(item: pytest.Function) -> None:
    own = compat.own_settings(item.obj)
    if own is None:
        return
    # Runs at several world sizes call one method on several instances.
    suppressed = {*own.suppress_health_check, HealthCheck.too_slow, HealthCheck.differing_executors}
    if function_scoped_homes(item) <= {FIXTURES_MODULE}:
        suppressed.add(HealthCheck.function_scoped_fixture)
    tuned = settings(
        own,
        deadline=compat.chosen_deadline(own),
        phases=[phase for phase in own.phases if phase is not Phase.explain],
        suppress_health_check=list(suppressed),
    )
    compat.replace_settings(item.obj, tuned)
