"""Jobs for `assert_same_training`, broken and mended. Every test here passes."""

import random
import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from pytest_ddp import Fault
from pytest_ddp.checks import assert_same_training

pytestmark = pytest.mark.ddp(backend="gloo", timeout=120)
with_fsdp = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer torch")
ROWS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


def new_model(middle=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8), middle(), nn.Linear(8, 4), nn.LayerNorm(4), nn.Linear(4, 4)
    )


def mine(batch):
    return batch[dist.get_rank() :: dist.get_world_size()]


def loss_of(model, rows):
    return mse_loss(model(rows).float(), rows.flip(1))


def job(
    folder,
    make=lambda: DistributedDataParallel(new_model()),
    optimize=lambda parameters: torch.optim.AdamW(parameters, 0.01),
    take=mine,
    backward=lambda model, rows: loss_of(model, rows).backward(),
    after=lambda model, optimizer, step: None,
    steps=lambda: 4,
):
    model, result = make(), None
    optimizer = optimize(model.parameters())
    for step in range(steps()):
        optimizer.zero_grad()
        backward(model, take(ROWS.roll(8 * step, 0)[:8]))
        optimizer.step()
        result = after(model, optimizer, step)
    return result


def passes(group, *, options=None, **parts):
    assert_same_training(group, partial(job, **parts), **(options or {}))


def fails(group, *patterns, options=None, **parts):
    with pytest.raises(AssertionError, match="(?s)" + ".*".join(patterns)):
        passes(group, options=options, **parts)


def test_rounding_does_not_build_up(ddp_group):
    """The rate is so high that the runs would part, and softmax leaves one gradient pure noise."""

    def backward(model, rows):
        (model(rows) + model.module[4].bias[0]).log_softmax(1)[:, 0].mean().neg().backward()

    optimize = partial(torch.optim.Adam, lr=0.5, eps=1e-12)
    passes(ddp_group, optimize=optimize, backward=backward, steps=lambda: 100)


def test_accumulation_zero_and_closures(ddp_group):
    def in_parts(model, rows):
        parts = rows.split(2)
        for number, part in enumerate(parts, 1):
            with model.no_sync() if number < len(parts) else nullcontext():
                (loss_of(model, part) / len(parts)).backward()

    def with_closure(folder):
        model = DistributedDataParallel(new_model())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        for rows in ROWS.split(16):
            optimizer.step(lambda rows=rows: (optimizer.zero_grad(), in_parts(model, mine(rows))))

    assert_same_training(ddp_group, with_closure, world_sizes=(1, 2, 4))


@pytest.mark.parametrize("way", ["autocast", pytest.param("hook", marks=pytest.mark.thorough)])
def test_mixed_precision(ddp_group, way):
    def make():
        model = DistributedDataParallel(new_model())
        if way == "hook":
            model.register_comm_hook(None, fp16_compress_hook)
        return model

    def backward(model, rows, scale=lambda: 1):
        with torch.autocast("cpu", enabled=way == "autocast"):
            loss = loss_of(model, rows)
        (loss * scale()).backward()

    passes(ddp_group, make=make, backward=backward)
    broken = partial(backward, scale=lambda: 0.99 + 0.01 * dist.get_world_size())
    fails(ddp_group, "step 1: parameter", r"factor \(1\.", make=make, backward=broken)


def on_a_mesh(policy=None):
    size = dist.get_world_size()
    shape = (max(1, size // 2), min(2, size))
    mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")), new_model()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data"], mp_policy=policy or MixedPrecisionPolicy())


