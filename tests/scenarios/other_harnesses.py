"""Tests that were written for torch's classes or for mp.spawn. Those named `broken` fail."""

import os
import sys
import unittest

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.testing._internal import common_distributed as harness

import pytest_ddp

MIXED_OPS = dist.ReduceOp.MIN, dist.ReduceOp.SUM, dist.ReduceOp.SUM
LEFT_BEHIND = []


@pytest.mark.ddp
class TestAsTorchWritesThem(harness.MultiProcessTestCase):
    world_size = 3

    def setUp(self):
        super().setUp()
        os.environ["FROM_THE_PARENT"] = "yes"
        expecting_7 = (
            self.test_an_expected_exit,
            self.test_broken_another_exit,
            self.test_broken_no_exit,
        )
        self.special_return_code_checks = {getattr(m, "__wrapped__", m): 7 for m in expecting_7}
        self._spawn_processes()

    def join(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)

    def test_body(self):
        self.join()
        dist.all_reduce(total := torch.tensor(self.rank))
        assert (total, os.environ["FROM_THE_PARENT"]) == (3, "yes")

    def test_broken_on_one_rank(self):
        assert self.rank != 2, "planted"

    def test_broken_ops(self):
        self.join()
        dist.all_reduce(torch.ones(1), MIXED_OPS[self.rank])

    def test_broken_exit(self):
        sys.exit(self.rank)

    def test_an_expected_exit(self):
        os._exit(7)

    def test_broken_another_exit(self):
        os._exit(8)

    def test_broken_no_exit(self):
        pass

    def test_skipped_by_exit_code(self):
        sys.exit(harness.TEST_SKIPS["small_worldsize"].exit_code)

    def test_skipped_on_one_rank(self):
        self.join()
        if self.rank == 1:
            raise unittest.SkipTest("its own reason")
        dist.barrier()

    @pytest.mark.ddp(world_size=2)
    def test_the_markers_size_wins(self):
        self.join()
        assert self.world_size == dist.get_world_size() == 2


@pytest.mark.ddp(backend="gloo")
class TestHalfMoved(harness.MultiProcessTestCase):
    def test_broken_body_runs(self):
        raise ValueError("it ran")

    def test_attributes(self):
        assert (self.rank, self.world_size) == (dist.get_rank(), dist.get_world_size())

    def test_skipped_by_exit_code(self):
        sys.exit(harness.TEST_SKIPS["no_cuda"].exit_code)


@pytest.mark.ddp
class TestHalfMovedWithItsOwnGroup(harness.MultiProcessTestCase):
    def test_file_name(self):
        method = f"file://{self.file_name}"
        dist.init_process_group("gloo", method, rank=self.rank, world_size=self.world_size)
        dist.barrier()


@pytest.mark.ddp
class TestContinuous(getattr(harness, "MultiProcContinuousTest", unittest.TestCase)):
    world_size = 2
    __test__ = hasattr(harness, "MultiProcContinuousTest")

    @classmethod
    def backend_str(cls):
        return "gloo"

    def test_broken_first(self):
        assert self.rank == 0, "planted"

    def test_after_a_failure(self):
        dist.all_reduce(total := torch.tensor(self.rank), group=self.pg)
        assert total == 1


def worker(rank, size, results, shared):
    assert not LEFT_BEHIND
    LEFT_BEHIND.append(rank)
    dist.init_process_group("gloo", rank=rank, world_size=size)
    dist.barrier()
    results.put(rank)
    shared[rank] = 1
    sys.exit(0)


def test_spawn():
    results = mp.get_context("spawn").SimpleQueue()
    for _ in range(2):
        pytest_ddp.spawn(
            worker, args=(2, results, shared := torch.zeros(2).share_memory_()), nprocs=2
        )
        assert ({results.get(), results.get()}, shared.tolist()) == ({0, 1}, [1, 1])


def test_spawn_raises_what_torchs_does():
    with pytest.raises(mp.ProcessRaisedException, match="rank 1: ZeroDivisionError") as caught:
        pytest_ddp.spawn(lambda rank: 1 / (1 - rank), nprocs=2)
    assert (isinstance(caught.value, pytest_ddp.RankError), caught.value.error_index) == (True, 1)
    for end, expected in [
        (lambda rank: os._exit(3), (3, None)),
        (lambda rank: sys.exit(4), (4, None)),
        (lambda rank: sys.exit("no data"), (1, None)),
        (lambda rank: os.kill(os.getpid(), 9), (-9, "SIGKILL")),
    ]:
        with pytest.raises(mp.ProcessExitedException) as exited:
            pytest_ddp.spawn(end)
        assert (exited.value.exit_code, exited.value.signal_name) == expected
    with pytest.raises(ValueError, match="got join=False"):
        pytest_ddp.spawn(print, join=False)


@pytest.mark.ddp(backend="CPU:gloo, cuda:nccl", device="cpu")
def test_a_compound_backend(ddp):
    dist.all_reduce(total := torch.ones(1))
    assert (ddp.backend, total) == ("cpu:gloo", 2)


@pytest.mark.parametrize(("seed", "distinct"), [("rank", 2), ("same", 1)])
def test_seeds(ddp_group, seed, distinct):
    assert len(set(ddp_group.using(seed=seed).run(lambda: torch.rand(1).item()))) == distinct


@pytest.mark.ddp(seed="off")
def test_seed_off_leaves_the_generators_alone(ddp):
    torch.manual_seed(5)
    LEFT_BEHIND.append("mesh")


@pytest.mark.ddp(seed="off")
def test_broken_by_the_test_before(ddp):
    assert (torch.initial_seed(), LEFT_BEHIND) == (5, [])
