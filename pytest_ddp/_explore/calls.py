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

from pytest_ddp._common.disks import digest_tree
from pytest_ddp._common.errors import RankError, RankFailure
from pytest_ddp._common.text import describe_exit, first_line
from pytest_ddp._common.unpatched import os
from pytest_ddp._config.keys import SETTINGS, STEERING
from pytest_ddp._config.settings import Settings
from pytest_ddp._explore import findings, tally
from pytest_ddp._explore.leftovers import changed_by
from pytest_ddp._explore.repeats import Repeats
from pytest_ddp._explore.search import (
    Failure,
    ForcedRun,
    Plan,
    Suspicion,
    plan_orders,
    without_accepted,
)
from pytest_ddp._protocol.watch import Order, SeparateInterpreters, Watch
from pytest_ddp._pytest import sandboxes
from pytest_ddp._pytest.driver import Driver
from pytest_ddp._run.script_spec import ScriptResult
from pytest_ddp._run.steering import Steering
from pytest_ddp._sandbox import inside

T = TypeVar("T")


@dataclass
class Deferred:
    """The orders under which the whole test is to be run again, and the calls that they are for."""

    #: The limit of the first such call, and the codes that all of them accept.
    limit: int
    accept: set[str]
    plan: Plan = field(default_factory=dict)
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
        plan = without_accepted(plan_orders(run), settings.accept)
        if settings.world_size > 1:
            plan[SeparateInterpreters()] = Suspicion()
        if "wandb_server" not in getattr(item, "fixturenames", ()):
            call = _Call(make_call, _effects(run, results), must_exit_well=not _bad_exit(results))
            plan = call.explore(
                item, Repeats(driver, settings, [run], originals, call.repeat), plan
            )
    finally:
        sandboxes.remove_folder(originals)
    if plan:
        accept = set(settings.accept)
        deferred = item.stash.setdefault(DEFERRED, Deferred(settings.explore_limit, accept))
        deferred.accept &= accept
        deferred.plan |= plan
        deferred.runs.append(run)
    return results


def _first_call(make_call: Callable[..., list[T]], settings: Settings, run: Steering) -> list[T]:
    __tracebackhide__ = True
    try:
        return make_call(settings, steering=run)
    except RankError as error:
        if suspects := findings.describe_suspects(run):
            error.args = f"{error}\n\n{suspects}", *error.args[1:]
        raise


@dataclass
class _Call:
    """A call that has been made once, with these `_effects`."""

    make: Callable[..., list[Any]]
    effects: object
    #: It is no script that has failed the first time too, under `check=False`.
    must_exit_well: bool
    orders_with_other_effects: set[Order | None] = field(default_factory=set)

    def explore(self, item: pytest.Item, repeats: Repeats, plan: Plan) -> Plan:
        """Raise for a race. Otherwise return the orders that only the whole test can judge."""
        __tracebackhide__ = True
        outcome = repeats.explore(plan)
        if repeats.culprits:
            if DEFERRED in item.stash:  # A repeat of the test would not get this error.
                del item.stash[DEFERRED]
            error = repeats.culprits[0].failure.original
            error.args = findings.report_on(repeats.culprits, item), *error.args[1:]
            raise error
        if outcome.unrepeatable is not None:  # It may need what earlier calls left in the ranks.
            return plan
        deferred = self.orders_with_other_effects.intersection(outcome.passed)
        tally.count(item, tried=-len(deferred))  # The repeats of the test count them again.
        return {order: about for order, about in plan.items() if order in deferred}

    def repeat(self, run: ForcedRun, settings: Settings) -> Failure | None:
        __tracebackhide__ = True
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                results = self.make(settings, steering=run)
        except RankError as error:
            return _as_failure(error)
        assert settings.sandbox is not None
        with inside.entered(settings.sandbox):
            if run.order is not None and _effects(run, results) != self.effects:
                self.orders_with_other_effects.add(run.order)
        return _bad_exit(results) if self.must_exit_well else None


def _as_failure(error: RankError) -> Failure:
    tracebacks = "\n".join(failure.traceback for failure in error.failures.values())
    return Failure(error, first_line(str(error)), str(error), tracebacks)


def _bad_exit(results: list[Any]) -> Failure | None:
    """Return the failure of a script, if any of its processes has exited with an error."""
    failures = {
        result.rank: RankFailure(describe_exit(result.returncode), result.stderr)
        for result in results
        if isinstance(result, ScriptResult) and result.returncode
    }
    lines = (
        f"rank {rank}: {failure}: {failure.traceback.strip().rpartition(chr(10))[2]}"
        for rank, failure in failures.items()
    )
    return _as_failure(RankError("\n".join(lines), min(failures), failures)) if failures else None


def _effects(run: Steering, results: list[Any]) -> object:
    """Return what is equal for two runs that the test could not tell apart."""
    from pytest_ddp._state.hashing import digest_values

    paths = filter(os.path.lexists, changed_by(run))
    return digest_values(results), [(path, digest_tree(Path(path))) for path in paths]
