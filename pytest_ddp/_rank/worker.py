"""A rank's life: join the group, answer the controller's requests, exit.

Stacks in reports end at this file's innermost frame, so the user's code must never call into it.
"""

import os as real_os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import pytest
import torch

from pytest_ddp._common import cautions
from pytest_ddp._common.environment import WANDB_ROOT, rank_environ, replace_environ, update_environ
from pytest_ddp._common.errors import summarize
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._compat import exiting, notices, plugins, stdlib
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat.coverage import RankCoverage
from pytest_ddp._config.keys import CONTEXT
from pytest_ddp._debug.debugger import RankDebugger
from pytest_ddp._probe import single_rank_world
from pytest_ddp._probe.groups import guard_groups
from pytest_ddp._probe.observer import stay_unobserved
from pytest_ddp._probe.probe import Probe
from pytest_ddp._process.fork_server import OWNER_VARIABLE
from pytest_ddp._protocol import pickling
from pytest_ddp._protocol.channel import Channel, RankFds
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import Exit, Join, RunFunction, Setup, Teardown
from pytest_ddp._rank import gpu, outcomes
from pytest_ddp._rank.collection import CollectedTests
from pytest_ddp._rank.isolation import Generators, Snapshot
from pytest_ddp._rank.link import InterruptListener, Link, run_body
from pytest_ddp._rank.membership import Membership
from pytest_ddp._rank.runner import Runner
from pytest_ddp._sandbox import inside
from pytest_ddp._wandb import client

#: The seconds that they get after Ctrl-C. Those that are older than any test never get more, since
#: what stops them may be a hook, such as `pytest_unconfigure`, that no rank calls.
_BRIEF_WAIT = 2.0
_TICK = 0.01
_REMEDY = (
    "Its work may be unfinished. Wait for it in the test or in a fixture's teardown, or start it "
    "with daemon=True if it need not finish."
)


def run_and_exit(work: Callable[[], None], rank: int, channel: Channel) -> NoReturn:
    """Do a rank's work and end the process, which must never return to the pytest run below."""
    code = 1
    try:
        work()
        code = 0
    except BaseException as error:
        summary, details = f"could not go on: {summarize(error)}", traceback.format_exc()
        channel.send(
            RankOutcome(rank, "failed", summary, details=details, at=time.time(), fatal=True)
        )
    finally:
        os._exit(code)


class Worker:
    """The parts of a rank. Those that need no pytest are made first, and can watch collection."""

    def __init__(self, join: Join, channel: Channel, fds: RankFds) -> None:
        self._join, self._channel, self._fds = join, channel, fds
        guard_groups(join.world_size)
        self._probe = Probe(fds.journal, join.rank, join.world_size)
        if join.check_collectives:
            self._probe.observer.start()
        else:
            stay_unobserved()
        self._membership = Membership(join, self._probe.observer)

    def work(self, config: pytest.Config, tests: CollectedTests) -> None:
        """Connect, answer requests until told to exit, and clean up as an interpreter would."""
        join, probe, membership = self._join, self._probe, self._membership
        _adopt_settings(config, join)
        config.stash[CONTEXT] = membership.context
        single_rank_world.follow(membership.context)
        channel = Channel.from_fd(self._fds.interrupts)
        interrupts = InterruptListener(channel, membership, probe.resume_access)
        debugger = RankDebugger(join.rank, join.debugger, lambda: channel, interrupts.unwind)
        interrupts.on_other = debugger.handle
        debugger.install()
        plugins.make_debuggers_with(debugger.new_debugger)
        link = Link(join, self._channel, interrupts, probe, debugger)
        membership.connect()
        coverage = RankCoverage(join.coverage) if join.coverage else None
        runner = Runner(tests, link, membership, coverage, join.relay_port)
        executor = Executor(link, membership, join.variables, coverage)
        config.pluginmanager.register(runner, "ddp-runner")
        config.pluginmanager.register(runner.isolation, "ddp-isolation")
        leftovers = Leftovers(join.rank, self._channel)
        link.answer(RankOutcome(join.rank, "passed"))
        request = _answer_requests(link, runner, executor)
        if request.is_judged:
            runner.report_late_errors(config, leftovers.finish(request.patience))
        if coverage is not None:
            coverage.save()
        exiting.clean_up()


