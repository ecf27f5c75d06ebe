import pytest
import torch
import wandb
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp.strategies import CheckpointLayout, ReplicaOutputs

LAYOUT = CheckpointLayout(reentrant=True, crops=2)


def test_ready_twice(ddp):
    LAYOUT.train()


def test_ready_twice_driven(ddp_group):
    ddp_group.run(LAYOUT.train)


def test_unused(ddp):
    inner = nn.Linear(2, 1)
    inner.spare = nn.Linear(1, 1, bias=False)
    model = DistributedDataParallel(inner.to(ddp.device))
    for _ in range(2):
        model(torch.ones(2, device=ddp.device)).backward()


def test_gather():
    ReplicaOutputs({"loss": "float"}).run()


def test_prefix():
    nn.Linear(1, 1).load_state_dict(nn.DataParallel(nn.Linear(1, 1)).state_dict())


def test_pipe(wandb_server):
    run = wandb.init()
    wandb_server.kill_client_service()
    for _ in range(10):
        run.log({"loss": 1})
    run.finish()


def test_watch_twice(wandb_server):
    model, run = nn.Linear(1, 1), wandb.init()
    for _ in range(2):
        run.watch(model, log_graph=True)


def test_watch_and_save(wandb_server, tmp_path):
    wandb.init().watch(model := nn.Linear(1, 1), log="all")
    torch.save(model, tmp_path / "model.pt")


def test_runs(ddp, wandb_server):
    wandb.init().finish()
    ddp.gather(None)
    wandb_server.assert_single_run()


def test_lookalike():
    list(1)


@pytest.mark.ddp
def test_lookalike_on_ranks():
    raise BrokenPipeError


@pytest.mark.ddp(check_sync=True)
def test_check_sync(ddp):
    model = DistributedDataParallel(nn.Linear(2, 1).to(ddp.device))
    model.module(torch.randn(2, device=ddp.device)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_unchanged(ddp):
    test_check_sync(ddp)
