"""A rank's life: join the group, answer the controller's requests, exit."""

import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from time import time
from typing import NoReturn

import pytest
import torch

from pytest_ddp._compat import pytest as compat
from pytest_ddp._compat import stdlib
from pytest_ddp._compat.coverage import RankCoverage
from pytest_ddp._config.keys import CONTEXT, item_key
from pytest_ddp._observe.journal import Journal
from pytest_ddp._observe.observer import Recorder
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.messages import Execute, Exit, Join, Outcome, Setup, Teardown
from pytest_ddp._protocol.streams import RankFds
from pytest_ddp._rank import outcomes
from pytest_ddp._rank.executor import Executor
from pytest_ddp._rank.interrupts import InterruptListener
from pytest_ddp._rank.link import Link
from pytest_ddp._rank.membership import Membership
from pytest_ddp._rank.runner import Runner
from pytest_ddp.checks import single_rank_world


def index(items: Iterable[pytest.Item]) -> dict[str, pytest.Item]:
    return {item_key(item): item for item in items}


def work(
    config: pytest.Config, items: dict[str, pytest.Item], join: Join, channel: Channel, fds: RankFds
) -> NoReturn:
    """Never returns: the frames below belong to a pytest run that must not go on."""
    code = 1
    try:
        _work(config, items, join, channel, fds)
        code = 0
    except BaseException as error:
        summary = f"could not go on: {outcomes.summarize(error)}"
        details = traceback.format_exc()
        channel.send(Outcome(join.rank, "failed", summary, details=details, at=time(), fatal=True))
    finally:
        os._exit(code)


def _work(
    config: pytest.Config, items: dict[str, pytest.Item], join: Join, channel: Channel, fds: RankFds
) -> None:
    os.environ.update(join.launcher)  # Again, since a spawned rank's conftest may have set some.
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    torch.set_num_threads(max(1, int(threads)) if threads.isdecimal() else 1)
    if join.basetemp is not None:
        compat.set_basetemp(config, Path(join.basetemp))
    recorder = None
    if join.check_collectives:
        recorder = Recorder(Journal(fds.journal), join.rank, join.world_size)
    membership = Membership(join, recorder)
    config.stash[CONTEXT] = membership.context
    single_rank_world.follow(membership.context)
    watcher = InterruptListener(Channel.from_fd(fds.interrupts), membership.sockets, recorder)
    link = Link(join.rank, channel, watcher)
    membership.connect()
    coverage = RankCoverage(join.coverage) if join.coverage else None
    runner = Runner(items, link, membership, coverage, join.relay_port)
    executor = Executor(link, membership, join.launcher, coverage)
    config.pluginmanager.register(runner, "ddp-runner")
    config.pluginmanager.register(runner.isolation, "ddp-isolation")
    link.tell(Outcome(join.rank, "passed"))
    _answer_requests(link, runner, executor)
    if coverage is not None:
        coverage.save()
    stdlib.run_exit_handlers()


def _answer_requests(link: Link, runner: Runner, executor: Executor) -> None:
    while not isinstance(request := link.next_request(), Exit):
        if isinstance(request, Setup):
            runner.run_test(request)
        elif isinstance(request, Execute):
            executor.execute(request)
        elif isinstance(request, Teardown) and executor.in_test:
            executor.end_test()
        elif isinstance(request, Teardown):
            runner.unwind(request)
