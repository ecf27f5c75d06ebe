"""Undoing what a test leaves behind, while keeping what wider-scoped fixtures set."""

import random
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy
import pytest
import torch

from pytest_ddp._common.modules import seed_for
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.pytest import HooksOnly
from pytest_ddp._compat.stdlib import raw_environ
from pytest_ddp._probe.observer import Observer
from pytest_ddp._rank import gpu
from pytest_ddp._rank.membership import Membership

_CURRENT_TEST = b"PYTEST_CURRENT_TEST"


class Isolation(HooksOnly):
    """The plugin that restores process-wide state after each test.

    Pytest sets fixtures up widest first, and tears them down in reverse:

    session and module fixtures
        snapshot
            function fixtures, the body, their teardown
        restore
    teardown of module and session fixtures
    """

    def __init__(self, membership: Membership, observer: Observer) -> None:
        self._observer = observer
        self._membership = membership
        self.generators = Generators(membership.context.rank)
        self._baseline: Snapshot | None = None

    def enter_function_scope(self, item: pytest.Item) -> None:
        """Take the snapshot, unless this test has taken it already."""
        if self._baseline is None:
            self._baseline = Snapshot.take()
            self._membership.fixtures_made_group()
            item.addfinalizer(self._leave_function_scope)

    def _leave_function_scope(self) -> None:
        baseline, self._baseline = self._baseline, None
        assert baseline is not None
        baseline.restore()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Let a wider fixture keep what it changes, and own the calls and threads it starts."""
        __tracebackhide__ = True
        if request.scope == "function":
            self.enter_function_scope(request.node)
            return (yield)
        # There is a baseline already if `getfixturevalue` asked for this fixture late.
        before = self._baseline and Snapshot.take()
        generators, depth = RandomState.now(), len(request.node.listchain())
        try:
            with self._observer.owned_by(depth):
                return (yield)
        finally:
            self.generators.pin_changes(fixturedef, generators)
            if self._baseline and before:
                self._baseline.absorb(before, Snapshot.take())

    def pytest_fixture_post_finalizer(self, fixturedef: "pytest.FixtureDef[Any]") -> None:
        self.generators.unpin(fixturedef)


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _chdir(path: str | None) -> None:
    if path is not None and os.path.isdir(path):
        os.chdir(path)


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """Return a reader and a writer for one attribute."""
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _default_device() -> torch.device:
    try:
        return torch.get_default_device()
    except AttributeError:  # torch 2.6 raises this once the default has been set back to None.
        return torch.device("cpu")


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # Set through the per-backend interface, which this one cannot read.
        return None


#: How to read and to write each setting.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (_cwd, _chdir),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_default_device, lambda d: torch.set_default_device(None if d.type == "cpu" else d)),
    (gpu.current_stream, gpu.select_stream),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (_matmul_precision, lambda value: torch.set_float32_matmul_precision(value or "highest")),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.cudnn, "deterministic"),
]


@dataclass
class Snapshot:
    """The environment, the working folder and torch's global switches at one moment."""

    environ: dict[bytes, bytes]
    values: list[Any]

    @classmethod
    def take(cls) -> "Snapshot":
        return cls(raw_environ(), [read() for read, _ in _SETTINGS])

    def restore(self) -> None:
        """Put everything back, but for the variable by which pytest names the running test."""
        environ = raw_environ()
        if _CURRENT_TEST in environ:
            self.environ[_CURRENT_TEST] = environ[_CURRENT_TEST]
        for name in environ.keys() - self.environ.keys():
            os.environb.pop(name, None)
        os.environb.update(self.environ.items() - environ.items())
        for (read, write), value in zip(_SETTINGS, self.values, strict=True):
            if read() != value:
                write(value)

    def absorb(self, before: "Snapshot", after: "Snapshot") -> None:
        """Make the changes from `before` to `after` part of this snapshot."""
        for name in before.environ.keys() - after.environ.keys():
            self.environ.pop(name, None)
        self.environ.update(after.environ.items() - before.environ.items())
        changes = zip(self.values, before.values, after.values, strict=True)
        self.values = [own if old == new else new for own, old, new in changes]


class Generators:
    """Seeds the global random generators by test and rank.

    Forked ranks start with equal generators, so their models would start equal too, and a
    missing broadcast would go unseen. A generator that a wider-scoped fixture has seeded
    instead starts each test where that fixture left it.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pinned: dict[object, RandomState] = {}

    def seed(self, nodeid: str, mode: str) -> None:
        """Seed the generators for this test, then restore those that fixtures have pinned."""
        if mode == "off":
            return
        seed = seed_for(nodeid, self._rank, mode)
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        numpy.random.seed(seed)
        for state in self._pinned.values():
            state.restore()

    def pin_changes(self, owner: object, before: RandomState) -> None:
        """Start each test where `owner` has left the generators that it changed since `before`."""
        changed = RandomState.now().changed_since(before)
        # Building a model draws from torch's generator, and that alone must not pin it.
        if changed.torch_seed is None:
            changed = replace(changed, cpu=None, cuda=None)
        self._pinned[owner] = changed

    def unpin(self, owner: object) -> None:
        self._pinned.pop(owner, None)
