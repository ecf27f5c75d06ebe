"""`wandb.log` raises BrokenPipeError under torchrun, and it looks like a distributed fault.

The client hands its rows to a service process. Once that is gone, rank 0 dies of its next log,
and all that the other ranks see is a closed connection. Today the error is ConnectionResetError.
The report does not show why the service went away; killing it gives the same symptom.

The launches have 2 or 3 ranks, whatever `--ddp-world-size` says.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wandb
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_ddp import GroupHandle, RankError, RegressionCase, WandbServer
from pytest_ddp.regressions.old_releases import wandb_0_15
from pytest_ddp.regressions.training import own_device
from pytest_ddp.strategies import RankEnvironment, rank_environments

pytestmark = [
    pytest.mark.ddp(world_size=2),
    pytest.mark.ddp_case(
        report="https://github.com/NVlabs/neuralangelo/issues/84",
        package="wandb",
        affected=["0.15.8", "0.32"],
        releases=[wandb_0_15("0.15.8")],
    ),
]
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

EPOCHS = 6
launches = rank_environments(["torchrun", "sbatch-torchrun", "srun-torchrun"], max_world_size=3)
#: The epoch in which the service dies. Release 0.15.8 silently loses the first row after that and
#: raises only at the second, so it is never the last epoch.
deaths = st.integers(1, EPOCHS - 1)


def train(server: WandbServer, dies_in: int, log: Callable[[dict[str, Any]], object]) -> None:
    """Train while rank 0 logs each epoch with `log`, and kill its service in epoch `dies_in`."""
    device = own_device()
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, device=device))
    if dist.get_rank() == 0:
        wandb.init()
    for epoch in range(1, EPOCHS + 1):
        loss = model(torch.randn(4, 2, device=device)).square().mean()
        loss.backward()
        if dist.get_rank() == 0:
            if epoch == dies_in:
                kill_the_service(server)
            log({"epoch": epoch, "loss": loss.item()})
    dist.barrier()


def kill_the_service(server: WandbServer) -> None:
    """Kill this process's wandb service, once it has read everything that was sent to it.

    `run.status()` waits for that. With unread data, the socket would be reset rather than closed.
    """
    assert wandb.run is not None
    wandb.run.status()
    server.kill_client_service()


def log_plainly(row: dict[str, Any]) -> None:
    wandb.log(row)


def log_or_reconnect(row: dict[str, Any]) -> None:
    """Log a row, and resume the run with a new service if the old one has died.

    This is the remedy. Rows that the dead service had not yet sent stay lost.
    """
    run = wandb.run
    assert run is not None
    try:
        run.log(row)
    except ConnectionError:
        with suppress(Exception):
            wandb.teardown()
        wandb.init(id=run.id, resume="must").log(row)


@settings(seeded, max_examples=2)
@given(launch=launches, dies_in=deaths)
@example(launch=RankEnvironment("torchrun", 2), dies_in=4)
def test_the_log_on_rank_0_is_the_first_cause(
    ddp_case: RegressionCase,
    ddp_group: GroupHandle,
    wandb_server: WandbServer,
    launch: RankEnvironment,
    dies_in: int,
) -> None:
    wandb_server.reset()
    error = "BrokenPipeError" if ddp_case.version_is("0.15") else "ConnectionResetError"
    with ddp_case.reproduces(RankError, match=f"^rank 0: {error}") as replay:
        ddp_group.using(env=launch).run(train, wandb_server, dies_in, log_plainly)
    if replay.error is not None:
        assert list(replay.error.failures) == [0], "a rank that only lost its peer was blamed"
        assert "in log_plainly" in replay.error.failures[0].traceback
        assert wandb_server.assert_single_run().exit_code is None


def test_finish_fails_too(
    ddp_case: RegressionCase, ddp_group: GroupHandle, wandb_server: WandbServer
) -> None:
    def finish_without_the_service() -> None:
        run = wandb.init()
        kill_the_service(wandb_server)
        run.finish()

    # The first write to the dead service succeeds. If it is finish's, release 0.15.8 exits without
    # a word; if one of the client's polling threads came first, finish raises.
    old = "exited with code 255|BrokenPipeError"
    error = old if ddp_case.version_is("0.15") else "ConnectionResetError"
    with ddp_case.reproduces(RankError, match=f"^rank 0: .*({error})"):
        ddp_group.using(world_size=1).run(finish_without_the_service)


@settings(seeded, max_examples=3)
@given(dies_in=deaths)
@example(dies_in=4)
def test_remedy_is_to_tear_down_and_resume(
    ddp_case: RegressionCase, ddp_group: GroupHandle, wandb_server: WandbServer, dies_in: int
) -> None:
    if ddp_case.version_is("0.15"):
        pytest.skip("this release cannot recover within the process")
    wandb_server.reset()
    ddp_group.run(train, wandb_server, dies_in, log_or_reconnect)
    ddp_group.run(lambda: wandb.finish())
    run = wandb_server.assert_single_run()
    assert (run.rank, run.exit_code) == (0, 0)
    rest = list(range(dies_in, EPOCHS + 1))
    assert [row["epoch"] for row in run.history][-len(rest) :] == rest
