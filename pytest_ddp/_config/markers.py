"""Which tests use ranks, with what settings and time limit. Spawned ranks work that out too."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pytest

from pytest_ddp._compat import plugins
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat.torch import harness_classes
from pytest_ddp._config.keys import (
    COLLECTED,
    FIXTURES_MODULE,
    ON_RANKS,
    OPTIONS,
    OWN_LABEL,
    SETTINGS,
)
from pytest_ddp._config.options import accepted_codes
from pytest_ddp._config.settings import DEFAULT_TIMEOUT, Settings, id_suffix, merged, variants
from pytest_ddp._config.values import SettingError, require_known_codes

_VARIANT = pytest.StashKey[tuple[int, str]]()


def expand(nodes: Iterable[Any]) -> list[Any]:
    """Return `nodes`, with a copy of a test for each world size and backend that it runs at."""
    expanded: list[Any] = []
    for node in nodes:
        try:
            expanded.extend(_runs_of(node) if isinstance(node, pytest.Function) else [node])
        except SettingError:
            expanded.append(node)  # `settle` reports it, if the test is selected.
    return expanded


def settle(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    """Record each test's settings, now that no hook adds markers, and return any problems."""
    problems: dict[str, str] = {}
    for item in items:
        try:
            _settle(item)
        except SettingError as error:
            problems.setdefault(str(error), f"{item.nodeid}: ddp marker: {error}")
    has_rules = bool(config.stash[OPTIONS].accept) and any(
        settings.rules for settings in _settings_of(config.stash[COLLECTED])
    )
    try:
        for source, codes in accepted_codes(config).items():
            require_known_codes(source, codes, has_rules=has_rules)
    except SettingError as error:
        problems["option"] = str(error)
    return list(problems.values())


def _settings_of(items: Iterable[pytest.Item]) -> Iterator[Settings]:
    """Yield the settings of these tests, selected or not, but for those whose markers are wrong."""
    for item in items:
        with suppress(SettingError):
            yield from _variants(item)


def uses_ranks(item: pytest.Item) -> bool:
    """Say whether a test has the `ddp` marker, or takes `ddp` or `ddp_group`."""
    fixtures = (compat.uses_fixture(item, name, FIXTURES_MODULE) for name in ("ddp", "ddp_group"))
    return any(fixtures) or _is_marked(item)


def _is_marked(item: pytest.Item) -> bool:
    """Say whether the closer of `ddp` and `no_ddp` is the first; with neither, ask `--ddp-all`."""
    markers = (marker.name for marker in item.iter_markers() if marker.name in ("ddp", "no_ddp"))
    if (closest := next(markers, None)) is None:
        return item.config.stash[OPTIONS].all_tests and isinstance(item, pytest.Function)
    return closest == "ddp" and not item.config.stash.get(OWN_LABEL, False)


def drives_ranks(item: pytest.Item) -> bool:
    """Say whether a test runs outside its ranks."""
    if compat.uses_fixture(item, "ddp_group", FIXTURES_MODULE):
        return True
    takes_ddp = compat.uses_fixture(item, "ddp", FIXTURES_MODULE)
    return not takes_ddp and harness_classes.starts_processes(getattr(item, "cls", None))


def _arguments_of_class(item: pytest.Item) -> dict[str, Any]:
    """Return what one of torch's test classes says about its ranks, as a marker's arguments."""
    cls = getattr(item, "cls", None)
    if not harness_classes.is_torch_class(cls):
        return {}
    size = harness_classes.declared_world_size(cls)
    arguments: dict[str, Any] = {} if size is None else {"world_size": size}
    if harness_classes.starts_processes(cls) or harness_classes.makes_its_own_group(cls):
        arguments |= {"init": False, "fresh": True}
    return arguments


def _settle(item: pytest.Item) -> None:
    runs = _variants(item)
    if not runs:
        return
    drives = drives_ranks(item)
    if drives and compat.uses_fixture(item, "ddp", FIXTURES_MODULE):
        raise SettingError(
            "the test asks for both `ddp`, which runs it inside ranks, and `ddp_group`, which "
            "drives ranks from outside; drop one of them"
        )
    if _VARIANT in item.stash:
        runs = [run for run in runs if (run.world_size, run.backend) == item.stash[_VARIANT]]
    if len(runs) != 1:
        raise SettingError(
            "world_size and backend can differ between runs of a test only if the marker is on "
            "a test function, class or module before pytest_collection_modifyitems"
        )
    settings = replace(runs[0], fresh=runs[0].fresh or plugins.is_forked(item))
    item.stash[SETTINGS], item.stash[ON_RANKS] = settings, not drives


def _runs_of(item: pytest.Function) -> list[pytest.Function]:
    """Return one item for each run of a test."""
    runs = [] if _VARIANT in item.stash else _variants(item)
    if len(runs) < 2:
        return [item]
    twins = [compat.with_id_suffix(item, id_suffix(run, runs)) for run in runs]
    for twin, run in zip(twins, runs, strict=True):
        twin.stash[_VARIANT] = run.world_size, run.backend
    return twins


def _variants(item: pytest.Item) -> list[Settings]:
    """Return the settings of each run of a test; none for an ordinary test."""
    if not uses_ranks(item):
        return []
    arguments = _arguments_of_class(item)
    for marker in reversed(list(item.iter_markers("ddp"))):
        if marker.args:
            raise SettingError(
                f"it takes keyword arguments only, got {marker.args[0]!r}; "
                "write, for example, ddp(world_size=2)"
            )
        arguments = merged(arguments, marker.kwargs)
    return variants(item.config.stash[OPTIONS], arguments, driven=drives_ranks(item))


@dataclass(frozen=True)
class TimeLimit:
    """The seconds that a test has."""

    seconds: float = DEFAULT_TIMEOUT
    #: False under pytest-timeout's `func_only`.
    covers_fixtures: bool = True

    @property
    def for_fixtures(self) -> float:
        """The seconds for setting its fixtures up, and again for tearing them down."""
        return self.seconds if self.covers_fixtures else max(self.seconds, DEFAULT_TIMEOUT)


def time_limit(item: pytest.Item, settings: Settings | None) -> TimeLimit:
    """Return the limit from our marker or option, else pytest-timeout's, else the default.

    `settings` is None for an ordinary test, in whose teardown idle ranks may end a wider scope.
    """
    if settings is None:
        return TimeLimit(item.config.stash[OPTIONS].timeout or DEFAULT_TIMEOUT)
    if settings.timeout is not None:
        return TimeLimit(settings.timeout + settings.extra_seconds)
    limit = TimeLimit(*plugins.timeout_of(item) or ())
    return replace(limit, seconds=limit.seconds + settings.extra_seconds)
