"""Running functions and scripts on ranks for the ordinary test that is in progress."""

import os
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from pytest_ddp._common.errors import RankError, RankFailure, RankTraceback
from pytest_ddp._common.text import name_ranks
from pytest_ddp._config.keys import CURRENT_ITEM, SETTINGS
from pytest_ddp._config.settings import DEFAULT_TIMEOUT, SettingError, Settings, override, variants
from pytest_ddp._controller import reports
from pytest_ddp._controller.group import Group, StepResult
from pytest_ddp._controller.pool import StartFailed
from pytest_ddp._controller.scripts import ScriptResult, run_script
from pytest_ddp._controller.services import Services
from pytest_ddp._controller.waiter import Deadline
from pytest_ddp._process.assignments import local_assignments
from pytest_ddp._protocol import pickling
from pytest_ddp._protocol.messages import Execute, Outcome, Teardown
from pytest_ddp._protocol.verdict import Verdict

_MAX_GROUPS = 4


class Driver:
    def __init__(self, services: Services) -> None:
        self._services = services
        #: The current test's groups; the most recently used is last.
        self._groups: dict[Settings, Group] = {}

    def settings(self, arguments: Mapping[str, Any]) -> Settings:
        """The current test's settings, with these marker arguments applied."""
        __tracebackhide__ = True
        options = self._services.options
        own = self._item.stash.get(SETTINGS, None) or variants(options, {}, driven=True)[0]
        try:
            return override(own, arguments, options.max_world_size)
        except SettingError as error:
            raise pytest.UsageError(f"ddp_group.using: {error}") from None

    def run(self, settings: Settings, call: tuple[Callable[..., Any], Any, Any]) -> list[Any]:
        __tracebackhide__ = True
        surroundings = os.environ.copy(), os.getcwd(), list(sys.path)
        request = Execute(self._item.nodeid, *surroundings, settings.check_sync, _pickled(call))
        result = self._step(settings, request)
        del request
        for warning in reports.distinct_warnings(result.outcomes):
            warnings.warn_explicit(
                str(warning.message), warning.category, warning.filename, warning.lineno
            )
        if result.verdict.status in ("skipped", "xfailed"):
            reports.raise_for(result.verdict)
        if result.verdict.status != "passed":
            self._raise(result)
        # One at a time, so that a large result is never held twice over for all ranks.
        payloads = [outcome.payload for outcome in reversed(result.outcomes)]
        del result
        return [pickle.loads(payloads.pop()) for _ in range(len(payloads))]

    def run_script(self, settings: Settings, argv: list[str]) -> list[ScriptResult]:
        __tracebackhide__ = True
        services = self._services
        self._make_room(settings)
        seconds = services.time_limit(self._item, settings).seconds
        lease = services.pool.lease(services.require(settings, driven=True).gpus)
        with closing(lease) if lease else nullcontext():
            seats = local_assignments(
                settings.world_size, settings.env, lease.gpus if lease else ()
            )
            return run_script(services.starter.sources.best().launcher, seats, argv, seconds)

    def follow_environment(self) -> None:
        """Pass changed variables on now, and not with the next call."""
        for settings in list(self._groups):
            with suppress(RankError):
                self.run(settings, (int, (), {}))

    def end_test(self) -> None:
        while self._groups:
            self._give_back(self._groups.popitem()[1])

    def _give_back(self, group: Group) -> None:
        if not group.single_use and not group.spoiled:
            group.tear_down(Teardown(0), DEFAULT_TIMEOUT)
        self._services.pool.release(group)

    def _make_room(self, settings: Settings) -> None:
        """A test holds one group on GPUs, and few in all: a property may draw many settings."""
        on_gpus = self._services.place(settings, driven=True).gpus
        for key, group in list(self._groups.items()):
            if len(self._groups) >= _MAX_GROUPS or (on_gpus and group.kind.gpus):
                self._give_back(self._groups.pop(key))

    @property
    def _item(self) -> pytest.Item:
        return self._services.config.stash[CURRENT_ITEM]

    def _step(self, settings: Settings, request: Execute) -> StepResult:
        __tracebackhide__ = True
        services, key = self._services, replace(settings, timeout=None, check_sync=False)
        seconds = services.time_limit(self._item, settings).seconds
        if key not in self._groups:
            self._make_room(settings)
        try:
            group = self._groups.pop(key, None) or services.acquire(
                self._item, settings, driven=True
            )
        except StartFailed as failure:
            self._finish_step(key, failure.group)
            return failure.result
        try:
            return group.step(request, Deadline.after(seconds), services.attending(group))
        except pytest.fail.Exception as timeout:
            # pytest-timeout ended the test while it waited for the ranks.
            stacks = reports.describe(group.cut_short(seconds).verdict, services.config.rootpath)
            pytest.fail(f"{timeout}\n{''.join(map(str, stacks))}", pytrace=False)
        finally:
            self._finish_step(key, group)

    def _finish_step(self, key: Settings, group: Group) -> None:
        out, err = self._services.output.collect(group.ranks)
        sys.stdout.write(out)
        sys.stderr.write(err)
        if group.spoiled or group.busy:
            self._services.pool.release(group)
            self._services.pool.await_exits()
        else:
            self._groups[key] = group

    def _raise(self, result: StepResult) -> NoReturn:
        __tracebackhide__ = True
        verdict = result.verdict
        by_rank = {outcome.rank: outcome for outcome in result.outcomes}
        first = verdict.causes[0].outcome
        by_rank[first.rank] = first  # A diagnosis is no rank's own outcome.
        blamed = sorted({rank for cause in verdict.causes for rank in cause.ranks})
        failures = {rank: _failure(by_rank[rank]) for rank in blamed}
        error = RankError(_message(verdict), first.rank, failures)
        original = failures[first.rank].exception
        if first.fatal or not first.details:
            raise error
        # The traceback stays out of the message, where `match=` would find source lines.
        trace = RankTraceback(f"on {name_ranks(verdict.causes[0].ranks)}\n{first.details}")
        if original is None:
            error.__context__ = trace
            raise error
        original.__cause__ = trace
        raise error from original


def _pickled(call: tuple[Callable[..., Any], Any, Any]) -> bytes:
    __tracebackhide__ = True
    if not callable(call[0]):
        raise TypeError(f"ddp_group.run takes a function, got {call[0]!r}; pass it uncalled")
    try:
        payload: bytes = pickling.dumps(call)
    except Exception as error:
        raise TypeError(
            f"ddp_group.run cannot send {call[0]!r} and its arguments to the ranks ({error}); "
            "create that object inside the function"
        ) from error
    return payload


def _failure(outcome: Outcome) -> RankFailure:
    exception = None
    with suppress(Exception):
        exception = pickle.loads(outcome.payload)
    return RankFailure(outcome.summary, str(outcome.details), exception, outcome.hint)


def _message(verdict: Verdict) -> str:
    lines = []
    for cause in verdict.causes:
        lines.append(cause.headline)
        if cause.outcome.fatal and cause.outcome.details:
            lines.append(str(cause.outcome.details))
    return "\n".join([*lines, *verdict.notes])