def _adopt_settings(config: pytest.Config, join: Join) -> None:
    """Give this process the variables, the thread count and the temporary folder of its rank."""
    os.environ.update(join.variables)  # Again, since a spawned rank's conftest may have set some.
    update_environ(join.wandb_variables)
    replace_environ(inside.adapt_environ(os.environ))
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    torch.set_num_threads(max(1, int(threads)) if threads.isdecimal() else 1)
    plugins.adapt_to_rank(config, join.rank)
    config.option.usepdb = join.debugger.post_mortem  # pytest then puts off unittest's `tearDown`.
    if join.basetemp is not None:
        compat.set_basetemp(config, Path(join.basetemp))


class Executor:
    """Calls functions for `ddp_group`. State lasts from call to call, until the test ends."""

    def __init__(
        self,
        link: Link,
        membership: Membership,
        variables: dict[str, str],
        coverage: RankCoverage | None,
    ) -> None:
        self._link = link
        self._membership = membership
        self._own = {**variables, OWNER_VARIABLE: os.environ[OWNER_VARIABLE]}
        self._coverage = coverage
        self._baseline: Snapshot | None = None
        self._environ: dict[str, str] = {}
        self._cwd = ""
        self._wandb = ExitStack()

    @property
    def in_test(self) -> bool:
        return self._baseline is not None

    def execute(self, request: RunFunction) -> None:
        """Call the function, and answer with its result or its error."""
        self._follow_driver(request)
        if self._coverage is not None:
            self._coverage.enter(request.test, "call")
        # The driving test decides what a warning means, by its own filters.
        with warnings.catch_warnings(record=True) as caught, cautions.strictness(False):
            warnings.simplefilter("default")
            self._membership.hide_barrier_warning()
            try:
                payload = self._link.run(lambda: self._call(request))
                outcome = RankOutcome(self._link.rank, "passed", payload=payload)
            except BaseException as error:
                self._link.debugger.keep(error)
                outcome = self._describe(error)
        found = [outcomes.describe_warning(warning) for warning in caught]
        self._link.answer(replace(self._link.interrupted() or outcome, warnings=found))

    def end_test(self) -> None:
        """Undo what the test's functions have changed, and answer the teardown."""
        assert self._baseline is not None
        self._wandb.close()
        self._baseline.restore()
        self._baseline, self._environ, self._cwd = None, {}, ""
        health = self._membership.health(scope_ended=True)
        self._link.answer(RankOutcome(self._link.rank, "passed", health=health))

    def _call(self, request: RunFunction) -> bytes:
        device = self._membership.context.device
        forwarding = cautions.forwarded_to(partial(notices.note, "unchecked"))
        with self._link.injecting(request.faults), forwarding, cautions.accepting(request.accept):
            call = partial(_call, request.payload, device)
            with self._link.probe.ending_job(request.job, sys.exit):
                return run_body(call, self._link.probe, device, request.checks)

    def _follow_driver(self, request: RunFunction) -> None:
        """Take over what the driving test has changed since the last call."""
        environ = inside.adapt_environ(rank_environ(request.environ, self._own, self._link.rank))
        url = environ.get(WANDB_ROOT)
        if other_server := url != self._environ.get(WANDB_ROOT):
            self._wandb.close()
        if self._baseline is None:
            self._baseline = Snapshot.take()
            salt = request.job.salt if request.job else ""
            Generators(self._link.rank).seed(request.test + salt, request.seed)
            replace_environ(environ)
        else:
            for name in self._environ.keys() - environ.keys():
                os.environ.pop(name, None)
            os.environ.update(environ.items() - self._environ.items())
        if url and other_server:
            self._wandb.enter_context(client.session(url))
        if request.cwd != self._cwd:
            real_os.chdir(request.cwd)  # In a sandbox, this one leads into the view.
        self._environ, self._cwd = environ, request.cwd
        sys.path[:0] = [entry for entry in request.sys_path if entry not in sys.path]

    def _describe(self, error: BaseException) -> RankOutcome:
        """Turn what the function raised into an outcome."""
        rank = self._link.rank
        if isinstance(error, pytest.xfail.Exception):
            return RankOutcome(rank, "xfailed", error.msg or "")
        if isinstance(error, pytest.skip.Exception):
            return RankOutcome(rank, "skipped", error.msg or "")
        outcome = replace(outcomes.failure(rank, error), at=self._link.ended_at)
        with suppress(Exception):
            outcome = replace(outcome, payload=pickling.dumps(error))
        return outcome


