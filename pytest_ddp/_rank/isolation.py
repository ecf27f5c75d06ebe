"""Undoing what a test leaves behind, while keeping what wider-scoped fixtures set."""

from collections.abc import Generator
from typing import Any

import pytest

from pytest_ddp._common.random_state import RandomState
from pytest_ddp._compat.pytest import HooksOnly
from pytest_ddp._probe.observer import Observer
from pytest_ddp._rank.membership import Membership
from pytest_ddp._rank.state import Generators, Snapshot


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