def of_my_group(batch):
    return batch[dist.get_rank() // 2 :: max(1, dist.get_world_size() // 2)]


@with_fsdp
def test_meshes_against_a_plain_reference(ddp_group):
    def weights(model, *_):
        return model.state_dict()

    options = {"world_sizes": (2, 4), "reference": partial(job, make=new_model, after=weights)}
    passes(ddp_group, make=on_a_mesh, take=of_my_group, after=weights, options=options)


@with_fsdp
@pytest.mark.thorough
def test_a_sharded_first_run_in_bfloat16(ddp_group):
    make = partial(on_a_mesh, MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    passes(ddp_group, make=make, take=of_my_group, options={"world_sizes": (2, 4)})
    passes(
        ddp_group,
        make=lambda: fully_shard(new_model()),
        take=lambda batch: mine(batch[:6]),
        options={"world_sizes": (2, 3)},
    )


@with_fsdp
def test_clipping_a_shard(ddp_group):
    def backward(model, rows):
        loss_of(model, rows).backward()
        shards = [one.grad.to_local() for one in model.parameters()]
        norm = torch.cat([one.flatten() for one in shards]).norm()
        for one in shards:
            one.mul_(0.1 / norm)

    fails(
        ddp_group,
        "step 1",
        "clips by the norm",
        make=lambda: fully_shard(new_model()),
        backward=backward,
    )


@with_fsdp
def test_an_optimizer_that_takes_a_shard_for_the_whole(ddp_group):
    class Normalized(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for one in self.param_groups[0]["params"]:
                one.to_local().sub_(0.1 * one.grad.to_local() / one.grad.to_local().norm())

    phrases = "step 1: parameter", "of its update", "a shard as if it were the whole"
    fails(ddp_group, *phrases, make=lambda: fully_shard(new_model()), optimize=Normalized)


def test_a_pipeline_with_layers_that_begin_equal(ddp_group):
    def pipelined(folder):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2)))
        rank, is_alone = dist.get_rank(), dist.get_world_size() == 1
        part = model if is_alone else model[rank]
        optimizers = [torch.optim.Adam([one]) for one in part.parameters()]
        if not is_alone:
            schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 2, mse_loss)
        for rows in ROWS.split(32):
            part.zero_grad()
            if is_alone:
                mse_loss(part(rows), -rows).backward()
            else:
                schedule.step(target=-rows) if rank else schedule.step(rows)
            for optimizer in optimizers:
                optimizer.step()

    if torch.__version__ < "2.7":
        pytest.skip("needs a newer torch")
    assert_same_training(ddp_group, pipelined)


