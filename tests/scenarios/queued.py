"""What goes wrong where calls are only queued. A test's name ends with its verdict."""

import ctypes
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp.checks import assert_in_sync, assert_matches_single_process

pytestmark = pytest.mark.ddp


def total(value=1.0, group=None):
    dist.all_reduce(tensor := torch.tensor([float(value)]), group=group)
    return tensor.item()


def connected_group(ranks=None):
    group = dist.new_group(ranks)
    if ranks is None or dist.get_rank() in ranks:
        total(group=group)
    return group


def pass_on(source):
    """Send a message from `source` to the other rank. The first one connects the two."""
    call = dist.send if dist.get_rank() == source else dist.recv
    call(torch.ones(1), 1 - dist.get_rank())


@pytest.fixture
def cleans_up(ddp, request):
    """Use the device and the group's facts in the teardown, and leave a mark at its end."""
    yield
    (torch.ones(1) + dist.get_rank()).item()
    Path(f"{request.node.originalname}.{ddp.rank}.torn").touch()


@pytest.fixture
def sleeping_thread():
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()


def test_every_call_moves_its_data_passed(ddp):
    own, size = torch.tensor([ddp.rank + 1.0]), ddp.world_size
    assert total(ddp.rank + 1) == 3
    dist.all_gather(parts := [torch.zeros(1) for _ in range(size)], own)
    assert torch.cat(parts).tolist() == [1, 2]
    dist.reduce_scatter_tensor(part := torch.zeros(1), torch.tensor([1.0, 10.0]) * own)
    assert part.item() == [3, 30][ddp.rank]
    dist.all_to_all_single(swapped := torch.zeros(2), torch.tensor([1.0, 10.0]) * own)
    assert swapped.tolist() == [[1, 2], [10, 20]][ddp.rank]
    dist.broadcast_object_list(objects := [f"from {ddp.rank}"], src=1)
    assert objects == ["from 1"]
    got, peer = torch.zeros(1), 1 - ddp.rank
    calls = [dist.P2POp(dist.irecv, got, peer), dist.P2POp(dist.isend, own, peer)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert got.item() == peer + 1


@pytest.mark.ddp(check_sync=True)
def test_the_checks_passed(ddp):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    model(torch.randn(2)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_in_sync(model)
    batch = torch.arange(16.0).reshape(8, 2)
    assert_matches_single_process(lambda: torch.nn.Linear(2, 1), lambda m, b: m(b).mean(), batch)


def test_replicas_that_differ_failed(ddp):
    assert_in_sync(torch.nn.Linear(2, 1))


def test_a_skip_beside_a_read_skipped(ddp, cleans_up):
    if ddp.rank == 1:
        pytest.skip("not here")
    assert total() == 2


def test_a_skip_beside_a_barrier_skipped(ddp, cleans_up):
    if ddp.rank == 1:
        pytest.skip("not here")
    dist.barrier()


def test_a_skip_long_before_the_call_skipped(ddp, cleans_up, sleeping_thread):
    if ddp.rank == 1:
        dist.all_reduce(torch.ones(1), group=connected_group(), async_op=True)
        pytest.skip("not here")
    connected_group()
    time.sleep(1)
    assert total() == 2


def test_a_skip_beside_a_backward_pass_skipped(ddp, cleans_up, sleeping_thread):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    if ddp.rank == 1:
        pytest.skip("not here")
    model(torch.ones(2)).backward()
    print(model.module.weight.grad.tolist())


def test_a_skip_beside_an_irecv_skipped(ddp, cleans_up, sleeping_thread):
    pass_on(0)
    if ddp.rank == 1:
        pytest.skip("not here")
    dist.irecv(got := torch.zeros(1), 1).wait()
    assert got.item() == 1


def test_a_skip_beside_a_pool_skipped(ddp, cleans_up, sleeping_thread):
    if ddp.rank == 1:
        pytest.skip("not here")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(total).result() == 2


@pytest.mark.ddp(check_collectives=False)
def test_a_skip_with_no_journal_skipped(ddp, cleans_up):
    if ddp.rank == 1:
        pytest.skip("not here")
    assert total() == 2


@pytest.mark.ddp(check_collectives=False)
def test_a_skip_with_no_journal_and_a_late_call_skipped(ddp, cleans_up):
    if ddp.rank == 1:
        pytest.skip("not here")
    time.sleep(1)
    assert total() == 2


def test_an_error_after_a_peers_skip_failed(ddp):
    if ddp.rank == 1:
        pytest.skip("not here")
    time.sleep(1)
    raise ValueError("planted")


def test_an_error_beside_a_read_failed(ddp, cleans_up):
    assert ddp.rank == 0, "planted"
    total()


@pytest.mark.ddp(fresh=True)
def test_an_error_beside_the_first_broadcast_failed(ddp, cleans_up):
    assert ddp.rank == 0, "planted"
    dist.broadcast(tensor := torch.ones(1), 1)
    tensor.item()


def save_holding_the_gil(tensor):
    """A GPU's tensor is waited for with the GIL. For the stand-in's, a sleep does that."""
    torch.save(tensor, io.BytesIO())
    ctypes.PyDLL(None).sleep(200)


def test_a_lone_call_and_a_save_failed(ddp):
    if ddp.rank == 0:
        dist.all_reduce(tensor := torch.ones(1))
        save_holding_the_gil(tensor)


def test_a_cycle_of_saves_failed(ddp):
    groups = [connected_group(), connected_group()]
    dist.all_reduce(tensor := torch.ones(1), group=groups[ddp.rank], async_op=True).wait()
    save_holding_the_gil(tensor)


def test_a_crash_beside_a_read_failed(ddp):
    if ddp.rank == 1:
        os._exit(3)
    total()


@pytest.fixture
def meets_in_teardown(cleans_up):
    yield
    assert total() == 2


def test_all_fail_and_then_meet_failed(meets_in_teardown):
    raise ValueError("planted")


def test_a_call_that_is_never_read_failed(ddp, cleans_up):
    if ddp.rank == 0:
        dist.all_reduce(torch.ones(1))


def test_a_cycle_of_barriers_failed(ddp, cleans_up):
    groups = [connected_group(), connected_group()]
    dist.barrier(groups[ddp.rank])


def test_a_cycle_of_first_calls_failed(ddp):
    groups = [dist.new_group(), dist.new_group()]
    total(group=groups[ddp.rank])


def test_groups_in_opposite_orders_failed(ddp, cleans_up):
    groups = [connected_group(), connected_group()]
    dist.all_reduce(torch.ones(1), group=groups[ddp.rank])
    dist.all_reduce(torch.ones(1), group=groups[1 - ddp.rank])


def test_a_cycle_of_reads_failed(ddp, cleans_up, sleeping_thread):
    groups = [connected_group(), connected_group()]
    print(total(group=groups[ddp.rank]))


def test_a_recv_and_a_collective_in_opposite_orders_failed(ddp, cleans_up):
    pass_on(1)
    if ddp.rank == 0:
        pass_on(1)
    dist.all_reduce(torch.ones(1))
    if ddp.rank == 1:
        pass_on(1)


def test_both_receive_before_they_send_failed(ddp, cleans_up):
    pass_on(1)
    pass_on(1 - ddp.rank)
    pass_on(ddp.rank)


def test_messages_and_collectives_in_one_order_passed(ddp):
    for turn in range(30):
        pass_on(turn % 2)
        pass_on(turn // 2 % 2)
        dist.all_reduce(torch.ones(1))


def test_one_side_begins_an_unbatched_exchange_with_its_send_passed(ddp):
    got, peer = torch.zeros(1), 1 - ddp.rank
    calls = [(dist.irecv, got), (dist.isend, torch.ones(1))][:: 1 if ddp.rank else -1]
    for _ in range(3):
        for work in [post(tensor, peer) for post, tensor in calls]:
            work.wait()
    assert got.item() == 1


def test_groups_that_only_some_ranks_make_passed(ddp):
    dist.new_group([0], backend="gloo")
    if ddp.rank == 1:
        assert total(group=dist.new_group([1], use_local_synchronization=True)) == 1


def test_then_groups_that_are_named_by_a_count_passed(ddp):
    dist.new_group([0])


def test_and_again_passed(ddp):
    assert total(group=dist.new_group([0, 1], use_local_synchronization=True)) == 2


def test_a_mesh_passed(ddp):
    mesh = init_device_mesh(ddp.device.type, (2, 1))
    assert (total(group=mesh.get_group(0)), total(group=mesh.get_group(1))) == (2, 1)


@settings(max_examples=8, derandomize=True, database=None)
@given(st.integers(0, 9))
def test_assume_on_one_rank_passed(ddp, number):
    assume(ddp.rank == 0 or number % 3)
    assert total(number) == 2 * number


@settings(max_examples=20, derandomize=True, database=None)
@given(st.integers(0, 9))
def test_shrinking_failed(ddp, number):
    assert ddp.rank == 0 or number < 3
    assert total(number) == 2 * number
