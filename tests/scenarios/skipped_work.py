"""Training loops in which one rank leaves something out, and their sound twins.

A broken test's docstring lists phrases that its report `Says`, and ones that it `Never` does.
"""

import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_ddp import RankError

BATCH = torch.ones(2, 4)
with_and_without_buffers = pytest.mark.parametrize("kind", ["plain", "buffers"])
under_each_wrapper = pytest.mark.parametrize("kind", ["plain", "buffers", "fsdp2"])
in_any_batch = pytest.mark.parametrize("at", [0, 1, 3])


def wrapped(kind):
    middle = nn.BatchNorm1d(4) if kind == "buffers" else nn.Linear(4, 4)
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 1))
    if kind == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if kind != "fsdp2":
        return DDP(model)
    for part in (*model, model):
        fully_shard(part)
    return model


def train(model, batches):
    for _ in range(batches):
        model(BATCH).sum().backward()


def evaluate(model, batches=2):
    with torch.no_grad():
        for _ in range(batches):
            model(BATCH)


@pytest.mark.parametrize("kind", ["plain", "buffers", "fsdp2", "fsdp1"])
@pytest.mark.parametrize("evaluations", [0, 2])
def test_uneven_batches_also_under_fsdp(ddp, kind, evaluations):
    """Says: different numbers of batches: rank 0 ran 3, and rank 1 at least 4
    Never: model.module; no_sync; when to stop; find_unused
    """
    model = wrapped(kind)
    train(model, 3 + 2 * ddp.rank)
    evaluate(model, evaluations)


@pytest.mark.ddp(world_size=3)
def test_uneven_batches_before_the_metrics(ddp):
    """Says: ranks call different collectives; ran 2, and rank 1 at least 3; model.join()"""
    model = wrapped("buffers")
    for _ in range(2):
        train(model, 2 + ddp.rank % 2)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(torch.zeros(2))


def test_uneven_batches_reduced_by_hand(ddp):
    """Says: rank 0 ran 2, and rank 1 at least 3
    Never: join()
    """
    model = nn.Linear(4, 1)
    for _ in range(2 + ddp.rank):
        model(BATCH).sum().backward()
        dist.all_reduce(model.weight.grad)


def test_uneven_batches_with_accumulation(ddp):
    """Says: rank 0 ran 5, and rank 1 at least 6
    Never: no_sync
    """
    model = wrapped("plain")
    for number in range(5 + ddp.rank):
        with nullcontext() if number % 2 else model.no_sync():
            model(BATCH).sum().backward()


def test_uneven_batches_of_two_models(ddp):
    """Says: rank 0 ran 2, and rank 1 at least 3"""
    critic, generator = wrapped("plain"), DDP(nn.Linear(4, 4))
    for _ in range(2 + ddp.rank):
        fake = generator(BATCH)
        critic(fake.detach()).sum().backward()
        critic(fake).sum().backward()


def test_uneven_batches_of_a_compiled_model(ddp):
    """Says: rank 0 ran 2, and rank 1 at least 3"""
    train(torch.compile(wrapped("plain"), backend="eager"), 2 + ddp.rank)


def test_uneven_batches_in_a_second_loop(ddp):
    """Says: rank 0 ran 3, and rank 1 at least 4; rank 1: forward passes 4
    Never: skipped the backward
    """
    model = wrapped("plain")
    train(model, 3)
    for _ in range(ddp.rank):
        model(BATCH).sum().backward()
    dist.barrier()


def test_more_metrics_on_one_rank_are_no_uneven_batches(ddp):
    """Says: after batch 2, rank 1 made more calls than rank 0
    Never: numbers of batches
    """
    model = wrapped("plain")
    for _ in range(2):
        train(model, 2)
        for _ in range(1 + ddp.rank):
            dist.all_reduce(torch.zeros(2))


@with_and_without_buffers
@pytest.mark.parametrize("epochs", [1, 2])
def test_uneven_evaluation_that_reduces_each_batch(ddp, kind, epochs):
    """Says: evaluate different numbers of batches; rank 0 ran 2, and rank 1 at least 3
    Never: join()
    """
    model = wrapped(kind)
    for _ in range(epochs):
        train(model, 2)
        with torch.no_grad():
            for _ in range(2 + ddp.rank):
                dist.all_reduce(model(BATCH))
    dist.barrier()


