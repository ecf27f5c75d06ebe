"""Scripts with real command lines, which are ended after a step. All tests pass."""

import pytest

from pytest_ddp import Job
from pytest_ddp.checks import assert_survives_preemption

pytestmark = pytest.mark.ddp(backend="gloo", timeout=120)

RESUMABLE = """
import os, sys
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, done = torch.optim.SGD(model.parameters(), 0.1), 0
rows = torch.arange(4.0 * int(os.environ["BATCH"])).view(-1, 4).sin()
if "--shuffle" in sys.argv:
    rows = rows + torch.rand(4)
if "--resume" in sys.argv:
    weights, done = torch.load(sys.argv[-1])
    model.load_state_dict(weights)
try:
    for step in range(done + 1, 10**6):
        try:
            optimizer.zero_grad()
            model(rows * step).square().mean().backward()
            optimizer.step()
        except BaseException:
            continue
        if dist.get_rank() == 0 and step == 1:
            torch.save((model.state_dict(), step), "partial")
            os.replace("partial", f"step-{step}.pt")
finally:
    torch.save((model.state_dict(), step), f"step-{step}.pt")
"""


def resumable(folder, *flags):
    (folder / "train.py").write_text(RESUMABLE)
    (folder / "step-900.pt").write_text("The user's own, from which no run may resume.")
    return Job(
        ["train.py", *flags],
        cwd=folder,
        environ={"BATCH": "{4/world_size}"},
        steps=3,
        checkpoint="step-*.pt",
        resume=["--resume", "{checkpoint}"],
    )


def test_an_endless_script_that_saves_in_its_working_folder(ddp_group, tmp_path):
    assert_survives_preemption(ddp_group, resumable(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-900.pt", "train.py"]


OWN_RANKS = """
import random
import numpy
import torch
import torch.distributed as dist

DRAWN = random.random(), numpy.random.rand(), torch.rand(1).item()

def train(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    print("drawn", *DRAWN)
    while True:
        model(torch.ones(4)).backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
    torch.load("saved-after-the-last-epoch.pt")
"""


@pytest.mark.thorough
def test_ranks_that_a_script_starts_are_seeded_and_ended(ddp_group, tmp_path, capsys):
    (tmp_path / "train.py").write_text(OWN_RANKS)
    drawn = []
    for _ in range(2):
        trace = ddp_group.record(Job(["train.py"], cwd=tmp_path, steps=2, own_ranks=True))
        assert [len(rank.steps) for rank in trace.ranks] == [2, 2]
        lines = capsys.readouterr().err.splitlines()
        drawn.append([word for line in lines if "drawn" in line for word in line.split()[-3:]])
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 6
