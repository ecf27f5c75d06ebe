"""The plugin's fixtures.

`ddp` and `ddp_group` last for the session, so that fixtures of any scope can use them.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ddp import roles
from pytest_ddp.keys import CONTEXT, SHARED_TMP

if TYPE_CHECKING:
    from pytest_ddp import GroupHandle, RankContext


@pytest.fixture(scope="session")
def ddp(pytestconfig: pytest.Config) -> "RankContext":
    """Runs the test on every rank: .rank, .local_rank, .world_size, .device, .backend, .gather."""
    if CONTEXT not in pytestconfig.stash:
        pytest.fail(
            "the `ddp` fixture was requested while an ordinary test was already running; "
            "make it an argument of the test, or add @pytest.mark.ddp",
            pytrace=False,
        )
    return pytestconfig.stash[CONTEXT]


@pytest.fixture(scope="session")
def ddp_group(request: pytest.FixtureRequest) -> "GroupHandle":
    """Drives ranks from an ordinary test: .run(fn), .run_script(path), .using(**settings)."""
    if CONTEXT in request.config.stash:
        pytest.fail(
            "the `ddp_group` fixture was requested inside a rank; make it an argument of the "
            "test, so that the test runs outside the ranks",
            pytrace=False,
        )
    from pytest_ddp.controller.handle import GroupHandle

    return GroupHandle(roles.controller(request.session).driver)


@pytest.fixture
def ddp_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A new folder for this test, the same on every rank."""
    if SHARED_TMP not in request.node.stash:
        factory: pytest.TempPathFactory = request.getfixturevalue("tmp_path_factory")
        return factory.mktemp("ddp-shared-")
    path: Path = request.node.stash[SHARED_TMP]
    path.mkdir(mode=0o700, exist_ok=True)
    return path
