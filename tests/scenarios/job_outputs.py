"""What the jobs of `assert_same_training` leave, return and log. Every test here passes."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp.checks import assert_same_training

pytestmark = pytest.mark.ddp(backend="gloo", timeout=120)
ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def job(folder, after):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step, rows in enumerate(ROWS.split(8)):
        optimizer.zero_grad()
        model(rows[dist.get_rank() :: dist.get_world_size()]).square().mean().backward()
        optimizer.step()
        result = after(model, optimizer, step)
    return result


def passes(group, *, after, options=None):
    assert_same_training(group, partial(job, after=after), **(options or {}))


def fails(group, *patterns, **parts):
    with pytest.raises(AssertionError, match="(?s)" + ".*".join(patterns)):
        passes(group, **parts)


def test_results(ddp_group):
    def results(model, optimizer, step):
        found = {
            "time_embed": model.module[0].bias.detach() * dist.get_world_size(),
            "took": time.time_ns(),
        }
        return found if dist.get_rank() == 0 else None

    fails(ddp_group, "time_embed that rank 0 returns differs", after=results)
    with pytest.warns(UserWarning, match="left out what seems to be measured.*took"):
        passes(ddp_group, after=results, options={"ignore": ["time_*"]})


def test_logged_rows(ddp_group, wandb_server):
    def log(model, optimizer, step, everywhere=False, seen=lambda: 8):
        import wandb

        if everywhere or dist.get_rank() == 0:
            run = wandb.run or wandb.init()
            run.log({"train": {"seen": seen() * (step + 1)}, "step_time": dist.get_world_size()})

    passes(ddp_group, after=log)
    local = partial(log, seen=lambda: 8 // dist.get_world_size())
    fails(ddp_group, "train.seen at step 0 is 4 at world size 2, and 8", "share", after=local)
    fails(ddp_group, "the number of W&B runs is 2", after=partial(log, everywhere=True))
