"""Exploring one call of `ddp_group.using(explore=True)`, in a test that is not explored as a whole.

The call is repeated on new ranks, and a race raises `RankError` from it. What only the test's own
assertions can judge, a result or a file that differs, is deferred to repeats of the whole test.
"""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_ddp._common import cautions
from pytest_ddp._common.disks import digest_tree
from pytest_ddp._common.errors import RankError, RankFailure
from pytest_ddp._common.text import describe_exit
from pytest_ddp._common.unpatched import os
from pytest_ddp._config.keys import SETTINGS, STEERING
from pytest_ddp._config.settings import Settings
from pytest_ddp._explore import tally, wording
from pytest_ddp._explore.forcing import ForcedRun
from pytest_ddp._explore.leftovers import changed_by
from pytest_ddp._explore.planning import plan_orders
from pytest_ddp._explore.repeats import Repeats
from pytest_ddp._protocol.watch import Order, SeparateInterpreters, Watch
from pytest_ddp._pytest import sandboxes
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._run.scripts import ScriptResult
from pytest_ddp._run.steering import Steering
from pytest_ddp._sandbox import inside

T = TypeVar("T")


@dataclass
class Deferred:
    """The orders under which the whole test is to be run again, and the calls that they are for."""

    limit: int
    orders: list[Order] = field(default_factory=list)
    runs: list[Steering] = field(default_factory=list)


DEFERRED = pytest.StashKey[Deferred]()
_ORIGINALS = pytest.StashKey[Path]()


def originals_of(item: pytest.Item) -> Path:
    """Name the folder that keeps files as they were before the test changed them."""
    return item.stash.setdefault(_ORIGINALS, sandboxes.new_folder_name(item.config, "originals"))


def drop_originals(item: pytest.Item) -> None:
    if _ORIGINALS in item.stash:
        sandboxes.remove_folder(item.stash[_ORIGINALS])
        del item.stash[_ORIGINALS]


def explore_call(driver: Driver, settings: Settings, make_call: Callable[..., list[T]]) -> list[T]:
    """Make the call, explore it if that is asked of this call alone, and return its results.

    `make_call` takes the settings, and `steering=`.
    """
    __tracebackhide__ = True
    item = driver.item
    # A test of `spawn` has no settings, and its arguments can be sent to ranks only once.
    if not settings.explore or STEERING in item.stash or SETTINGS not in item.stash:
        return make_call(settings)
    originals = sandboxes.new_folder_name(item.config, "originals")
    run = Steering(Watch(originals=[str(originals), str(originals_of(item))]))
    try:
        results = _first_call(make_call, settings, run)
        orders = plan_orders(run) + [SeparateInterpreters()] * (settings.world_size > 1)
        if "wandb_server" not in getattr(item, "fixturenames", ()):
            orders = _CallRepeats(driver, settings, make_call, run, results).explore(
                originals, orders
            )
    finally:
        sandboxes.remove_folder(originals)
    if orders:
        deferred = item.stash.setdefault(DEFERRED, Deferred(settings.explore_limit))
        deferred.orders += [order for order in orders if order not in deferred.orders]
        deferred.runs.append(run)
    return results


def _first_call(make_call: Callable[..., list[T]], settings: Settings, run: Steering) -> list[T]:
    __tracebackhide__ = True
    try:
        return make_call(settings, steering=run)
    except RankError as error:
        if suspects := wording.describe_suspects(run):
            error.args = f"{error}\n\n{suspects}", *error.args[1:]
        raise


class _CallRepeats:
    """The repeats of one call, which has had these results in its `first` run."""

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        make_call: Callable[..., list[Any]],
        first: Steering,
        results: list[Any],
    ) -> None:
        self._driver, self._settings, self._make_call = driver, settings, make_call
        self._first, self._effects = first, _effects(first, results)
        self._must_exit_well = _bad_exit(results) is None
        self._differing: list[Order] = []

    def explore(self, originals: Path, orders: list[Order]) -> list[Order]:
        """Raise for a race. Otherwise return the orders that only the whole test can judge."""
        __tracebackhide__ = True
        driver, settings, item = self._driver, self._settings, self._driver.item
        repeats = Repeats(driver, settings, [self._first], originals, self._attempt, _whole_text)
        outcome = repeats.try_orders(orders, settings.explore_limit)
        if outcome.unrepeatable is not None:  # It may need what earlier calls left in the ranks.
            return orders
        deferred = [order for order in outcome.passed if order in self._differing]
        tried = outcome.tried - (0 if outcome.finding else len(deferred))
        tally.count(item, tried=tried, left=outcome.left, missed=outcome.missed)
        if outcome.finding is None:
            sandboxes.remark_on(repeats.refused)
            if repeats.shortfall:
                cautions.issue(repeats.shortfall)
            return deferred
        if DEFERRED in item.stash:  # A repeat of the test would not get this error.
            del item.stash[DEFERRED]
        error = outcome.finding.failure
        _, opening, closing = wording.explain(outcome.finding, item)
        error.args = f"{opening}{error}\n{closing}".rstrip(), *error.args[1:]
        raise error

    def _attempt(self, run: ForcedRun, settings: Settings) -> RankError | None:
        __tracebackhide__ = True
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                results = self._make_call(settings, steering=run)
        except RankError as error:
            return error
        assert settings.sandbox is not None
        with inside.entered(settings.sandbox):
            if run.order is not None and _effects(run, results) != self._effects:
                self._differing.append(run.order)
        return _bad_exit(results) if self._must_exit_well else None


def _whole_text(error: RankError) -> str:
    return "\n".join([str(error), *(one.traceback for one in error.failures.values())])


def _bad_exit(results: list[Any]) -> RankError | None:
    """Return an error for the first process of a script that has failed, if one has."""
    failed = [one for one in results if isinstance(one, ScriptResult) and one.returncode]
    if not failed:
        return None
    failures = {one.rank: RankFailure(describe_exit(one.returncode), one.stderr) for one in failed}
    lines = (
        f"rank {rank}: {failure}: {failure.traceback.strip().rpartition(chr(10))[2]}"
        for rank, failure in failures.items()
    )
    return RankError("\n".join(lines), failed[0].rank, failures)


def _effects(run: Steering, results: list[Any]) -> object:
    """Return what is equal for two runs that the test could not tell apart."""
    from pytest_ddp._state.hashing import digest_values

    paths = filter(os.path.lexists, changed_by(run))
    return digest_values(results), [(path, digest_tree(Path(path))) for path in paths]