def test_slices_made_by_hand(ddp_group):
    def make():
        whole, part = new_model()[0], nn.Linear(4, 8 // dist.get_world_size())
        for name, value in whole.state_dict().items():
            part.state_dict()[name].copy_(value.chunk(dist.get_world_size())[dist.get_rank()])
        return part

    passes(
        ddp_group,
        make=make,
        take=lambda rows: rows,
        backward=lambda m, rows: m(rows).sin().sum().backward(),
    )


def test_a_sum_that_adam_would_hide(ddp_group):
    def backward(model, rows):
        model(rows).square().sum().backward()

    fails(ddp_group, "step 1: parameter", "2 times too small", backward=backward)


def test_gradients_that_are_not_reduced(ddp_group):
    fails(ddp_group, "step 1", "were not reduced", make=new_model)


def test_a_mean_over_each_ranks_own_tokens(ddp_group):
    def backward(model, rows):
        model(rows)[rows > 0].mean().backward()

    fails(
        ddp_group, "gets a gradient that differs", "a count that differs by rank", backward=backward
    )


def test_a_gradient_just_past_the_tolerance(ddp_group):
    def backward(model, rows):
        (loss_of(model, rows) * (1 + 3e-4 * dist.get_world_size())).backward()

    fails(ddp_group, "step 1", r"0\.03% of its gradient", backward=backward)
    passes(ddp_group, backward=backward, options={"rtol": 1e-3})


def test_learning_rates(ddp_group):
    def decay(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + (step + 1) * dist.get_world_size())

    fails(ddp_group, "step 2: the learning rate is 0.00333", "advances 2 times", after=decay)


def test_the_number_of_steps(ddp_group):
    phrases = "takes 2 optimizer steps at world size 2", "and 4 at world size 1"
    fails(ddp_group, *phrases, steps=lambda: 4 // dist.get_world_size())


def test_samples(ddp_group):
    fails(ddp_group, "step 1: ranks 0 and 1 train on the same samples", take=lambda rows: rows)

    def seeded_by_rank(folder):
        model = DistributedDataParallel(new_model())
        optimizer = torch.optim.SGD(model.parameters())
        sampler = DistributedSampler(ROWS, seed=dist.get_rank())
        for rows in DataLoader(ROWS, 16 // dist.get_world_size(), sampler=sampler):
            loss_of(model, rows).backward()
            optimizer.step()

    with pytest.raises(AssertionError, match="the step trains on other samples"):
        assert_same_training(ddp_group, seeded_by_rank)


def test_another_global_batch_is_unfair(ddp_group):
    phrases = "^the comparison is not fair", "has 16 samples at world size 2, and 8"
    fails(ddp_group, *phrases, take=lambda rows: rows + dist.get_rank())


def test_weights_changed_on_one_rank(ddp_group):
    def clamp(model, optimizer, step):
        if dist.get_rank() == 0:
            model.module[0].weight.data.clamp_(-0.1, 0.1)

    fails(ddp_group, "step 2", "changed it on some ranks only", after=clamp)


@with_fsdp
def test_tensor_parallel_ranks_with_different_samples(ddp_group):
    fails(ddp_group, "^step 1", "tensor-parallel ranks 0 and 1 were given diff", make=on_a_mesh)


def test_first_weights(ddp_group):
    def make(seed):
        torch.manual_seed(seed())
        return DistributedDataParallel(nn.Linear(4, 4))

    fails(ddp_group, "before step 1", "one seed", make=partial(make, dist.get_world_size))
    unseeded = partial(make, lambda: random.SystemRandom().getrandbits(60))
    fails(ddp_group, "cannot judge the job", "does not seed", make=unseeded)
    accepting = ddp_group.using(accept=["not-repeatable"])
    fails(accepting, "wrong-output", make=unseeded, after=lambda *_: float(dist.get_world_size()))


@pytest.mark.thorough
def test_a_parameter_that_is_left_out_or_changed_at_the_end(ddp_group):
    def optimize(parameters):
        return torch.optim.SGD(list(parameters)[dist.get_world_size() - 1 :])

    fails(ddp_group, "0.weight is trained at world size 1, and by no rank", optimize=optimize)
    passes(ddp_group, optimize=optimize, steps=lambda: 1, options={"ignore": "0.*"})

    def sum_up(model, optimizer, step):
        if step == 3:
            dist.all_reduce(model.module[0].bias.data)

    fails(ddp_group, "after the last step: parameter 0.bias", after=sum_up)


SCRIPT = """
import sys
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for rows in torch.randn(3, 4, 4):
    losses = model(rows[dist.get_rank() :: dist.get_world_size()]).square()
    getattr(losses, sys.argv[1])().backward()
    optimizer.step()
dist.destroy_process_group()
"""


def test_a_script(ddp_group, tmp_path):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    assert_same_training(ddp_group, [path, "mean", "{folder}"])
    with pytest.raises(AssertionError, match="2 times too small"):
        assert_same_training(ddp_group, [path, "sum"])


def test_bad_input(ddp_group):
    with pytest.raises(pytest.fail.Exception, match="nothing to compare: the job took no"):
        passes(ddp_group, steps=lambda: 0)
    with pytest.raises(pytest.fail.Exception, match="no optimizer step changed a parameter"):
        passes(ddp_group, backward=lambda *_: None)
    fails(
        ddp_group,
        "fails at world size 2",
        "ZeroDiv",
        steps=lambda: 1 // (2 - dist.get_world_size()),
    )
    for name, value in [
        ("world_sizes", (2, 2)),
        ("world_sizes", (0, 1)),
        ("world_sizes", 2),
        ("rtol", -1),
    ]:
        with pytest.raises(ValueError, match=name):
            passes(ddp_group, options={name: value})
    with pytest.raises(TypeError, match="a list with a script"):
        assert_same_training(ddp_group, job, reference="train.py")
    with pytest.raises(TypeError, match="the ddp_group fixture first"):
        assert_same_training(job, ddp_group)
    with pytest.raises(ValueError, match="inject"):
        passes(ddp_group.using(inject=Fault("nan", step=1)))


def codes_of(group, **parts):
    with pytest.raises(AssertionError) as caught:
        passes(group, **parts)
    return re.findall(r"(?m) \[([a-z-]+)\]$", str(caught.value))


def test_independent_faults_are_all_listed_and_accepted_one_by_one(ddp_group):
    parts = {
        "take": lambda rows: rows + dist.get_rank(),
        "optimize": lambda ps: torch.optim.SGD(ps, 0.1, weight_decay=dist.get_world_size()),
        "steps": lambda: 4 // dist.get_world_size(),
    }
    codes = ["wrong-update", "unfair-comparison", "wrong-steps"]
    assert codes_of(ddp_group, **parts) == codes
    assert codes_of(ddp_group.using(accept=codes[:2]), **parts) == codes[2:]
    passes(ddp_group.using(accept=codes), **parts)
