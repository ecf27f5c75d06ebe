"""What other plugins, and pytest's own debugging and capturing, need in order to work with ranks.

A plugin that keeps something in memory during a test and acts on it when the session ends would
otherwise lose it, since a rank's session never ends.
"""

import faulthandler
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pytest
from _pytest.junitxml import xml_key

#: Apart by more than the offsets of a test's three phases, which pytest-randomly adds to its seed.
_SEED_STRIDE = 1_000_003
#: For each such fixture, the options that ask for its results, and what to do instead.
_KEPT_UNTIL_THE_END = {
    "benchmark": (
        ["benchmark_json", "benchmark_save", "benchmark_autosave"],
        "take ddp_group in place of ddp, and benchmark its `run`",
    ),
}


def drawn_options(config: pytest.Config) -> dict[str, Any]:
    """Return the options whose values were drawn at random, and that every rank must share."""
    seed = config.getoption("randomly_seed", None)
    return {} if seed is None else {"randomly_seed": seed}


def adapt_to_rank(config: pytest.Config, rank: int) -> None:
    """Make the plugins in a rank's copy of pytest behave as one rank of several."""
    randomly: Any = sys.modules.get("pytest_randomly")
    if reseed := getattr(randomly, "_reseed", None):  # It would give all ranks the same numbers.
        randomly._reseed = lambda config, offset=0: reseed(config, offset + rank * _SEED_STRIDE)
    if hasattr(config, "_syrupy") and rank:
        config._syrupy.queue_snapshot_write = lambda *args, **kwargs: None


def end_test_in_rank(config: pytest.Config) -> None:
    """Write the snapshots that syrupy would write at the end of the session."""
    if hasattr(config, "_syrupy"):
        config._syrupy.flush_snapshot_write_queue()


def take_suite_properties(config: pytest.Config) -> list[list[str]]:
    """Remove and return what `record_testsuite_property` was given in this rank."""
    if xml_key not in config.stash:
        return []
    recorded = config.stash[xml_key].global_properties
    taken, recorded[:] = [list(pair) for pair in recorded], []
    return taken


def add_suite_properties(config: pytest.Config, properties: list[list[str]]) -> None:
    """Put a rank's properties into the JUnit report, once however many ranks have recorded them."""
    if xml_key in config.stash:
        recorded = config.stash[xml_key].global_properties
        recorded.extend(
            (name, value) for name, value in properties if (name, value) not in recorded
        )


def lost_results(item: pytest.Item) -> Iterator[str]:
    """Say which of the test's fixtures keep results that a rank will never write."""
    for fixture, (options, remedy) in _KEPT_UNTIL_THE_END.items():
        is_wanted = any(item.config.getoption(option, None) for option in options)
        if is_wanted and fixture in getattr(item, "fixturenames", ()):
            yield f"what {item.name} gives `{fixture}` on ranks is not saved; {remedy}"


def keep_snapshots(item: pytest.Item) -> None:
    """Tell syrupy that a test was skipped in this process, or it deletes the test's snapshots."""
    if hasattr(item.config, "_syrupy"):
        item.config._syrupy.ran_item(item.nodeid, "skipped")


def is_forked(item: pytest.Item) -> bool:
    """Say whether pytest-forked would run this test in a process of its own."""
    if "forked" not in item.config.option:
        return False
    return bool(item.config.option.forked or item.get_closest_marker("forked"))


def timeout_of(item: pytest.Item) -> tuple[float, bool] | None:
    """Return the seconds that pytest-timeout gives a test, and whether they cover its fixtures."""
    plugin: Any = item.config.pluginmanager.get_plugin("timeout")
    if getattr(plugin, "__name__", "") != "pytest_timeout":
        return None
    settings = plugin._get_item_settings(item)
    if settings.timeout is None:
        return None
    return (settings.timeout if settings.timeout > 0 else math.inf), not settings.func_only


def restart_timeout(item: pytest.Item, extra_seconds: float, *, in_body: bool) -> None:
    """Start pytest-timeout's timer for a test again, if one is running."""
    plugin: Any = item.config.pluginmanager.get_plugin("timeout")
    if getattr(plugin, "__name__", "") != "pytest_timeout":
        return
    settings, hooks = plugin._get_item_settings(item), item.config.pluginmanager.hook
    # With `func_only` the timer runs only in the test's body, and each run starts its own.
    if (settings.timeout or 0) > 0 and (in_body or not settings.func_only):
        hooks.pytest_timeout_cancel_timer(item=item)
        longer = settings._replace(timeout=settings.timeout + extra_seconds)
        hooks.pytest_timeout_set_timer(item=item, settings=longer)


def stop_timeouts(item: pytest.Item) -> None:
    """Stop pytest-timeout's timer for a test, and that of `faulthandler_timeout`."""
    faulthandler.cancel_dump_traceback_later()
    if getattr(item.config.pluginmanager.get_plugin("timeout"), "__name__", "") == "pytest_timeout":
        item.config.pluginmanager.hook.pytest_timeout_cancel_timer(item=item)


def uncaptured(config: pytest.Config) -> AbstractContextManager[None]:
    """Suspend pytest's capture, so that the terminal can be written to."""
    capture = config.pluginmanager.getplugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else nullcontext()


def make_debuggers_with(make: Callable[..., Any]) -> None:
    """In a rank, let `--trace` and `pytest.set_trace` get their debugger from `make`."""
    from _pytest.debugging import pytestPDB

    pytestPDB._init_pdb = staticmethod(make)  # type: ignore[method-assign]


@contextmanager
def real_terminal(config: pytest.Config) -> Iterator[None]:
    """Give descriptors 0 to 2 back to whatever pytest was started with."""
    capture: Any = config.pluginmanager.getplugin("capturemanager")
    if capture is None:
        yield
        return
    with capture.global_and_fixture_disabled():
        capture.suspend_global_capture(in_=True)  # Capturing's next resumption undoes this too.
        yield
