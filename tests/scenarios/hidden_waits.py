"""Faults that are hard to see or to explain. Each docstring says what the report must hold.

`Says` lists phrases that are in it, the first at its very start; `Never` lists ones that are not.
"""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

ALIAS_FROM_BEFORE_THE_FORK = dist.Work.wait
sets_timeout = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "set_timeout"), reason="set_timeout needs a newer torch"
)


def own_group():
    """Return a group that only this rank will use, so that every rank waits for the others."""
    return [dist.new_group(), dist.new_group()][dist.get_rank()]


def started():
    return dist.all_reduce(torch.ones(1), group=own_group(), async_op=True)


def in_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def backward_on_own_group(hook=None):
    models = [
        DistributedDataParallel(nn.Linear(1, 1), process_group=dist.new_group()) for _ in range(2)
    ]
    model = models[dist.get_rank()]
    if hook:
        model.register_comm_hook(model.process_group, hook)
    model(torch.ones(1)).backward()


WAYS_TO_WAIT = {
    "timeout": lambda: started().wait(timeout=timedelta(minutes=10)),
    "alias": lambda: list(map(dist.Work.wait, [started()])),
    "future": lambda: started().get_future().then(print).wait(),
    "wait_all": lambda: torch.futures.wait_all([started().get_future()]),
    "thread": lambda: in_a_thread(started().wait),
    "pool": lambda: ThreadPoolExecutor(1).submit(started().wait).result(timeout=600),
    "asyncio": lambda: asyncio.run(asyncio.to_thread(started().wait)),
    "functional": lambda: functional.all_reduce(torch.ones(1), "sum", own_group()) + 1,
    "compiled": lambda: torch.compile(
        lambda x, group: functional.all_reduce(x, "sum", group) + 1, backend="aot_eager"
    )(torch.ones(1), own_group()),
    "backward": backward_on_own_group,
    "comm_hook": lambda: backward_on_own_group(fp16_compress_hook),
    "constructor": lambda: DistributedDataParallel(nn.Linear(1, 1), process_group=own_group()),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_cycle(ddp, way):
    """Says: deadlock, ranks wait for each other; test_hidden_waits.py:
    Never: after waiting
    """
    WAYS_TO_WAIT[way]()


def test_cycle_through_a_wait_that_is_not_intercepted(ddp):
    """Says: deadlock; after waiting 2 s; was not seen to wait"""
    ALIAS_FROM_BEFORE_THE_FORK(started())


def test_cycle_beside_a_thread_that_might_end_it(ddp):
    """Says: deadlock; after waiting 2 s; another thread of ranks 0-1 could still; (logger)"""
    threading.Thread(target=time.sleep, args=[600], name="logger", daemon=True).start()
    started().wait()


@sets_timeout
def test_cycle_that_ends_by_a_timeout_of_its_own(ddp):
    """Says: deadlock; raised in; Timed out waiting"""
    group = own_group()
    group.set_timeout(timedelta(seconds=0.5))
    dist.barrier(group)


def test_a_thread_waits_for_a_rank_that_left(ddp):
    """Says: rank 1 left the test while rank 0 waited in barrier in thread; (test_hidden_waits.py:
    Never: after waiting
    """
    if ddp.rank == 0:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dist.barrier).result()


def test_polling_for_a_rank_that_left(ddp):
    """Says: rank 1 left the test without matching the barrier; after waiting 2 s"""
    if ddp.rank == 0:
        work = dist.barrier(async_op=True)
        while not work.is_completed():
            time.sleep(0.01)


def test_a_thread_is_left_waiting(ddp):
    """Says: rank 0 left a barrier in thread; another thread of rank 1 could still"""
    action = dist.barrier if ddp.rank == 0 else threading.Event().wait
    threading.Thread(target=action, daemon=True).start()
    time.sleep(0.2)


def test_a_driven_function_leaves_a_thread_waiting(ddp_group):
    """Says: rank 0 left a barrier in thread"""

    def leave():
        if dist.get_rank() == 0:
            threading.Thread(target=dist.barrier, daemon=True).start()
            time.sleep(0.2)

    ddp_group.using(fresh=True).run(leave)


@pytest.fixture(scope="class")
def never_matched(ddp):
    return dist.irecv(torch.ones(1), 1) if ddp.rank == 0 else None


class TestWiderFixture:
    def test_its_call_is_due_when_it_ends(self, never_matched):
        """Says: rank 0 left an async recv"""


@pytest.mark.parametrize(
    "message", [torch.ones(2, dtype=torch.int32), torch.ones(1), torch.ones(9)], ids=str
)
@pytest.mark.parametrize("waits", [True, False])
def test_misfit_from_any_source(ddp, message, waits):
    """Says: ranks disagree on the; where rank 1 expects float32[2]"""
    if ddp.rank == 0:
        dist.send(message, 1)
    else:
        work = dist.irecv(torch.zeros(2))
        if waits:
            work.wait()
    dist.barrier()


