"""Running Hypothesis's engine in the controller, with settings that work across processes.

`describe` and `search` serve a property on the ranks. `tune_properties` adjusts any `@given` test
that involves other processes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import pytest
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.database import DirectoryBasedExampleDatabase

from pytest_ddp._compat import hypothesis as compat
from pytest_ddp._compat.pytest import function_scoped_homes, original_function, uses_fixture
from pytest_ddp._config.keys import FIXTURES_MODULE, SETTINGS
from pytest_ddp._protocol.replies import PropertyReached

_PLAIN_SETTINGS = ("max_examples", "derandomize", "print_blob", "backend")
_PER_TEST_FIXTURES = ("wandb_server", "ddp_tmp_path")


def describe(call: compat.Invocation) -> PropertyReached:
    """Describe, in a rank, the property that it has reached."""
    own = call.settings
    folder = getattr(own.database, "path", "")
    fields = {
        **{name: getattr(own, name) for name in _PLAIN_SETTINGS},
        "phases": [phase.name for phase in own.phases],
        "suppress_health_check": [check.name for check in own.suppress_health_check],
        "verbosity": own.verbosity.name,
        "database": None if own.database is None else str(folder),
    }
    explicit = [errors is not None for errors in call.expected_errors]
    return PropertyReached(
        call.name,
        explicit if Phase.explicit in own.phases else [],
        fields,
        call.seed if call.seed is None or isinstance(call.seed, int) else repr(call.seed),
    )


def is_verbose(reached: PropertyReached) -> bool:
    return reached.settings["verbosity"] in ("verbose", "debug")


def search(
    item: pytest.Item,
    reached: PropertyReached,
    identity: str,
    run_example: Callable[[compat.Chooser], None],
    report: Callable[[str], None],
) -> None:
    """Run the engine over `run_example`, and raise as a `@given` function does."""
    chosen = _settings(reached.settings, compat.own_settings(original_function(item)))
    if not {Phase.reuse, Phase.generate} & set(chosen.phases):
        return

    def stand_in(data: Any) -> None:
        run_example(compat.Chooser(data))

    stand_in.__name__ = stand_in.__qualname__ = reached.name
    compat.set_identity(stand_in, identity)
    test = chosen(given(st.data())(stand_in))
    with compat.reporting_to(item, report):
        (test if reached.seed is None else seed(reached.seed)(test))()


def _settings(fields: dict[str, Any], parent: settings | None) -> settings:
    """Rebuild the rank's settings, without what cannot work across processes."""
    changes = {name: fields[name] for name in _PLAIN_SETTINGS}
    if (folder := fields["database"]) != "":  # Other kinds of database come from `parent`.
        changes["database"] = folder and DirectoryBasedExampleDatabase(folder)
    suppressed = {HealthCheck[name] for name in fields["suppress_health_check"]}
    return settings(
        parent,
        phases=[Phase[name] for name in fields["phases"] if name != "explain"],
        suppress_health_check=[*suppressed | {HealthCheck.too_slow}],
        verbosity=Verbosity.normal,
        deadline=None,
        report_multiple_bugs=False,
        **changes,
    )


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