def _call(payload: bytes, device: torch.device) -> bytes:
    """Call a pickled function, and return its pickled result."""
    function, args, kwargs = pickling.loads_in_rank(payload)
    result = function(*args, **kwargs)
    gpu.finish_work(device)  # Another stream may still be writing the result.
    try:
        pickled: bytes = pickling.dumps(result)
    except Exception as error:
        raise TypeError(
            f"the result, a {type(result).__name__}, cannot be sent to the test ({error}); "
            "return plain data or tensors"
        ) from None
    return pickled


def _answer_requests(link: Link, runner: Runner, executor: Executor) -> Exit:
    while not isinstance(request := link.next_request(), Exit):
        if isinstance(request, Setup):
            runner.run_test(request)
        elif isinstance(request, RunFunction):
            executor.execute(request)
        elif isinstance(request, Teardown) and executor.in_test:
            executor.end_test()
        elif isinstance(request, Teardown):
            runner.tear_down_scopes(request)
    return request


class Leftovers:
    """The threads and child processes that are not daemons. Make it before the first test."""

    def __init__(self, rank: int, channel: Channel) -> None:
        self._rank, self._channel = rank, channel
        self._older = {*exiting.running_threads(), *exiting.running_children()}

    def finish(self, seconds: float) -> RankOutcome | None:
        """Wait for them in an interpreter's order. Return a failure that names any which go on."""
        began = time.monotonic()
        if exiting.running_threads():
            exiting.release_threads()
            self._wait(exiting.running_threads, began, seconds)
        if exiting.running_children() and self._older.issuperset(exiting.running_threads()):
            exiting.release_children()
            self._wait(exiting.running_children, began, seconds)
        threads = [thread for thread in exiting.running_threads() if thread not in self._older]
        children = [child for child in exiting.running_children() if child not in self._older]
        names = [f"thread {thread.name!r}" for thread in threads]
        names += [f"child process {child.name!r}" for child in children]
        if not names:
            return None
        waited = min(seconds, round(time.monotonic() - began))
        summary = f"cut off {', '.join(names)}, still running {waited:g} s into the rank's exit"
        details = "\n".join([*map(_describe, threads), _REMEDY])
        return RankOutcome(self._rank, "failed", summary, details=details, at=time.time())

    def _wait(self, running: Callable[[], Sequence[object]], began: float, seconds: float) -> None:
        while left := running():
            # The controller's next word is a second `Exit`, or its own end.
            is_hurried = bool(self._channel.inbox) or self._channel.is_readable(0)
            is_brief = is_hurried or self._older.issuperset(left)
            if time.monotonic() - began >= (min(seconds, _BRIEF_WAIT) if is_brief else seconds):
                return
            time.sleep(_TICK)


def _describe(thread: threading.Thread) -> str:
    frame = stdlib.thread_frames().get(thread.ident or 0)
    stack = "".join(traceback.format_stack(frame)) if frame else ""
    return f"Thread {thread.name!r} was at:\n{stack}"