def test_messages_from_any_source_in_the_wrong_order(ddp):
    """Says: ranks disagree on the dtype; another message than was meant"""
    for dtype in [torch.float32, torch.int32][:: -1 if ddp.rank else 1]:
        message = torch.ones(2, dtype=dtype)
        dist.send(message, 0) if ddp.rank else dist.recv(message)


@pytest.mark.ddp(world_size=3)
def test_extra_send_after_any_source(ddp):
    """Says: deadlock; rank 1 in send"""
    time.sleep([0.2, 0, 0.4][ddp.rank])
    if ddp.rank == 1:
        first = dist.isend(torch.ones(1), 2)
        dist.send(torch.ones(1), 2)
        first.wait()
    elif ddp.rank == 0:
        dist.send(torch.ones(1), 2)
    else:
        dist.recv(torch.ones(1))
        dist.recv(torch.ones(1), 0)
    dist.barrier()


class Towers(nn.Module):
    def __init__(self, width, with_root):
        super().__init__()
        self.vision, self.audio = nn.Linear(width, 4), nn.Linear(4, 4)
        for part in (self.vision, self.audio, self)[: 3 if with_root else 2]:
            fully_shard(part)

    def forward(self, tower):
        part = getattr(self, tower)
        return part(torch.ones(1, part.in_features))


@pytest.mark.parametrize("width", [4, 6])
@pytest.mark.parametrize("with_root", [True, False])
def test_different_fsdp_units(ddp, width, with_root):
    """Says: ranks call all_gather for different FSDP units: audio on rank 0, vision on rank 1
    Never: pad the
    """
    Towers(width, with_root)("vision" if ddp.rank else "audio").sum().backward()


def test_one_unit_of_different_fsdp_models(ddp):
    """Says: ranks call all_gather for different FSDP units: audio of Towers no. 3, wrapped at"""
    [Towers(4, True), Towers(4, True)][ddp.rank]("audio")


def test_gradients_of_different_parameters(ddp):
    """Says: ranks reduce the gradients of different parameters; [audio.weight, audio.bias] on"""

    class Unit(nn.Module):
        def forward(self, name):
            return getattr(self, name)(torch.ones(4))

    model = Unit()
    model.vision, model.audio = nn.Linear(4, 4), nn.Linear(4, 4)
    fully_shard(model)
    model("vision" if ddp.rank else "audio").sum().backward()


def test_one_rank_evaluates_with_fsdp(ddp):
    """Says: ranks call all_gather for different FSDP units: [; run each pass on every rank"""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    for part in (*model, model):
        fully_shard(part)
    loss = model(torch.ones(4)).sum()
    if ddp.rank == 0:
        model(torch.ones(4))
    loss.backward()


def averaging_hook(state, bucket):
    work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


@pytest.mark.parametrize("twist", ["none", "hook", "trunk", "static_graph", "extra_model"])
def test_different_ddp_models(ddp, twist):
    """Says: ranks call all_reduce for different models: Sequential no. 1, wrapped at; no. 2"""
    trunk, alone = [nn.Linear(2, 2)] * (twist == "trunk"), dist.new_group([0])
    nets = [nn.Sequential(*trunk, nn.Linear(2, 1)) for _ in range(2)]
    models = [DistributedDataParallel(net, static_graph=twist == "static_graph") for net in nets]
    for model in models if twist == "hook" else ():
        model.register_comm_hook(None, averaging_hook)
    if twist == "extra_model" and ddp.rank == 0:
        DistributedDataParallel(nn.Linear(1, 1), process_group=alone)
    models[ddp.rank](torch.ones(2)).backward()


def test_one_rank_stops_early(ddp):
    """Says: rank 0 left the test; rank 0 ran 3, and rank 1 at least 4; model.join()"""
    model = DistributedDataParallel(nn.Linear(4, 1))
    for _ in range(3 if ddp.rank == 0 else 9):
        model(torch.ones(4)).backward()


def test_one_rank_skips_its_backward_pass(ddp):
    """Says: rank 0 left the test; skipped the backward pass
    Never: join(); find_unused_parameters
    """
    model = DistributedDataParallel(nn.Linear(4, 1))
    loss = model(torch.ones(4))
    if ddp.rank:
        loss.backward()


def test_async_save_on_the_training_group(ddp, ddp_tmp_path):
    """Says: ranks call different collectives; Cause: two threads of one rank use the same group
    Never: join()
    """
    model = DistributedDataParallel(nn.Linear(4, 4))
    if ddp.rank == 1:  # This forces the order that a race would give.
        dcp.async_save(model.state_dict(), checkpoint_id=ddp_tmp_path).result()
    model(torch.ones(4)).sum().backward()


