"""A rank's life: join the group, answer the controller's requests, exit."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import pytest
import torch

from pytest_ddp._common.environment import replace_environ, update_environ
from pytest_ddp._common.errors import summarize
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._compat import exiting, plugins
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat.coverage import RankCoverage
from pytest_ddp._config.keys import CONTEXT
from pytest_ddp._debug.debugger import RankDebugger
from pytest_ddp._probe.groups import guard_groups
from pytest_ddp._probe.observer import stay_unobserved
from pytest_ddp._probe.probe import Probe
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import Exit, Join, RunFunction, Setup, Teardown
from pytest_ddp._protocol.streams import RankFds
from pytest_ddp._rank.collected import CollectedTests
from pytest_ddp._rank.executor import Executor
from pytest_ddp._rank.interrupts import InterruptListener
from pytest_ddp._rank.leftovers import Leftovers
from pytest_ddp._rank.link import Link
from pytest_ddp._rank.membership import Membership
from pytest_ddp._rank.runner import Runner
from pytest_ddp._sandbox import inside
from pytest_ddp.checks import single_rank_world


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
