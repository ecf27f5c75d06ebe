"""Declaring and reading the command-line options and their ini keys, and refusing bad ones."""

import os
import re
from argparse import ArgumentError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config import settings, values
from pytest_ddp._config.keys import IS_RANK, LAUNCH, LAUNCH_PROBLEM, OPTIONS
from pytest_ddp._config.launch import Launch, detect, has_terminal
from pytest_ddp._config.settings import Options, SettingError

_VALUES = {
    "world-size": ("N[,N...]", "ranks per test; several sizes run each test at each (default: 2)"),
    "backend": ("auto|gloo|nccl", "auto is NCCL if every rank can have a GPU, else Gloo"),
    "timeout": ("SECONDS", "time limit per test, 0 for none (default: pytest-timeout's, else 300)"),
    "seed": (
        "rank|same|off",
        "how each test seeds the ranks' generators (default: rank, each its own)",
    ),
    "accept": ("CODE[,CODE...]", "the codes of findings that fail no test"),
    "explore-limit": ("N", f"the most orders to try for a test (default: {Options.explore_limit})"),
    "replay-order": ("CODE", "run each test again, under the order that a report on a race names"),
    "debug-rank": ("N", "the only rank that stops at a breakpoint, and that --pdb enters"),
    "timeline": ("FOLDER", "write a page of what all ranks did there, for each test that fails"),
    "start-method": ("auto|fork|spawn", "auto forks ranks from a warm template where it is safe"),
    "max-world-size": ("N", "the largest world size to accept (default: 64)"),
    "device": ("auto|cpu|cuda", "where ddp.device is; cuda with Gloo gives Gloo CUDA tensors"),
    "gpu-wait": ("SECONDS", "how long to wait for GPUs that other runs hold (default: 1800)"),
    "lease-dir": ("FOLDER", f"where runs on a host lease GPUs (default: {Options.lease_dir})"),
    "launcher": ("auto|env|none", "auto follows torchrun, srun and mpirun; env follows RANK"),
    "node-wait": ("SECONDS", "how long a launcher's processes wait for each other (default: 120)"),
    "release-cache": ("FOLDER", "where old releases are installed (default: in pytest's cache)"),
}
_FLAGS = {
    "fresh": "give every test processes of its own",
    "check-sync": "fail a test whose DDP replicas differ after an optimizer step",
    "check-data": "fail a test whose ranks or workers train on the same samples, or in one order",
    "check-rng": "fail a test whose ranks or workers train on the same random numbers",
    "explore": "run each test that passes again, under other legal orders of its ranks",
    "allow-network": "let the runs that a check repeats or kills connect to other hosts",
    "allow-wandb": "give ranks and scripts your W&B key and mode, in place of logging offline",
    "all": "run every test on ranks, except those with the no_ddp marker",
    "strict": "fail a test in which a check compared nothing, or a feature turned itself off",
    "require-gpus": "fail a test that lacks GPUs, and do not skip it or move it to the CPU",
    "share-gpu": "put several ranks on one GPU where there are too few",
    "releases": "also run each regression case on the old releases that it names, installing them",
}
_CLASH = (
    "a conftest or another plugin has an option that clashes with pytest-ddp's {}; "
    "rename it, or turn pytest-ddp off with `-p no:ddp`"
)


def declare(parser: pytest.Parser) -> None:
    """Add each option, and an ini key of the same name."""
    group = parser.getgroup("ddp", "tests on several torch.distributed ranks")
    with _explaining_clash():
        for name, (metavar, text) in _VALUES.items():
            group.addoption(f"--ddp-{name}", metavar=metavar, help=text)
            parser.addini(values.key(name), text, default=None)
        for name, text in _FLAGS.items():
            group.addoption(f"--ddp-{name}", action="store_true", help=text)
            parser.addini(values.key(name), text, type="bool", default=False)


def read(config: pytest.Config) -> None:
    """Put the options, and the launch if there is one, into the stash."""
    try:
        mode = settings.one_of(*values.text(config, "launcher", "auto"), settings.LAUNCHER_MODES)
        launch = None if IS_RANK in config.stash else _detect(config, mode)
        if launch is not None:
            config.stash[LAUNCH] = launch
        config.stash[OPTIONS] = _read(config, launch)
    except SettingError as error:
        raise pytest.UsageError(str(error)) from None


def any_is_set(config: pytest.Config) -> bool:
    """Say whether the command line or the ini file gives any option of the plugin."""
    given = (config.getoption(values.key(name)) is not None for name in _VALUES)
    in_file = (compat.ini_value(config, values.key(name))[0] is not None for name in _VALUES)
    return any(given) or any(in_file) or any(values.flag(config, name) for name in _FLAGS)


