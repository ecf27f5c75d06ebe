"""Ranks that stand still, with calls open, for a sound reason. Every test here passes."""

import asyncio
import gc
import inspect
import multiprocessing
import os
import queue
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

#: Longer than it takes to diagnose a deadlock.
PAUSE = 0.8
SHORT = timedelta(seconds=PAUSE)
sets_timeout = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "set_timeout"), reason="set_timeout needs a newer torch"
)
limits_barrier = pytest.mark.skipif(
    "timeout" not in inspect.signature(dist.barrier).parameters,
    reason="a barrier's timeout needs a newer torch",
)


def sleeps():
    time.sleep(PAUSE)  # work.wait() comes later


def waits_for_an_unrelated_future():
    done = torch.futures.Future()
    threading.Timer(PAUSE, done.set_result, [None]).start()
    done.wait()


def waits_for_a_queue_in_vain():
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=PAUSE)


def waits_for_a_process():
    done = multiprocessing.get_context("fork").Event()
    child = multiprocessing.get_context("fork").Process(target=lambda: (sleeps(), done.set()))
    child.start()
    done.wait()
    child.join()


def waits_for_a_signal():
    done = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: done.set())
    signal.setitimer(signal.ITIMER_REAL, PAUSE)
    done.wait()


def sleeps_in_an_event_loop():
    asyncio.run(asyncio.sleep(PAUSE))


def sleeps_in_a_backward_pass():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda gradient: sleeps())
    x.sum().backward()


@pytest.mark.parametrize(
    "pause",
    [
        sleeps,
        waits_for_an_unrelated_future,
        waits_for_a_queue_in_vain,
        waits_for_a_process,
        waits_for_a_signal,
        sleeps_in_an_event_loop,
        sleeps_in_a_backward_pass,
    ],
)
def test_open_irecv_beside_other_waiting(ddp, pause):
    work = dist.irecv(torch.ones(1), 1 - ddp.rank)
    pause()
    dist.send(torch.ones(1), 1 - ddp.rank)
    work.wait()


@pytest.mark.parametrize("wait", ["work", "tensor", "backward"])
def test_open_irecv_beside_a_wait_for_a_slow_rank(ddp_group, wait):
    def exchange():
        rank, group = dist.get_rank(), dist.new_group([0, 2])
        model = None if rank == 1 else DistributedDataParallel(nn.Linear(1, 1), process_group=group)
        work = dist.irecv(torch.ones(1), 1) if rank == 0 else None
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            dist.send(torch.ones(1), 0)
            return
        time.sleep(PAUSE * rank / 2)
        if wait == "work":
            dist.barrier(group)
        elif wait == "tensor":
            functional.wait_tensor(functional.all_reduce(torch.ones(1), "sum", group))
        else:
            model(torch.ones(1)).backward()
        if work:
            dist.send(torch.ones(1), 1)
            work.wait()

    ddp_group.using(world_size=3).run(exchange)


@pytest.mark.ddp(world_size=8, fresh=True)
def test_ring_starved_of_cpu(ddp):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    x = torch.randn(900, 900, requires_grad=True)
    loss = (x @ x @ x @ x).tanh().sum()
    dist.barrier()
    work = dist.irecv(torch.ones(1), (ddp.rank - 1) % ddp.world_size)
    loss.backward()
    dist.send(torch.ones(1), (ddp.rank + 1) % ddp.world_size)
    work.wait()


def test_another_thread_will_send(ddp):
    side = dist.new_group()
    if ddp.rank == 0:
        sender = threading.Timer(PAUSE, dist.send, [torch.ones(1), 1, side])
        sender.start()
        dist.barrier()
        sender.join()
    else:
        dist.recv(torch.ones(1), 0, side)
        dist.barrier()


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_thread_like_one_that_uses_the_group_may_take_its_time(ddp, calls_before):
    """As an asynchronous checkpoint does, for longer than a doubt is given here."""
    side = dist.new_group()

    def save():
        for _ in range(calls_before):
            dist.barrier(side)
        time.sleep(3.5 * ddp.rank)
        dist.barrier(side)

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save)
        if ddp.rank == 0:
            saving.result()
        dist.barrier()


@pytest.fixture(scope="module")
def older_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


def test_listeners_wait_while_the_main_threads_work(ddp, older_pool):
    with ThreadPoolExecutor(1) as pool:
        listener = pool.submit(dist.recv, torch.ones(1), 1 - ddp.rank)
        older_pool.submit(time.sleep, 3.5).result()
        dist.send(torch.ones(1), 1 - ddp.rank)
        listener.result()


def later_wait(group):
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    sleeps()
    work.wait(timedelta(seconds=0.1))


@pytest.mark.parametrize(
    ("timeout", "call"),
    [
        (None, lambda group: dist.monitored_barrier(group, SHORT)),
        pytest.param(None, lambda group: dist.barrier(group, timeout=SHORT), marks=limits_barrier),
        (None, lambda group: dist.irecv(torch.ones(1), 1, group).wait(SHORT)),
        (None, later_wait),
        pytest.param(
            SHORT, lambda group: dist.all_reduce(torch.ones(1), group=group), marks=sets_timeout
        ),
        pytest.param(
            SHORT,
            lambda group: dist.barrier(group, async_op=True).get_future().wait(),
            marks=sets_timeout,
        ),
        pytest.param(
            SHORT,
            lambda group: functional.all_reduce(torch.ones(1), "sum", group).wait(),
            marks=sets_timeout,
        ),
    ],
    ids=["monitored", "barrier", "irecv", "later", "group", "future", "functional"],
)
def test_expected_timeout(ddp, timeout, call):
    group = dist.new_group()
    if ddp.rank == 0:
        if timeout:
            group.set_timeout(timeout)
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            call(group)


