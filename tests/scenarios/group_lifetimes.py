"""Sound tests that lose a race in torch, as a Gloo group is made or freed."""

import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def keep_a_worker_busy(group):
    """Leave a worker of rank 0's in Python code, as one is for a moment after any collective."""
    has_begun = threading.Event()

    def callback(_):
        has_begun.set()
        time.sleep(0.2)

    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().then(callback)
        dist.send(torch.ones(1), 1)
        assert has_begun.wait(60)
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(torch.ones(1), group=group)


def train(*, in_a_cycle=False):
    dist.init_process_group("gloo")
    group = weakref.ref(dist.group.WORLD)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.ones(4)).backward()
    model.itself = [model] * in_a_cycle
    keep_a_worker_busy(None)
    dist.destroy_process_group()
    return group


@pytest.mark.ddp(init=False, check_collectives=False)
def test_the_collector_frees_the_model(ddp):
    gc.freeze()  # So that the collection is quick.
    group = train(in_a_cycle=True)
    gc.collect()
    assert group() is None


def test_a_subgroup_ends_with_its_model(ddp):
    group = dist.new_group([0, 1])
    model = DistributedDataParallel(torch.nn.Linear(4, 1), process_group=group)
    keep_a_worker_busy(group)
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    del model
    assert group() is None


def test_no_rank_can_leave_while_another_connects(ddp, ddp_tmp_path, monkeypatch):
    connect = dist.ProcessGroupGloo.__init__

    def connect_slowly(*args, **kwargs):
        connect(*args, **kwargs)
        time.sleep(0.2 * ddp.rank)
        (ddp_tmp_path / f"connected{ddp.rank}").touch()

    monkeypatch.setattr(dist.ProcessGroupGloo, "__init__", connect_slowly)
    dist.new_group([0, 1])
    assert len(list(ddp_tmp_path.glob("connected*"))) == 2


def test_main_returns(ddp_group, tmp_path):
    source = f"import runpy, torch\nrunpy.run_path({__file__!r}, run_name='__main__')"
    (tmp_path / "train.py").write_text(source)
    ddp_group.run_script(tmp_path / "train.py")


if __name__ == "__main__":
    assert train()() is None