def reduce(size):
    dist.all_reduce(torch.ones(size))


def test_one_helper_called_from_two_places(ddp):
    """Says: ranks disagree on the shape; stacks first differ; different paths"""
    if ddp.rank == 0:
        reduce(1)
    else:
        reduce(2)


def test_a_mismatch_in_an_except_block(ddp):
    """Says: ranks disagree on the shape; made while handling ImportError: optional"""
    try:
        raise ImportError("optional")
    except ImportError:
        reduce(1 + ddp.rank)


def test_a_mismatch_on_the_way_out_of_an_error_that_is_caught(ddp):
    """Says: ranks call different collectives; On rank 1 the call was made while handling"""
    try:
        fail_then_meet(ddp.rank)
    except ValueError:
        print("recovered")


@contextmanager
def meeting_at_the_end():
    try:
        yield
    finally:
        dist.barrier()


def fail_then_meet(rank):
    with meeting_at_the_end():
        if rank == 1:
            raise ValueError("the real cause")
        reduce(1)


def test_a_mismatch_on_the_way_out_of_an_error(ddp):
    """Says: rank 1: ValueError: the real cause; fix the error in the first line"""
    with torch.no_grad():
        fail_then_meet(ddp.rank)


def test_a_mismatch_on_the_way_out_of_an_error_that_is_suppressed(ddp):
    """Says: ranks call different collectives; On rank 1 the call was made while handling"""
    with suppress(ValueError):
        fail_then_meet(ddp.rank)


def test_a_mismatch_on_the_way_out_of_every_ranks_error(ddp):
    """Says: ranks disagree on the shape; On ranks 0-1 the call was made while handling"""
    try:
        raise ValueError("the same on every rank")
    finally:
        reduce(1 + ddp.rank)


def test_a_mismatch_as_a_generator_is_closed(ddp):
    """Says: ranks call different collectives"""

    def batches():
        with meeting_at_the_end():
            yield

    next(batches()) if ddp.rank else reduce(1)


def test_a_loop_over_different_tensors(ddp):
    """Says: ranks disagree on the shape; pad the tensors; loop over the same items"""
    for size in [1, 2][ddp.rank :]:
        reduce(size)


def test_an_extra_call_before_a_new_group(ddp):
    """Says: deadlock; These causes fit; different paths"""
    if ddp.rank == 0:
        dist.barrier()
    dist.new_group()


def test_a_collective_inside_join(ddp):
    """Says: ranks; out of the join() block
    Never: wrap the loop
    """
    model = DistributedDataParallel(nn.Linear(4, 1))
    with model.join():
        for _ in range(2 + ddp.rank):
            model(torch.ones(4)).backward()
            reduce(3)


@pytest.mark.ddp(init=False, fresh=True)
def test_a_skipped_call_with_torchs_detailed_debugging(ddp):
    """Says: rank 1 left the test while rank 0 waited in all_reduce"""
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("gloo")
    if ddp.rank == 0:
        reduce(1)


@pytest.mark.ddp(init=False)
def test_a_mismatch_after_one_rank_had_a_world_of_its_own(ddp):
    """Says: ranks disagree on the reduce op in all_reduce"""
    if ddp.rank == 1:
        dist.init_process_group("gloo", rank=0, world_size=1)
        dist.all_reduce(torch.ones(2), group=dist.new_group([0]))
        dist.destroy_process_group()
    dist.init_process_group("gloo")
    dist.barrier(dist.new_group())
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if ddp.rank else dist.ReduceOp.SUM)


def test_the_work_of_a_recv_is_not_kept(ddp):
    """Says: rank 1 did not keep the Work of its recv (test_hidden_waits.py:; call wait() on it"""
    if ddp.rank == 1:
        dist.irecv(torch.ones(1), 0)
    dist.barrier()
    if ddp.rank == 0:
        dist.send(torch.ones(1), 1)


def test_the_work_of_a_send_is_dropped(ddp):
    """Says: rank 0 dropped the Work of its send; Rank 1 has waited 2 s"""
    if ddp.rank == 0:
        dist.isend(torch.ones(1), 1)
    dist.barrier()
    if ddp.rank == 1:
        dist.recv(torch.ones(1), 0)


def test_a_second_wait_for_a_message(ddp):
    """Says: rank 0 waited a second time for its recv; wait for each once"""
    if ddp.rank == 1:
        dist.send(torch.ones(1), 0)
    else:
        work = dist.irecv(torch.ones(1), 1)
        work.wait()
        work.wait()