def test_expected_timeout_with_another_call_open(ddp):
    group = dist.new_group()
    if ddp.rank == 0:
        works = [start(torch.ones(1), 1, group) for start in (dist.isend, dist.irecv)]
        with pytest.raises(RuntimeError, match="Timed out"):
            works[0].wait(SHORT)
    dist.barrier()


@sets_timeout
def test_expected_timeout_that_a_callback_sees(ddp):
    group, done = dist.new_group(), threading.Event()
    if ddp.rank == 0:
        group.set_timeout(SHORT)
        dist.barrier(group, async_op=True).get_future().add_done_callback(lambda _: done.set())
        done.wait()
    dist.barrier()


def test_expected_timeout_of_a_recv(ddp):
    group = dist.new_group(timeout=timedelta(seconds=3))  # It must also suffice to connect.
    if ddp.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.recv(torch.ones(1), group=group)
    dist.barrier()


@sets_timeout
def test_expected_timeout_in_a_backward_pass(ddp):
    model = DistributedDataParallel(nn.Linear(1, 1), process_group=dist.new_group())
    if ddp.rank == 0:
        model.process_group.set_timeout(SHORT)
        with pytest.raises(RuntimeError, match="Timed out"):
            model(torch.ones(1)).backward()
    dist.barrier()


@limits_barrier
def test_calls_on_a_group_that_has_timed_out(ddp):
    group = dist.new_group()
    if ddp.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.barrier(group, timeout=timedelta(seconds=0.1))
    dist.barrier()
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), group=group)


def test_a_wait_that_gives_up_and_is_tried_again(ddp):
    if ddp.rank == 0:
        work = dist.barrier(async_op=True)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(seconds=0.05))
        dist.send(torch.ones(1), 1)
        work.wait()
    else:
        dist.recv(torch.ones(1), 0)
        dist.barrier()


def test_messages_of_several_kinds_from_any_source(ddp):
    """The recv with a named source is served first, although it was posted second."""
    if ddp.rank == 0:
        works = [dist.irecv(torch.ones(2, dtype=torch.int32)), dist.irecv(torch.ones(2), 1)]
        dist.barrier()
        for work in works:
            work.wait()
    else:
        dist.barrier()
        dist.send(torch.ones(2), 0)
        dist.send(torch.ones(2, dtype=torch.int32), 0)


def test_a_send_that_is_known_to_have_arrived_needs_no_wait(ddp):
    message = torch.arange(24.0).view(2, 3, 4)
    if ddp.rank == 0:
        _work = dist.isend(message, 1)
    else:
        dist.recv(buffer := torch.empty(6, 4), 0)
        assert torch.equal(buffer, message.view(6, 4))
    dist.barrier()


def test_ddp_models_of_two_groups_are_wrapped_in_different_orders(ddp):
    own = [dist.new_group([0]), dist.new_group([1])][ddp.rank]
    models = {
        group: DistributedDataParallel(nn.Linear(2, 1), process_group=group)
        for group in [None, own][:: -1 if ddp.rank else 1]
    }
    models[None](torch.ones(2)).backward()


def test_models_are_known_although_ranks_wrap_them_differently(ddp):
    if ddp.rank == 0:
        fully_shard(nn.Linear(2, 2))
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for layer in list(model)[:: -1 if ddp.rank else 1]:
        fully_shard(layer, reshard_after_forward=False)  # torch 2.6 cannot, on the CPU.
    fully_shard(model)(torch.ones(2)).sum().backward()


def test_two_ddp_models_that_share_a_layer(ddp):
    shared = nn.Linear(2, 2)
    models = [DistributedDataParallel(nn.Sequential(shared, nn.Linear(2, 1))) for _ in range(2)]
    for model in models:
        model(torch.ones(2)).backward()


def test_a_work_written_in_python(ddp):
    class Finished(dist.Work):
        pass

    with pytest.raises(RuntimeError, match="timed out"):
        Finished().wait(timedelta(milliseconds=1))


@pytest.fixture(scope="class")
def heartbeat(ddp):
    group, stop = dist.new_group(), threading.Event()

    def beat():
        done = torch.tensor(0)
        while not done:
            time.sleep(0.2 * ddp.rank)
            dist.all_reduce(done := torch.tensor(int(stop.is_set())), group=group)

    (thread := threading.Thread(target=beat)).start()
    yield os.getpid()
    stop.set()
    thread.join()


@pytest.fixture(scope="class")
def posted_for_the_class(ddp):
    work = dist.irecv(torch.ones(1), 1 - ddp.rank, tag=9)
    yield
    dist.send(torch.ones(1), 1 - ddp.rank, tag=9)
    work.wait()


@pytest.mark.usefixtures("posted_for_the_class")
class TestWiderFixtures:
    pids = set()  # noqa: RUF012

    @pytest.mark.parametrize("number", range(3))
    def test_their_calls_stay_open_and_the_ranks_are_kept(self, heartbeat, number):
        time.sleep(0.05)
        self.pids.add((number, heartbeat))
        assert len(self.pids) == number + 1


def test_being_sampled_keeps_no_variable_alive(ddp):
    def hold():
        tensor = torch.ones(1)
        time.sleep(0.25)
        return weakref.ref(tensor)

    gc.disable()
    try:
        reference = hold()
        time.sleep(0.25)
        assert reference() is None
    finally:
        gc.enable()
