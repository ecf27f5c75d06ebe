"""The orders of sends and recvs that NCCL takes, and those on which it hangs.

They get the same verdicts on virtual GPUs and on real ones. A `test_broken` fails, and its
docstring lists phrases of the report. A `test_sound` passes.
"""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

pytestmark = pytest.mark.ddp(backend="nccl", world_size=2)
#: More elements than NCCL buffers.
LARGE = 2**24


def gpu(size=1):
    return torch.full([size], float(dist.get_rank()), device="cuda")


def neighbours():
    rank, size = dist.get_rank(), dist.get_world_size()
    return (rank - 1) % size, (rank + 1) % size


def batch(*ops):
    return dist.batch_isend_irecv([dist.P2POp(*op) for op in ops])


def finish(works):
    for work in works:
        work.wait()
    torch.cuda.synchronize()


@pytest.fixture
def new_group():
    """A group in which no message has passed yet."""
    group = dist.new_group()
    dist.all_reduce(gpu(), group=group)
    return group


@pytest.fixture
def connected():
    """Pass a first message round the ring, in a batch and outside one."""
    before, after = neighbours()
    finish(batch((dist.isend, gpu(), after), (dist.irecv, gpu(), before)))
    calls = [(dist.recv, before), (dist.send, after)]
    for call, peer in calls if dist.get_rank() else calls[::-1]:
        call(gpu(), peer)


def test_sound_small_isends_first(connected):
    before, after = neighbours()
    finish([dist.isend(gpu(2**20), after), dist.irecv(taken := gpu(2**20), before)])
    assert (taken == before).all()


def test_sound_a_later_isend_does_not_block(ddp, connected):
    works = [] if ddp.rank else [dist.isend(gpu(), 1)]
    dist.barrier()
    finish(works or [dist.irecv(gpu(), 0)])


def test_sound_batches_and_single_messages_do_not_meet(ddp, connected):
    alone, batched = gpu() + 10, gpu() + 20
    if ddp.rank == 0:
        finish([dist.isend(alone, 1), *batch((dist.isend, batched, 1))])
    else:
        finish([*batch((dist.irecv, batched, 0)), dist.irecv(alone, 0)])
    assert (alone.item(), batched.item()) == (10, 20)


def test_sound_a_groups_own_methods(ddp):
    group, one = dist.group.WORLD, gpu()
    finish([group.recv([one], srcRank=0, tag=0) if ddp.rank else group.send([one], 1, tag=0)])
    assert one.item() == 0


@pytest.mark.ddp(backend="cpu:gloo,cuda:nccl")
def test_sound_messages_on_the_cpu_and_on_the_gpu_do_not_meet(ddp, connected):
    on_gpu, on_cpu = gpu() + 10, gpu().cpu() + 20
    if ddp.rank == 0:
        finish([dist.isend(on_gpu, 1), dist.isend(on_cpu, 1)])
    else:
        dist.recv(on_cpu, 0)
        dist.recv(on_gpu, 0)
    assert (on_gpu.item(), on_cpu.item()) == (10, 20)


@pytest.mark.ddp(timeout=15)
def test_broken_a_batch_for_a_single_recv(ddp, new_group):
    """[deadlock]; one rank posts the message in a batch"""
    if ddp.rank == 0:
        finish(batch((dist.isend, gpu(), 1, new_group)))
    else:
        finish([dist.irecv(gpu(), 0, new_group)])


@pytest.mark.ddp(timeout=15)
def test_broken_a_send_behind_an_irecv_holds_up_a_barrier(ddp, connected):
    """[deadlock]; barrier"""
    if ddp.rank == 0:
        work = dist.irecv(gpu(), 1)
        dist.send(gpu(), 1)
        dist.barrier()
        work.wait()
    else:
        dist.barrier()
        dist.send(gpu(), 0)
        dist.recv(gpu(), 0)


def test_broken_a_batch_of_recvs_before_that_of_sends(connected):
    """[deadlock]; batches in turn"""
    before, after = neighbours()
    finish(batch((dist.irecv, gpu(), before)) + batch((dist.isend, gpu(), after)))


def test_broken_a_first_isend_blocks(ddp, new_group):
    """[deadlock]; NCCL connects two ranks in the first message"""
    works = [] if ddp.rank else [dist.isend(gpu(), 1, new_group)]
    dist.barrier()
    finish(works or [dist.irecv(gpu(), 0, new_group)])


def test_broken_a_first_batch_blocks(ddp, new_group):
    """[deadlock]; NCCL connects two ranks in the first message"""
    works = [] if ddp.rank else batch((dist.isend, gpu(), 1, new_group))
    dist.barrier()
    finish(works or batch((dist.irecv, gpu(), 0, new_group)))


@pytest.mark.parametrize("is_functional", [False, True])
def test_sound_a_batch_after_an_all_to_all_does_not_block(ddp, new_group, is_functional):
    if is_functional:
        functional.all_to_all_single(gpu(2), None, None, new_group).tolist()
    else:
        dist.all_to_all_single(gpu(2), gpu(2), group=new_group)
    works = [] if ddp.rank else batch((dist.isend, gpu(), 1, new_group))
    dist.barrier()
    finish(works or batch((dist.irecv, gpu(), 0, new_group)))


@pytest.mark.ddp(world_size=3)
@pytest.mark.parametrize("size", [1, LARGE])
def test_sound_rings(ddp, connected, size):
    before, after = neighbours()
    own, taken = gpu(size), [gpu(size) for _ in range(4)]
    works = batch((dist.irecv, taken[0], before), (dist.isend, own, after))
    halves = [(dist.irecv, taken[1], before), (dist.isend, own, after)]
    for half in halves if ddp.rank else halves[::-1]:
        works += batch(half)
    with dist._coalescing_manager(device=ddp.device, async_ops=True) as manager:
        dist.irecv(taken[2], before)
        dist.isend(own, after)
    finish([*works, manager])
    finish([dist.isend(own, after), dist.irecv(taken[3], before)])  # Each peer has its own queue.
    assert all((one == before).all() for one in taken)


@pytest.mark.ddp(world_size=3)
def test_broken_a_ring_of_first_isends(new_group):
    """[deadlock]; NCCL connects two ranks in the first message"""
    before, after = neighbours()
    finish([dist.isend(gpu(), after, new_group), dist.irecv(gpu(), before, new_group)])


@pytest.mark.ddp(timeout=15)
def test_broken_large_isends_first(connected):
    """[deadlock]; too large for NCCL's buffers"""
    before, after = neighbours()
    finish([dist.isend(gpu(LARGE), after), dist.irecv(gpu(LARGE), before)])


@pytest.mark.ddp(world_size=3, timeout=15)
def test_broken_large_sends_in_batches_of_their_own(connected):
    """[deadlock]; too large for NCCL's buffers"""
    before, after = neighbours()
    finish(batch((dist.isend, gpu(LARGE), after)) + batch((dist.irecv, gpu(LARGE), before)))
