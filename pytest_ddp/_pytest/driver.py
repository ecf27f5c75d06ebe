"""Running functions and scripts on ranks for the ordinary test that is in progress."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import pytest

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import describe_unfired
from pytest_ddp._common.environment import marking_own
from pytest_ddp._common.errors import RankError, RankFailure, RankTraceback
from pytest_ddp._common.text import name_ranks
from pytest_ddp._common.unpatched import mocks_lifted, os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat.torch import unpickling
from pytest_ddp._config.keys import CURRENT_ITEM, OPTIONS, READS, SETTINGS, STEERING
from pytest_ddp._config.markers import time_limit
from pytest_ddp._config.settings import DEFAULT_TIMEOUT, Settings, override, variants
from pytest_ddp._config.values import SettingError
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol import pickling
from pytest_ddp._protocol.jobs import JobPlan
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import RunFunction, Teardown
from pytest_ddp._protocol.verdict import Verdict
from pytest_ddp._pytest import launching, placeholders, prompts, reports
from pytest_ddp._pytest.check_log import CheckLog
from pytest_ddp._pytest.hosts import PooledGroup
from pytest_ddp._pytest.pool import Pool, StartFailed
from pytest_ddp._pytest.prompts import QUITTING, debugger_options
from pytest_ddp._run.group import GroupState
from pytest_ddp._run.judge import judged
from pytest_ddp._run.script_spec import OnFailure, RunSpec, Script, ScriptResult
from pytest_ddp._run.steering import Steering
from pytest_ddp._run.supervisor import Deadline, RequestResult
from pytest_ddp._sandbox import inside

_MAX_GROUPS = 4
#: A function, with its positional and its keyword arguments.
FunctionCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Driver:
    """Does the work of `ddp_group`. A test keeps a group for each of its settings."""

    def __init__(self, config: pytest.Config, pool: Pool) -> None:
        self._config, self._pool, self._hosts = config, pool, pool.hosts
        #: What the project's modules hold, if a rank's own imports may have given other values.
        self._constants = pickling.module_constants() if config.stash[READS].reads else {}
        #: The current test's groups; the most recently used is last.
        self._groups: dict[Settings, PooledGroup] = {}
        #: What went wrong after the current test's functions: a call left open, or a rank's death.
        self._leftovers: list[Verdict] = []

    def settings(self, arguments: Mapping[str, Any]) -> Settings:
        """Return the current test's settings, with these marker arguments applied."""
        __tracebackhide__ = True
        options = self._config.stash[OPTIONS]
        own = self.item.stash.get(SETTINGS, None) or variants(options, {}, driven=True)[0]
        own = CheckLog.of(self.item).settings_for_calls(own)
        try:
            return override(own, arguments, options.max_world_size)
        except SettingError as error:
            raise pytest.UsageError(f"ddp_group.using: {error}") from None

    def run(
        self, settings: Settings, call: FunctionCall, steering: Steering | None = None
    ) -> list[Any]:
        """Make the call on every rank, and return the results in rank order."""
        __tracebackhide__ = True
        result = self.call_function(settings, call, steering, may_debug=steering is None)
        for warning in reports.distinct_warnings(result.outcomes):
            if warning.category is cautions.UncheckedWarning:
                _issue(settings, str(warning.message))
            elif warning.category is cautions.Remark:
                cautions.remark(str(warning.message))
            else:
                place = warning.filename, warning.lineno
                warnings.warn_explicit(str(warning.message), warning.category, *place)
        if result.verdict.status in ("skipped", "xfailed"):
            reports.raise_for(result.verdict)
        self.judge_call(settings, result, is_raised=True)
        if result.verdict.status != "passed":
            raise_rank_error(result)
        # One at a time, so that a large result is never held twice over for all ranks.
        payloads = [outcome.payload for outcome in reversed(result.outcomes)]
        del result
        return [unpickling.loads(payloads.pop(), "cpu") for _ in range(len(payloads))]

    def call_function(
        self,
        settings: Settings,
        call: FunctionCall,
        steering: Steering | None,
        *,
        may_debug: bool = False,
        plan: JobPlan | None = None,
    ) -> RequestResult:
        """Make the call on every rank, and return what came of it, whatever that is.

        `may_debug` says that a failure will be raised, so that `--pdb` is to enter its rank.
        """
        __tracebackhide__ = True
        payload, cwd = _pickled(call, self._constants), os.getcwd()
        with inside.left(), mocks_lifted():
            environ = self._environ_of_ranks(settings)
            request = RunFunction(self.item.nodeid, environ, cwd, list(sys.path), payload)
            steering = steering or self._steering_of_test(settings)
            result = self._ask(settings, settings.instruct(request, plan), steering, may_debug)
            return self._noted(settings, judged(result, settings))

    def run_script(
        self, settings: Settings, script: Script, steering: Steering | None = None, *, check: bool
    ) -> list[ScriptResult]:
        """Run a script in a new process for each rank, and raise for what its checks find."""
        __tracebackhide__ = True

        def raises(verdict: Verdict) -> bool:
            origins = {cause.outcome.origin for cause in verdict.causes}
            return bool(origins & {"diagnosis", "timeout"}) or (
                check and verdict.status != "passed"
            )

        def debug(ranks: Sequence[RankProcess], verdict: Verdict) -> None:
            if raises(verdict) and steering is None:
                self._debug(ranks, verdict)

        processes, result = self.launch_script(settings, script, steering, debug)
        self.judge_call(settings, result, is_raised=raises(result.verdict))
        if raises(result.verdict):
            raise_rank_error(result)
        if result.verdict.status == "passed":
            for warning in reports.distinct_warnings(result.outcomes):
                _issue(settings, str(warning.message))
        return processes

    def launch_script(
        self,
        settings: Settings,
        script: Script,
        steering: Steering | None,
        on_failure: OnFailure = lambda ranks, verdict: None,
        plan: JobPlan | None = None,
    ) -> tuple[list[ScriptResult], RequestResult]:
        """Run a script in a new process for each rank, and return what came of it."""
        __tracebackhide__ = True
        fill = partial(placeholders.with_world_size, world_size=settings.world_size)
        script = replace(
            placeholders.throughout(script, fill), cwd=inside.folder_on_disk(script.cwd)
        )
        config = self._config
        if script.own_ranks and not settings.virtual_gpus:  # It may start a rank for each GPU.
            settings = replace(settings, virtual_gpus=settings.world_size)
        with inside.left(), mocks_lifted():
            self._make_room(settings)
            lease = self._pool.lease(self._hosts.require(settings, driven=True).gpus)
            with closing(lease) if lease else nullcontext():
                spec = RunSpec(
                    settings,
                    seconds=time_limit(self.item, settings).seconds,
                    gpus=lease.gpus if lease else (),
                    environ=self._environ_of_ranks(settings),
                    steering=steering or self._steering_of_test(settings),
                    plan=plan,
                    sources=self._hosts.sources.scripts,
                    may_fork=not settings.fresh and config.stash[OPTIONS].start_method != "spawn",
                    name=self.item.nodeid,
                    coverage=self._hosts.coverage_of(settings.layout, settings.sandbox),
                    onlookers=self._pool.onlookers,
                    debugger=debugger_options(config),
                    on_failure=on_failure,
                    alarms=(pytest.fail.Exception,),  # pytest-timeout's
                )
                processes, result = launching.launch(self.item, script, spec)
            return processes, self._noted(settings, result)

    def has_real_gpus(self, settings: Settings) -> bool:
        """Say whether a run with these settings would get GPUs, and not fall back to the CPU."""
        placement = self._hosts.place(settings, driven=True)
        return bool(placement.gpus) and not placement.obstacle

    def environ_for(self, settings: Settings) -> dict[str, str]:
        """Return the running test's variables, as a run with these settings gets them."""
        return self._hosts.sources.environ_of_test(with_wandb=settings.reaches_wandb)

    def _environ_of_ranks(self, settings: Settings) -> dict[str, str]:
        disks = self._hosts.disks.prepare(settings.layout, settings.sandbox)
        own = compat.monkeypatched_variables(self.item)
        outer = self._config.stash[READS].leftovers
        leftovers = {name: value for name, value in outer.items() if name not in own}
        return marking_own(self.environ_for(settings), leftovers) | disks

    def follow_environment(self) -> None:
        """Pass changed variables on to the ranks now, and not with the next call."""
        for settings in list(self._groups):
            with suppress(RankError):
                self.run(settings, (lambda: None, (), {}))

    def end_test(self) -> list[Verdict]:
        """Give the test's groups back. Return a verdict for each that did not end well."""
        while self._groups:
            with inside.left(), mocks_lifted():
                self._give_back(self._groups.popitem()[1])
        leftovers, self._leftovers = self._leftovers, []
        return leftovers

    @inside.left()
    def release_ranks(self, arguments: Mapping[str, Any]) -> None:
        """End the test's ranks that have these marker arguments, and wait until they are gone."""
        if group := self._groups.pop(self.settings(arguments).for_processes, None):
            self._give_back(group)
        self._pool.await_exits()

    @inside.left()
    def discard_ranks(self, settings: Settings) -> None:
        """Let the test's ranks with these settings exit, and take no note of how they do."""
        if group := self._groups.pop(settings.for_processes, None):
            group.dismiss(judged=True)
            group.hurry()
            group.await_exit()
            self._pool.give_back(group)
        self._pool.await_exits()

    @property
    def item(self) -> pytest.Item:
        """The test that is in progress."""
        return self._config.stash[CURRENT_ITEM]

    def _debug(self, ranks: Sequence[RankProcess], verdict: Verdict) -> None:
        if self._config.getoption("usepdb", False) and prompts.error_would_escape():
            prompts.open_post_mortem(self._pool.prompts, self.item, ranks, verdict)

    def judge_call(self, settings: Settings, result: RequestResult, *, is_raised: bool) -> None:
        """Fail the test, and not by a `RankError`, if the call did less than it was asked to.

        `is_raised` says that a failure of the call will be raised to the test. That error comes
        first, so any notices then wait for the end of the test.
        """
        __tracebackhide__ = True
        log = CheckLog.of(self.item)
        if result.verdict.status == "passed":
            with cautions.accepting(settings.accept):
                log.raise_for_notices()
        elif is_raised or result.fired_faults:
            log.excuse(settings)
        else:
            log.note_failed_script(settings, result.verdict.causes[0].headline)
        _require_faults_fired(settings, result)

    def _noted(self, settings: Settings, result: RequestResult) -> RequestResult:
        """Keep a call's events for the report, and end the session if the user has quit in it."""
        __tracebackhide__ = True
        reports.keep_recording(self.item, result)
        CheckLog.of(self.item).add(settings, result.outcomes)
        if self._pool.prompts.quit and result.verdict.status != "passed":
            pytest.exit(QUITTING)
        return self._hosts.disks.explained(result, settings)

    def _steering_of_test(self, settings: Settings) -> Steering | None:
        """Return what follows the test's calls, if it is explored or replayed as a whole."""
        is_wanted = settings.explore or self._config.stash[OPTIONS].replay_order is not None
        return self.item.stash.get(STEERING, None) if is_wanted else None

    def _give_back(self, group: PooledGroup) -> None:
        if group.is_reusable or group.has_open_calls:
            verdict = group.tear_down(Teardown(0), DEFAULT_TIMEOUT).verdict
            if verdict.status == "failed":
                self._leftovers.append(verdict)
        self._pool.give_back(group)

    def _make_room(self, settings: Settings) -> None:
        """Let a test hold few groups, since a property may draw many settings.

        They share their GPUs. To wait for more of those, it must first give up those it has.
        """
        held = max((group.kind.gpus for group in self._groups.values()), default=0)
        needs_more = self._hosts.place(settings, driven=True).gpus > held
        for key, group in list(self._groups.items()):
            if len(self._groups) >= _MAX_GROUPS or (needs_more and group.kind.gpus):
                self._give_back(self._groups.pop(key))

    def _ask(
        self, settings: Settings, request: RunFunction, steering: Steering | None, may_debug: bool
    ) -> RequestResult:
        __tracebackhide__ = True
        key = settings.for_processes
        seconds = time_limit(self.item, settings).seconds
        if key not in self._groups:
            self._make_room(settings)
        try:
            group = self._groups.pop(key, None) or self._pool.acquire(
                self.item, settings, driven=True
            )
        except StartFailed as failure:
            self._finish_call(key, failure.group)
            return failure.result
        group.steering = steering
        try:
            result = group.ask(request, Deadline.after(seconds))
            if result.verdict.status == "failed" and (note := group.note_on_earlier_tests()):
                print(note, file=sys.stderr)  # Not in the error, whose text a test may match.
            if may_debug:
                self._debug(group.ranks, result.verdict)
            return result
        except pytest.fail.Exception as timeout:
            # pytest-timeout ended the test while it waited for the ranks.
            stacks = reports.describe(group.cut_short(seconds).verdict, self._config.rootpath)
            pytest.fail(f"{timeout}\n{''.join(map(str, stacks))}", pytrace=False)
        finally:
            self._finish_call(key, group)

    def _finish_call(self, key: Settings, group: PooledGroup) -> None:
        """Show the ranks' output, and keep the group for the test's next call if it is sound."""
        group.steering = None
        out, err = self._pool.output.collect(group.ranks)
        sys.stdout.write(out)
        sys.stderr.write(err)
        if group.state is GroupState.READY:
            self._groups[key] = group
        else:
            self._pool.give_back(group)
            self._pool.await_exits()


