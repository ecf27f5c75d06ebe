"""Telling a process that lacks this one's tests how to collect them for itself."""

from collections.abc import Iterable
from dataclasses import replace

import pytest

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import plugins
from pytest_ddp._config.keys import COLLECTED, OPTIONS, READS, file_key, tests_by_function
from pytest_ddp._protocol.requests import CollectionStart, Recollect


def rank_arguments(config: pytest.Config) -> list[str]:
    """Return pytest's arguments for a rank, with the options that decide the tests' names."""
    options = config.stash[OPTIONS]
    given = list(map(os.fspath, config.invocation_params.args))
    if config.stash[READS].reads:  # A rank may know a test's parameters by other ids.
        given = [
            arg.partition("[")[0] if arg in config.args and "::" in arg else arg for arg in given
        ]
    return [
        f"--ddp-world-size={','.join(map(str, options.world_sizes))}",
        f"--ddp-max-world-size={options.max_world_size}",
        *given,
    ]


def recollect(config: pytest.Config, args: list[str], wanted: Iterable[pytest.Item]) -> Recollect:
    """Return the request to collect the files of the `wanted` tests."""
    files, reads = {file_key(item) for item in wanted}, config.stash[READS]
    request = Recollect(
        args=args,
        files=sorted(files),
        workerinput=getattr(config, "workerinput", None),
        options=plugins.drawn_options(config),
    )
    if not reads.reads:
        return request
    shares_draws = config.stash[OPTIONS].start_method != "spawn"
    start = CollectionStart(
        variables=reads.changed_variables,
        seeds=reads.seeds if shares_draws else {},
        tests=tests_by_function(i for i in config.stash[COLLECTED] if file_key(i) in files),
    )
    return replace(request, start=start)
