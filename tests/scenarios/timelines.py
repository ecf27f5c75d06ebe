"""Failures to draw timelines of. Every test here fails, but for the last."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import Fault

pytestmark = pytest.mark.ddp(backend="gloo")
MARKUP = "</script><img src=x onerror=\"document.title='run'\">$data"


@pytest.mark.ddp(world_size=3)
def test_deadlock(ddp):
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(40):
        loss = model(torch.randn(8, 4)).square().mean()
        loss.backward()
        optimizer.step()
        if step < 39 or ddp.rank != 1:
            dist.all_reduce(loss.detach())


@pytest.mark.ddp(explore=True)
def test_race(ddp, ddp_tmp_path):
    dist.barrier()
    if ddp.rank == 0:
        torch.save(torch.ones(1), ddp_tmp_path / "best.pt")
    else:
        time.sleep(0.5)
    torch.load(ddp_tmp_path / "best.pt")


@pytest.mark.ddp(world_size=4)
def test_pipeline(ddp):
    """The third stage runs one backward pass too few."""
    rank, values = ddp.rank, torch.ones(2, 16)
    for _ in range(4):
        if rank > 0:
            dist.recv(values, rank - 1)
        if rank < 3:
            dist.send(values, rank + 1)
    for _ in range(3 if rank == 2 else 4):
        if rank < 3:
            dist.recv(values, rank + 1)
        if rank > 0:
            dist.send(values, rank - 1)


@pytest.mark.ddp(inject=Fault("inf", step=2, rank=1))
def test_overflow(ddp):
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        model(torch.ones(4)).backward()
        work = dist.all_reduce(torch.ones(3), async_op=True)
        optimizer.step()
        work.wait()
    assert model.module.weight.isfinite().all()


@pytest.mark.parametrize("name", [MARKUP])
def test_markup(ddp, ddp_tmp_path, name):
    (ddp_tmp_path / f"<b>{ddp.rank}").touch()
    dist.barrier()
    assert not ddp.rank, name


def test_driven(ddp_group):
    def reduce():
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)

    ddp_group.run(reduce)


def test_script(ddp_group, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(1)); dist.get_rank() and dist.barrier()\n"
    )
    ddp_group.run_script(tmp_path / "train.py")


@pytest.mark.ddp(check_collectives=False)
def test_unobserved(ddp):
    assert ddp.rank == 0


def test_passes(ddp):
    dist.barrier()