def _issue(settings: Settings, text: str) -> None:
    """Issue a check's warning from the ranks again, under the test's own filters."""
    __tracebackhide__ = True
    (cautions.issue_at_size_one if settings.world_size == 1 else cautions.issue)(text)


def _require_faults_fired(settings: Settings, result: RequestResult) -> None:
    """Fail the test, and not by a `RankError`, which it may be expecting from the fault."""
    __tracebackhide__ = True
    causes, fired = result.verdict.causes, result.fired_faults
    if text := describe_unfired(settings.inject, fired, settings.world_size, ended_well=not causes):
        pytest.fail("\n".join([text, *(cause.headline for cause in causes)]))


def _pickled(call: FunctionCall, constants: pickling.Constants) -> bytes:
    __tracebackhide__ = True
    if not callable(call[0]):
        raise TypeError(f"ddp_group.run takes a function, got {call[0]!r}; pass it uncalled")
    try:
        return pickling.dumps_for_rank(call, constants)
    except Exception as error:
        raise TypeError(
            f"ddp_group.run cannot send {call[0]!r} and its arguments to the ranks ({error}); "
            "create that object inside the function"
        ) from error


def raise_rank_error(result: RequestResult) -> NoReturn:
    """Raise for a failure, from the first rank's own exception where that can be unpickled."""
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


def _failure(outcome: RankOutcome) -> RankFailure:
    exception = None
    with suppress(Exception):
        exception = unpickling.loads(outcome.payload, "cpu")
    return RankFailure(outcome.summary, str(outcome.details), exception, outcome.hint)


def _message(verdict: Verdict) -> str:
    lines = []
    for cause in verdict.causes:
        lines.append(cause.headline)
        if cause.outcome.fatal and cause.outcome.details:
            lines.append(str(cause.outcome.details))
    return "\n".join([*lines, *verdict.notes])
