"""Starting the clean template: a new interpreter with torch loaded, and none of the user's code."""

import random
import sys
from collections.abc import Mapping

import pytest

from pytest_ddp._common.environment import rank_environ
from pytest_ddp._common.unpatched import os
from pytest_ddp._gpu import devices
from pytest_ddp._process.client import ForkServerClient, python_command

RANK_MODULE = "pytest_ddp._rank.main"
#: With one hash seed, parameters that come from a set pair up across the ranks.
HASH_SEED = {"PYTHONHASHSEED": str(random.SystemRandom().getrandbits(31))}
#: A clean template that was started while collection still went on. Whoever uses it takes it out.
STARTED_EARLY = pytest.StashKey[ForkServerClient | None]()
#: Slow imports that read no rank, so that a clean template may hold them.
_RANK_BLIND = ("wandb",)


def start(environ: Mapping[str, str], *, forks: bool, cuda: bool) -> ForkServerClient:
    """Start it, without waiting. Unless it `forks`, it only starts other interpreters."""
    modules = [RANK_MODULE, "pytest_ddp._rank.worker"]
    modules += [name for name in _RANK_BLIND if name in sys.modules]
    server = ForkServerClient()
    arguments = " ".join(modules) if forks else "", "cuda" if cuda else ""
    command = python_command("pytest_ddp._process.fork_server", *arguments)
    server.spawn_server(command, rank_environ({**HASH_SEED, **environ}, {}, 0))
    return server


def start_early(config: pytest.Config) -> None:
    """Let it import torch on another core, since this process may import for seconds more."""
    environ = os.environ.copy()
    cuda = bool(devices.take_inventory(environ).gpus)
    config.stash[STARTED_EARLY] = start(environ, forks=True, cuda=cuda)

    def close_if_unused() -> None:
        if server := config.stash[STARTED_EARLY]:
            server.close()

    config.add_cleanup(close_if_unused)


def take_early(config: pytest.Config) -> ForkServerClient | None:
    server, config.stash[STARTED_EARLY] = config.stash.get(STARTED_EARLY, None), None
    return server
