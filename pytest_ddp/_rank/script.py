"""The way into a process that the controller starts for a script."""

import faulthandler
from typing import NoReturn

from pytest_ddp import _virtual
from pytest_ddp._common.unpatched import os
from pytest_ddp._protocol.channel import (
    STACK_SIGNAL,
    RankFds,
    take_descriptors,
)
from pytest_ddp._protocol.requests import RunScript
from pytest_ddp._rank import stray_ranks
from pytest_ddp._rank.script_rank import ScriptRank
from pytest_ddp._sandbox import inside, wandb_account


def main() -> NoReturn:
    """Run the script that the controller names, in a new interpreter or a fork of a warm one."""
    descriptors, channel = take_descriptors()
    fds = RankFds(*descriptors)
    faulthandler.enable(2)
    faulthandler.register(STACK_SIGNAL, fds.stacks)
    request = channel.receive()
    if not isinstance(request, RunScript):
        os._exit(1)
    inside.enter_for_good(request.sandbox, request.store)
    wandb_account.follow_client()
    _virtual.start()
    if request.desk:
        from pytest_ddp._rank.own_ranks import OwnRank  # Other scripts do not pay for it.

        OwnRank(request, channel).run()
    stray_ranks.refuse(request.strays_file)
    ScriptRank(request, channel, fds).run()