def test_one_rank_saves_under_fsdp(ddp):
    """Says: Cause: some ranks skip the call"""
    model = wrapped("fsdp1")
    train(model, 1)
    if ddp.rank == 0:
        model.state_dict()


def test_a_rank_stops_by_itself(ddp):
    """Says: rank 0 ran 2, and rank 1 at least 3; agree on when to stop"""
    model = wrapped("plain")
    for number in range(5):
        model(BATCH).sum().backward()
        if number > ddp.rank:
            break


def test_a_barrier_on_one_rank_is_no_uneven_batch(ddp):
    """Says: different paths
    Never: numbers of batches; join()
    """
    model = wrapped("plain")
    for _ in range(2):
        train(model, 2)
        if ddp.rank == 0:
            dist.barrier()


def test_a_condition_that_tells_nothing(ddp):
    """Says: These causes fit; rank 0: batches 2; rank 1: batches 3; different paths"""
    model, has_improved = wrapped("plain"), not ddp.rank
    for _ in range(2):
        train(model, 2)
        if has_improved:
            dist.barrier()


def test_an_extra_call_before_the_backward_pass(ddp):
    """Says: different paths
    Never: skipped the backward
    """
    model = wrapped("plain")
    loss = model(BATCH).sum()
    if ddp.rank == 0:
        dist.all_reduce(loss.detach())
    loss.backward()


@pytest.mark.parametrize("kind", ["buffers", "fsdp2"])
@pytest.mark.parametrize("mode", ["under no_grad", "in eval mode"])
def test_one_rank_evaluates_also_under_fsdp(ddp, kind, mode):
    """Says: Cause: rank 0 evaluated the model alone
    Never: numbers of batches; join(); skipped the
    """
    model = wrapped(kind)
    for _ in range(2):
        train(model.train(), 2)
        if ddp.rank == 0:
            evaluate(model) if mode == "under no_grad" else model.eval()(BATCH)
        if kind == "buffers":
            dist.barrier()


def test_one_rank_evaluates_as_ddp_rebuilds_its_buckets(ddp):
    """Says: Cause: rank 0 runs the model under `if ddp.rank == 0`; model.module"""
    model = wrapped("plain")
    train(model, 1)
    if ddp.rank == 0:
        model.eval()(BATCH)


def test_uneven_evaluation_under_fsdp(ddp):
    """Says: evaluate different numbers of batches; rank 0 ran 2, and rank 1 at least 3"""
    evaluate(wrapped("fsdp2"), 2 + ddp.rank)
    dist.barrier()


def test_evaluation_through_the_inner_module(ddp):
    model = wrapped("buffers")
    train(model, 2)
    if ddp.rank == 0:
        evaluate(model.module)
    train(model, 2)


@under_each_wrapper
@in_any_batch
def test_skipped_backward_also_under_fsdp(ddp, kind, at):
    """Says: Cause: rank 1 ran the forward pass (test_skipped_work.py:; skipped the backward pass
    Never: find_unused; numbers of batches
    """
    model = wrapped(kind)
    for number in range(4):
        loss = model(BATCH).sum()
        if (ddp.rank, number) == (1, at):
            continue
        loss.backward()
    dist.barrier()


@with_and_without_buffers
def test_inner_module(ddp, kind):
    """Says: rank 1 ran a backward pass; `model.module`
    Never: no_sync; numbers of batches
    """
    model = wrapped(kind)
    for number in range(4):
        train(model.module if (ddp.rank, number) == (1, 2) else model, 1)


@under_each_wrapper
def test_no_sync_also_under_fsdp(ddp, kind):
    """Says: no_sync(); 1 of the forward passes of rank 1, and for 0 of those of rank 0
    Never: model.module; numbers of batches
    """
    model = wrapped(kind)
    for number in range(4):
        accumulates = (ddp.rank, number) == (1, 2)
        if kind == "fsdp2":
            model.set_requires_gradient_sync(not accumulates)
        with model.no_sync() if accumulates and kind != "fsdp2" else nullcontext():
            train(model, 1)


def test_constant_loss(ddp):
    """Says: a backward pass of rank 1 reached no parameter
    Never: skipped the backward
    """
    model = wrapped("plain")
    for number in range(4):
        loss = model(BATCH).sum()
        (torch.zeros((), requires_grad=True) if (ddp.rank, number) == (1, 2) else loss).backward()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.corners = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, has_objects):
        return self.classes(BATCH).sum(), self.corners(BATCH).sum() if has_objects else 0


