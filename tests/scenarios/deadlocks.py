"""Each test has one fault in its communication. The lines that reports name are tagged."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce as imported_early
from torch.distributed._functional_collectives import all_reduce as functional_all_reduce
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import RankError


def test_skipped_collective(ddp):
    dist.barrier()
    if ddp.rank == 0:
        imported_early(torch.ones(4))  # skipped_collective


@pytest.mark.ddp(world_size=4)
def test_folding(ddp):
    if ddp.rank != 3:
        dist.all_gather_object([None] * 4, "text")  # folding


def test_uneven_batches(ddp):
    model = DistributedDataParallel(nn.Linear(2, 2))
    for _ in range(2 + ddp.rank):
        model(torch.ones(1, 2)).sum().backward()  # uneven_batches


def test_evaluation_on_one_rank(ddp):
    model = DistributedDataParallel(nn.BatchNorm1d(2))
    if ddp.rank == 0:
        model(torch.ones(2, 2))  # evaluation_on_one_rank
    dist.barrier()


def test_dtypes(ddp):
    dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][ddp.rank]))  # dtypes


def test_reduce_ops(ddp):
    total = torch.ones(4)
    for _ in range(2):
        dist.barrier()
    dist.all_reduce(total, [dist.ReduceOp.SUM, dist.ReduceOp.MAX][ddp.rank])  # reduce_ops
    for _ in range(5000):
        dist.all_reduce(total)


def test_sizes(ddp):
    dist.all_reduce(torch.ones(100 * (1 + ddp.rank)))  # sizes


def test_transposed(ddp):
    dist.broadcast(torch.ones([(2, 3), (3, 2)][ddp.rank]), 0)  # transposed


def test_roots(ddp):
    dist.broadcast(torch.ones(1), ddp.rank)  # roots


def test_splits(ddp):
    dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2])  # splits


def test_functional(ddp):
    functional_all_reduce(torch.ones(1), ["sum", "max"][ddp.rank], dist.group.WORLD).wait()


def test_lone_recv(ddp):
    if ddp.rank == 1:
        dist.recv(torch.ones(1), 0)  # lone_recv


def test_both_send(ddp):
    dist.send(torch.ones(1), 1 - ddp.rank)  # both_send
    dist.recv(torch.ones(1), 1 - ddp.rank)


def test_tags(ddp):
    if ddp.rank == 0:
        dist.isend(torch.ones(1), 1, tag=1).wait()  # tags
    else:
        dist.irecv(torch.ones(1), 0, tag=2).wait()


@pytest.mark.ddp(world_size=3)
def test_ring_of_subgroups(ddp):
    groups = [dist.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
    dist.barrier(groups[ddp.rank])  # ring_of_subgroups
    dist.barrier(groups[ddp.rank - 1])


def test_new_group_on_one_rank(ddp):
    if ddp.rank == 0:
        dist.new_group([0, 1])  # new_group_on_one_rank


def test_gather_against_barrier(ddp):
    ddp.gather(1) if ddp.rank else dist.barrier()  # gather_against_barrier


def test_async_left(ddp):
    if ddp.rank == 1:
        dist.all_reduce(torch.ones(1), async_op=True)  # async_left


def test_after_async(ddp):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2


@pytest.fixture
def leaves_async(ddp):
    if ddp.rank == 1:
        dist.all_reduce(torch.ones(1), async_op=True)


def test_async_left_by_a_fixture(leaves_async):
    pass


def test_error_on_its_way_out(ddp):
    try:
        assert ddp.rank == 0, "the real cause"
        dist.all_reduce(torch.ones(1))
    finally:
        dist.barrier()


def test_skip_frees_a_rank_in_new_group(ddp):
    if ddp.rank == 1:
        pytest.skip("not here")
    dist.new_group()


@pytest.mark.ddp(check_collectives=False)
def test_unchecked(ddp):
    dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][ddp.rank]))


def test_driven(ddp_group):
    with pytest.raises(RankError, match="rank 1 left the function while rank 0 waited") as caught:
        ddp_group.run(lambda: dist.get_rank() or dist.barrier())
    assert caught.value.rank == 1
    assert ddp_group.run(dist.barrier) == [None, None]
