"""Exploring one call of `ddp_group.using(explore=True)`, in a test that is not explored as a whole.

The call is repeated on new ranks, and a race raises `RankError` from it. What only the test's own
assertions can judge, a result or a file that differs, is deferred to repeats of the whole test.
"""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pytest

from pytest_ddp._common.errors import RankError, RankFailure
from pytest_ddp._common.folders import digest_tree
from pytest_ddp._common.text import describe_exit
from pytest_ddp._config.keys import STEERING
from pytest_ddp._config.settings import Settings
from pytest_ddp._controller.driver import Driver
from pytest_ddp._controller.progress import Progress
from pytest_ddp._controller.scripts import ScriptResult
from pytest_ddp._controller.steering import Steering
from pytest_ddp._explore import tally, wording
from pytest_ddp._explore.forcing import ForcedRun
from pytest_ddp._explore.leftovers import Leftovers, changes_older_files, made_by
from pytest_ddp._explore.planning import plan_orders
from pytest_ddp._explore.search import Search
from pytest_ddp._protocol.orders import Order, SeparateInterpreters
from pytest_ddp._protocol.watch import Watch

T = TypeVar("T")


@dataclass
class Deferred:
    """The orders under which the whole test is to be run again, and the calls that they are for."""

    limit: int
    orders: list[Order] = field(default_factory=list)
    runs: list[Steering] = field(default_factory=list)


DEFERRED = pytest.StashKey[Deferred]()


def explore_call(driver: Driver, settings: Settings, make_call: Callable[..., list[T]]) -> list[T]:
    """Make the call, explore it if that is asked of this call alone, and return its results.

    `make_call` takes the settings, and `steering=`.
    """
    __tracebackhide__ = True
    item = driver.item
    if not settings.explore or STEERING in item.stash:
        return make_call(settings)
    run = Steering(Watch())
    try:
        results = make_call(settings, steering=run)
    except RankError as error:
        if suspects := wording.describe_suspects(run):
            error.args = f"{error}\n\n{suspects}", *error.args[1:]
        raise
    orders = plan_orders(run) + [SeparateInterpreters()] * (settings.world_size > 1)
    leftovers = Leftovers(item.config)
    stands_alone = not (changes_older_files(run) or leftovers.out_of_reach(made_by(run)))
    if stands_alone and "wandb_server" not in getattr(item, "fixturenames", ()):
        repeats = _CallRepeats(driver, settings, make_call, _effects(run, results), results)
        orders = repeats.explore(run, orders)
    if orders:
        deferred = item.stash.setdefault(DEFERRED, Deferred(settings.explore_limit))
        deferred.orders += [order for order in orders if order not in deferred.orders]
        deferred.runs.append(run)
    return results


class _CallRepeats:
    """The repeats of one call, which has had these effects and results at first."""

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        make_call: Callable[..., list[Any]],
        effects: object,
        results: list[Any],
    ) -> None:
        self._driver, self._settings, self._make_call = driver, settings, make_call
        self._effects = effects
        self._must_exit_well = _bad_exit(results) is None
        self._leftovers = Leftovers(driver.item.config)
        self._differing: list[Order] = []

    def explore(self, first: Steering, orders: list[Order]) -> list[Order]:
        """Raise for a race. Otherwise return the orders that only the whole test can judge."""
        __tracebackhide__ = True
        item = self._driver.item
        search = Search(self._attempt, first.longest_step, Progress(item))
        with self._leftovers.set_aside(first):
            outcome = search.try_orders(orders, self._settings.explore_limit)
        if outcome.unrepeatable is not None:  # It may need what earlier calls left in the ranks.
            return orders
        deferred = [order for order in self._differing if order in outcome.passed]
        tried = outcome.tried - (0 if outcome.finding else len(deferred))
        tally.count(item, tried=tried, left=outcome.left, missed=outcome.missed)
        if outcome.finding is None:
            return deferred
        if DEFERRED in item.stash:  # A repeat of the test would not get this error.
            del item.stash[DEFERRED]
        error = outcome.finding.failure
        _, opening, closing = wording.explain(outcome.finding, item)
        error.args = f"{opening}{error}\n{closing}".rstrip(), *error.args[1:]
        raise error

    def _attempt(self, run: ForcedRun) -> RankError | None:
        __tracebackhide__ = True
        settings = run.adapt(self._settings)
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                results = self._make_call(settings, steering=run)
            if run.order is not None and _effects(run, results) != self._effects:
                self._differing.append(run.order)
            return _bad_exit(results) if self._must_exit_well else None
        except RankError as error:
            return error
        finally:
            self._driver.discard_ranks(settings)
            self._leftovers.clear_after(run)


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
    from pytest_ddp.checks.support.digests import digest_values

    return digest_values(results), [(path, digest_tree(path)) for path in made_by(run)]