def explain_clashes(parser: pytest.Parser, manager: pytest.PytestPluginManager) -> None:
    """From now on, refuse a plugin or a conftest that declares an option of the same name."""
    register = manager.register

    def register_unless_clashing(plugin: object, name: str | None = None) -> str | None:
        with _explaining_clash():
            registered = register(plugin, name)
        if hasattr(plugin, "pytest_addoption"):
            _require_own_destinations(parser)
        return registered

    _require_own_destinations(parser)
    vars(manager)["register"] = register_unless_clashing


@contextmanager
def _explaining_clash() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ValueError) as error:
        is_clash = re.search("conflicting option|already (added|used)", str(error))
        if is_clash and (name := re.search(r"--ddp-[\w-]+", str(error))):
            raise pytest.UsageError(_CLASH.format(name[0])) from None
        raise


def _require_own_destinations(parser: pytest.Parser) -> None:
    """Refuse a second option with one of our names, or with the same place in `config.option`.

    pytest 9.2 notices both at once, and older releases later or never.
    """
    ours = {values.key(name): f"--ddp-{name}" for name in (*_VALUES, *_FLAGS)}
    seen: set[str] = set()
    for destination, spellings in compat.options_by_destination(parser):
        clashing = {ours.get(destination, ""), *spellings}.intersection(ours.values())
        for name in clashing & seen:
            raise pytest.UsageError(_CLASH.format(name))
        seen |= clashing


def _detect(config: pytest.Config, mode: str) -> Launch | None:
    """Read the launch. One that cannot be read is refused only once a test needs ranks."""
    try:
        return detect(os.environ, mode, at_terminal=has_terminal())
    except SettingError as error:
        if mode == "env":
            raise
        config.stash[LAUNCH_PROBLEM] = str(error)
        return None


def refuse(config: pytest.Config, marker: str, problems: str) -> None:
    """End the run with a usage error; in an xdist worker, where that would be a crash, fail it."""
    if not hasattr(config, "workerinput"):
        raise pytest.UsageError(problems)
    report = pytest.CollectReport(f"{marker} marker", "failed", problems, [])
    config.hook.pytest_collectreport(report=report)


def _read(config: pytest.Config, launch: Launch | None) -> Options:
    source, text = values.text(config, "max-world-size", str(Options.max_world_size))
    limit = max(
        launch.size if launch else 1, settings.world_size(source, settings.number(text, int))
    )
    sizes = settings.world_sizes(*values.text(config, "world-size", "2"), limit)
    launched = (launch.size,) if launch and not config.getoption("ddp_world_size") else sizes
    most_orders = values.text(config, "explore-limit", str(Options.explore_limit))
    return Options(
        world_sizes=launched,
        driven_sizes=launched if launch and launch.on_one_node else sizes,
        backends=settings.backends(*values.text(config, "backend", "auto")),
        timeout=_seconds(config, "timeout", settings.time_limit),
        seed=settings.one_of(*values.text(config, "seed", "rank"), settings.SEED_MODES),
        accept=settings.finding_codes(*values.text(config, "accept", "")),
        explore=values.flag(config, "explore"),
        explore_limit=settings.count(most_orders[0], settings.number(most_orders[1], int)),
        replay_order=settings.order(*values.text(config, "replay-order", "")),
        debug_rank=settings.rank(*values.text(config, "debug-rank", "")),
        timeline=_timeline_folder(config),
        allow_network=values.flag(config, "allow-network"),
        allow_wandb=values.flag(config, "allow-wandb"),
        all_tests=values.flag(config, "all"),
        strict=values.flag(config, "strict"),
        start_method=settings.one_of(
            *values.text(config, "start-method", "auto"), settings.START_METHODS
        ),
        fresh=values.flag(config, "fresh"),
        max_world_size=limit,
        check_sync=values.flag(config, "check-sync"),
        check_data=values.flag(config, "check-data"),
        check_rng=values.flag(config, "check-rng"),
        device=settings.one_of(*values.text(config, "device", "auto"), settings.DEVICES),
        require_gpus=values.flag(config, "require-gpus"),
        share_gpu=values.flag(config, "share-gpu"),
        gpu_wait=_seconds(config, "gpu-wait") or Options.gpu_wait,
        node_wait=_seconds(config, "node-wait") or Options.node_wait,
        lease_dir=values.folder(config, "lease-dir") or Options.lease_dir,
        releases=values.flag(config, "releases"),
        release_cache=values.folder(config, "release-cache"),
    )


def _timeline_folder(config: pytest.Config) -> str:
    """Refuse a folder that cannot be made now, and not when a test has failed."""
    if folder := values.folder(config, "timeline"):
        source, text = values.text(config, "timeline", "")
        existing = next(
            path for path in (Path(folder), *Path(folder).parents) if os.path.lexists(path)
        )
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise SettingError(
                f"{source} must be a folder that can be written to, got {text!r}, and {existing} "
                "is not one; name another"
            )
    return folder


def _seconds(
    config: pytest.Config, name: str, read: Callable[[str, object], float] = settings.seconds
) -> float | None:
    source, text = values.text(config, name, "")
    return read(source, settings.number(text, float)) if text else None