def test_unused_head(ddp):
    """Says: on rank 1, corners.weight, corners.bias got no gradient in batch 3; find_unused_param
    Never: skipped the backward
    """
    model = DDP(Detector())
    for number in range(3):
        sum(model(number < 2 or ddp.rank == 0)).backward()
    dist.barrier()


def test_unused_head_in_a_bucket_of_its_own(ddp):
    """Says: on rank 1, corners.weight, corners.bias got no gradient"""
    model = DDP(Detector(), bucket_cap_mb=1e-6)
    for number in range(3):
        sum(model(number < 2 or ddp.rank == 0)).backward()


def test_unused_head_under_fsdp(ddp):
    """Says: no gradient for corners.weight, corners.bias on rank 1; [calls-differ]
    Never: find_unused
    """
    model = Detector()
    fully_shard(model)
    sum(model(ddp.rank == 0)).backward()


def test_a_backward_pass_for_each_head(ddp):
    model = DDP(Detector())
    for _ in range(3):
        for loss in model(True):
            loss.backward()


def train_with_zero(scaler=None, skipped=None):
    """With a scaler, a gradient of rank 0 overflows in the second batch."""
    model = DDP(nn.Linear(4, 1))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for number in range(4):
        model.zero_grad()
        loss = model(BATCH).sum()
        (scaler.scale(loss) if scaler else loss).backward()
        if (dist.get_rank(), number) == (0, 1) and scaler:
            model.module.weight.grad.fill_(torch.inf)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        elif (dist.get_rank(), number) != (0, skipped):
            optimizer.step()
    dist.barrier()


def test_scaler_skips(ddp):
    """Says: the GradScaler of rank 0; ShardedGradScaler
    Never: model.module; join()
    """
    train_with_zero(torch.amp.GradScaler("cpu"))


def test_scaler_skips_around_a_call_of_ones_own(ddp):
    """Says: These causes fit; the GradScaler of rank 0"""
    model, scaler = wrapped("plain"), torch.amp.GradScaler("cpu")
    scaler.scale(model(BATCH).sum()).backward()
    model.module[0].bias.grad.div_(ddp.rank)
    scale = scaler.get_scale()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    if scaler.get_scale() >= scale:
        dist.barrier()


def test_scalers_agree(ddp):
    train_with_zero(ShardedGradScaler("cpu"))


@in_any_batch
def test_skipped_step(ddp, at):
    """Says: Cause: rank 0 skipped an optimizer step
    Never: GradScaler; numbers of batches
    """
    train_with_zero(skipped=at)


def test_a_compiled_step_is_compiled_once(ddp):
    model = wrapped("plain")
    step = torch.compile(lambda: model(BATCH).sum().backward(), backend="eager")
    step()
    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        step()


def differentiate(loss: torch.Tensor):
    torch.autograd.backward([loss])


@pytest.mark.filterwarnings("ignore")
def test_torchscript_knows_backward(ddp):
    torch.jit.script(differentiate)(torch.ones((), requires_grad=True))


def reduce_a_column():
    dist.all_reduce(torch.ones(3, 2)[:, 0])


def wait_for_each_other():
    dist.recv(torch.ones(1), 1 - dist.get_rank())


def test_strides_and_a_later_deadlock(ddp):
    """Says: [not-contiguous]; [deadlock]; post isend and irecv; These causes fit"""
    reduce_a_column()
    wait_for_each_other()


def test_strides_do_not_wait_for_the_end(ddp):
    """Says: [not-contiguous]"""
    reduce_a_column()
    time.sleep(1000)


@pytest.mark.ddp(accept=["not-contiguous"])
def test_accepted_strides(ddp):
    reduce_a_column()


@pytest.mark.ddp(accept=["not-contiguous"])
def test_a_fault_behind_accepted_strides(ddp):
    """Says: [calls-differ]
    Never: contiguous
    """
    reduce_a_column()
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if ddp.rank else dist.ReduceOp.SUM)


def test_accepting_holds_for_one_call(ddp_group):
    ddp_group.using(accept=["not-contiguous"]).run(reduce_a_column)
    with pytest.raises(RankError, match="not-contiguous"):
        ddp_group.run(reduce_a_column)
