"""Unusual but sound communication. Every test here passes."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ddp(world_size=3)


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))


def test_slow_rank(ddp):
    if ddp.rank == 1:
        time.sleep(1.2)
    dist.barrier()


def test_slow_rank_with_a_call_open(ddp):
    if ddp.rank == 0:
        work = dist.irecv(torch.ones(1), 1)
        time.sleep(1)
        dist.send(torch.ones(1), 1)
        work.wait()
    elif ddp.rank == 1:
        dist.recv(torch.ones(1), 0)
        dist.send(torch.ones(1), 0)


def test_different_lines_and_equivalent_shapes(ddp):
    if ddp.rank == 0:
        dist.broadcast(torch.tensor(1.0), 0)
        dist.broadcast(torch.ones(2, 3), 0)
    else:
        dist.broadcast(torch.zeros(1), 0)
        dist.broadcast(torch.zeros(6), 0)


def test_subgroups(ddp):
    pair, alone = dist.new_group([1, 2]), dist.new_group([0])
    for _ in range(1 + bool(ddp.rank)):
        dist.broadcast(
            torch.ones(1 + bool(ddp.rank)), 2 if ddp.rank else 0, pair if ddp.rank else alone
        )


def test_objects_of_unequal_size(ddp):
    text = "x" * 100 * ddp.rank
    dist.all_gather_object([None] * 3, text)
    dist.gather_object(text, [None] * 3 if ddp.rank == 1 else None, 1)
    dist.broadcast_object_list([text], 2)
    dist.scatter_object_list([None], ["", "a", "b" * 99] if ddp.rank == 0 else None)
    if ddp.rank < 2:
        (dist.recv_object_list if ddp.rank == 0 else dist.send_object_list)([text], 1 - ddp.rank)


def test_rooted_and_uneven(ddp):
    own, parts = torch.ones(2), [torch.ones(2) for _ in range(3)]
    dist.gather(own, parts if ddp.rank == 2 else None, 2)
    dist.scatter(own, parts if ddp.rank == 1 else None, 1)
    dist.reduce(own, 0)
    dist.all_gather_into_tensor(torch.ones(6), own)
    dist.reduce_scatter_tensor(own, torch.ones(6))
    dist.all_to_all_single(torch.ones(3 * ddp.rank, 2), torch.ones(3, 2), [ddp.rank] * 3, [0, 1, 2])
    dist.monitored_barrier()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="Gloo's reduce_scatter needs a newer torch")
def test_reduce_scatter_of_a_list():
    dist.reduce_scatter(torch.ones(2), [torch.ones(2) for _ in range(3)])


def test_any_source(ddp):
    if ddp.rank == 0:
        first = dist.recv(torch.ones(1))
        dist.recv(torch.ones(1), 3 - first)
    else:
        dist.send(torch.ones(1), 0)


def test_ring(ddp):
    ops = [
        dist.P2POp(dist.isend, torch.ones(2), (ddp.rank + 1) % 3),
        dist.P2POp(dist.irecv, torch.ones(2), (ddp.rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def test_a_refused_call_was_never_made(ddp):
    if ddp.rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.ones(1)], torch.ones(1))
    dist.barrier()


def test_a_thread_answers_for_its_rank(ddp, request):
    def answer():
        time.sleep(1)
        dist.barrier()

    if ddp.rank:
        dist.barrier()
    else:
        thread = threading.Thread(target=answer)
        thread.start()
        request.addfinalizer(thread.join)


@pytest.fixture
def posted_early(ddp):
    work = dist.irecv(torch.ones(1), 1) if ddp.rank == 0 else None
    yield
    if work:
        work.wait()


def test_recv_posted_by_a_fixture(ddp, posted_early):
    if ddp.rank == 1:
        dist.send(torch.ones(1), 0)


@pytest.mark.parametrize("find_unused", [False, True])
def test_join(ddp, find_unused):
    model = DistributedDataParallel(mlp(), find_unused_parameters=find_unused)
    with model.join():
        for _ in range(1 + 2 * ddp.rank):
            model(torch.randn(3, 4)).sum().backward()


def test_no_sync_and_comm_hook(ddp):
    model = DistributedDataParallel(nn.Linear(4, 2))
    model.register_comm_hook(None, fp16_compress_hook)
    with model.no_sync():
        for _ in range(ddp.rank):
            model(torch.randn(3, 4)).sum().backward()
    model(torch.randn(3, 4)).sum().backward()


def test_fsdp_and_checkpoint(ddp, ddp_tmp_path):
    model = mlp()
    for part in (model[0], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (3,)))
    model(torch.randn(3, 4)).sum().backward()
    dcp.save(model.state_dict(), checkpoint_id=ddp_tmp_path / "now")
    dcp.async_save(model.state_dict(), checkpoint_id=ddp_tmp_path / "later").result()
    dcp.load(model.state_dict(), checkpoint_id=ddp_tmp_path / "later")


def test_dtensor():
    sharded = distribute_tensor(torch.ones(7, 4), init_device_mesh("cpu", (3,)), [Shard(0)])
    assert sharded.redistribute(placements=[Shard(1)]).sum().full_tensor() == 28
    assert sharded.redistribute(placements=[Replicate()]).to_local().shape == (7, 4)


def test_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def whole(x):
        dist.all_reduce(x)
        return x + 1

    def broken(x):
        torch.compiler.disable(lambda: None)()
        dist.barrier()
        return x + 1

    assert torch.compile(whole, backend="aot_eager", fullgraph=True)(torch.ones(1)) == 4
    assert torch.compile(broken, backend=backend)(torch.ones(1)) == 2
    assert len(graphs) == 1
    model = torch.compile(DistributedDataParallel(nn.Linear(4, 2)), backend="aot_eager")
    model(torch.ones(3, 4)).sum().backward()


@pytest.mark.ddp(world_size=2)
def test_many_collectives():
    for size in range(20_000):
        dist.broadcast(torch.ones(1 + size // 4), 0)


@pytest.mark.ddp(world_size=2, init=False)
def test_each_rank_in_a_world_of_its_own(ddp):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1 + ddp.rank))
