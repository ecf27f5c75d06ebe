"""On a torch whose private APIs have moved, only the tests that asked for a feature fail."""

import subprocess
import sys

import pytest

TESTS = """
    import pytest, torch, torch.distributed as dist
    from pytest_ddp import virtual_devices

    def test_sound(ddp):
        dist.all_reduce(tensor := torch.ones(1, device=ddp.device))
        assert tensor == 2

    def test_broken(ddp):
        assert ddp.rank == 0
        dist.barrier()

    def test_next(ddp):
        assert ddp.gather(ddp.rank) == [0, 1]

    @pytest.mark.parametrize("again", [0, 1])
    @pytest.mark.ddp(check_collectives=True)
    def test_diagnosed(ddp, again):
        dist.barrier()

    @pytest.mark.parametrize("again", [0, 1])
    @pytest.mark.ddp(check_sync=True)
    def test_synced(ddp, again):
        pass

    def test_virtual():
        with virtual_devices(2):
            pass
"""
MOVES = {
    "at the start": """
        import importlib, torch._dynamo, torch.distributed.distributed_c10d as c10d
        from torch.nn.parallel import DistributedDataParallel

        helper = c10d._new_process_group_helper
        c10d._new_process_group_helper = lambda *args, **kwargs: helper(*args, **kwargs)
        del torch._C._dispatch_keyset_full_after, DistributedDataParallel._ddp_init_helper
        del importlib.import_module("torch.distributed.rendezvous")._create_c10d_store
        del importlib.import_module("torch.nn.parallel.data_parallel")._get_all_device_indices
    """,
    "in a call": """
        import torch.distributed as dist

        del dist.ProcessGroup.unbox
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("when", MOVES)
def test_the_verdicts_stand(project, when):
    project.write("conftest.py", MOVES[when])
    project.write("test_it.py", TESTS)
    run = project.run("--ddp-timeout=60")
    run.expect("test_sound", "passed")
    run.expect("test_broken", "failed", "rank 1: assert 1 == 0")
    run.expect("test_next", "passed")
    assert "has turned off the diagnosis of collectives, since a private API" in run.output
    assert "a bug in pytest-ddp" not in run.output
    for again in (0, 1):
        run.expect(f"test_diagnosed[{again}]", "failed", "has turned off the diagnosis")
    if when == "at the start":
        for again in (0, 1):
            run.expect(f"test_synced[{again}]", "failed", "has turned off check_sync")
        assert "has turned off the rendezvous on loopback" in run.output
        run.expect("test_virtual", "failed", "has turned off virtual_devices")


WALKS_A_BUSY_THREAD = """
import gc, threading, time
from pytest_ddp._compat import stdlib

class Slow:
    def __del__(self):
        time.sleep(0.0001)  # It lets the other thread run, which leaves its frames.

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def descend_in_larger_frames(depth, a=1, b=2, c=3, d=4, e=5):
    return descend_in_larger_frames(depth - 1) if depth else time.sleep(0)

def work():
    while True:
        descend(20)
        descend_in_larger_frames(20)

threading.Thread(target=work, daemon=True).start()
for threshold in [*range(3, 23)] * 50:
    gc.collect(0)
    cycle = Slow()
    cycle.itself = cycle
    del cycle
    gc.set_threshold(threshold)
    time.sleep(0)
    for frame in stdlib.thread_frames().values():
        stdlib.runs_a_job(frame)
    assert gc.isenabled()
"""


def test_another_threads_stack_can_be_walked_while_garbage_is_collected():
    run = subprocess.run([sys.executable, "-c", WALKS_A_BUSY_THREAD], timeout=120, check=False)
    assert run.returncode == 0
