"""A rank's life: join the group, answer the controller's requests, exit."""

import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from time import time
from typing import NoReturn

import pytest
import torch

from pytest_ddp._common.errors import summarize
from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat import stdlib
from pytest_ddp._compat.coverage import RankCoverage
from pytest_ddp._config.keys import CONTEXT, item_key
from pytest_ddp._observe.observer import Observer, stay_unobserved
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import Exit, Join, RunFunction, Setup, Teardown
from pytest_ddp._protocol.streams import RankFds
from pytest_ddp._rank.executor import Executor
from pytest_ddp._rank.interrupts import InterruptListener
from pytest_ddp._rank.link import Link
from pytest_ddp._rank.membership import Membership
from pytest_ddp._rank.runner import Runner
from pytest_ddp.checks import single_rank_world


def index(items: Iterable[pytest.Item]) -> dict[str, pytest.Item]:
    """Map the key by which the controller names each test to the test."""
    return {item_key(item): item for item in items}


def work(
    config: pytest.Config, items: dict[str, pytest.Item], join: Join, channel: Channel, fds: RankFds
) -> NoReturn:
    """Be a rank until told to exit. It never returns to the pytest run in the frames below."""
    code = 1
    try:
        _work(config, items, join, channel, fds)
        code = 0
    except BaseException as error:
        summary = f"could not go on: {summarize(error)}"
        details = traceback.format_exc()
        channel.send(
            RankOutcome(join.rank, "failed", summary, details=details, at=time(), fatal=True)
        )
    finally:
        os._exit(code)


def _work(
    config: pytest.Config, items: dict[str, pytest.Item], join: Join, channel: Channel, fds: RankFds
) -> None:
    _adopt_settings(config, join)
    observer = _start_observer(join, fds)
    membership = Membership(join, observer)
    config.stash[CONTEXT] = membership.context
    single_rank_world.follow(membership.context)
    interrupts = InterruptListener(Channel.from_fd(fds.interrupts), membership.sockets)
    link = Link(join, channel, interrupts, observer)
    membership.connect()
    coverage = RankCoverage(join.coverage) if join.coverage else None
    runner = Runner(items, link, membership, observer, coverage, join.relay_port)
    executor = Executor(link, membership, join.variables, coverage)
    config.pluginmanager.register(runner, "ddp-runner")
    config.pluginmanager.register(runner.isolation, "ddp-isolation")
    link.answer(RankOutcome(join.rank, "passed"))
    _answer_requests(link, runner, executor)
    if coverage is not None:
        coverage.save()
    stdlib.run_exit_handlers()


def _adopt_settings(config: pytest.Config, join: Join) -> None:
    """Give this process the variables, the thread count and the temporary folder of its rank."""
    os.environ.update(join.variables)  # Again, since a spawned rank's conftest may have set some.
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    torch.set_num_threads(max(1, int(threads)) if threads.isdecimal() else 1)
    if join.basetemp is not None:
        compat.set_basetemp(config, Path(join.basetemp))


def _start_observer(join: Join, fds: RankFds) -> Observer | None:
    if not join.check_collectives:
        stay_unobserved()
        return None
    observer = Observer(fds.journal, join.rank, join.world_size)
    observer.start()
    return observer


def _answer_requests(link: Link, runner: Runner, executor: Executor) -> None:
    while not isinstance(request := link.next_request(), Exit):
        if isinstance(request, Setup):
            runner.run_test(request)
        elif isinstance(request, RunFunction):
            executor.execute(request)
        elif isinstance(request, Teardown) and executor.in_test:
            executor.end_test()
        elif isinstance(request, Teardown):
            runner.tear_down_scopes(request)
