"""`assert_matches_single_process`, on bugs, on sound training and on unfair comparisons."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_ddp.checks import assert_matches_single_process

pytestmark = pytest.mark.ddp(world_size=[2, 3], backend="gloo")


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def errors(model, batch):
    return (model(batch["x"]).float() - batch["y"]).square().mean(1)


def mean(model, batch):
    return errors(model, batch).mean()


def autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return mean(model, batch)


def halves(batch):
    return ({key: value[start::2] for key, value in batch.items()} for start in (0, 1))


def accumulated(model, batch):
    first, second = halves(batch)
    with model.no_sync():
        (mean(model, first) / 2).backward()
    return mean(model, second) / 2


def accumulated_without_sync(model, batch):
    with model.no_sync():
        for half in halves(batch):
            mean(model, half).backward()


def per_token(model, batch):
    return (errors(model, batch) * batch["mask"]).sum() / batch["mask"].sum()


def per_token_of_all_ranks(model, batch):
    dist.all_reduce(count := batch["mask"].sum())
    return (errors(model, batch) * batch["mask"]).sum() / count * dist.get_world_size()


def sharded(model, **options):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **options)


def compressed(model):
    wrapper = DDP(model)
    wrapper.register_comm_hook(None, fp16_compress_hook)
    return wrapper


def summing(model):
    def hook(state, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    wrapper = DDP(model)
    wrapper.register_comm_hook(None, hook)
    return wrapper


def make_batch(rows=12):
    mask = torch.arange(rows).float() + 1
    return {"x": torch.randn(rows, 4), "y": torch.randn(rows, 4), "mask": mask}


BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
SOUND = {
    "plain": (mlp, mean, DDP),
    "tied": (tied, mean, DDP),
    "autocast": (tied, autocast, DDP),
    "bf16": (lambda: tied().bfloat16(), autocast, DDP),
    "compressed": (mlp, mean, compressed),
    "accumulated": (mlp, accumulated, DDP),
    "per token": (mlp, per_token_of_all_ranks, DDP),
    "compiled": (mlp, mean, lambda model: torch.compile(DDP(model), backend="aot_eager")),
    "fsdp2": (tied, mean, sharded),
    "fsdp2 bf16": (tied, mean, lambda model: sharded(model, mp_policy=BF16)),
}
BROKEN = {
    "sum": (mlp, lambda m, b: errors(m, b).sum(), DDP, "too small, a factor of the world size"),
    "summing hook": (mlp, mean, summing, "too large, a factor of the world size"),
    "bf16 summing hook": (tied, autocast, summing, "too large, a factor of the world size"),
    "fsdp2 sum": (tied, lambda m, b: errors(m, b).sum(), sharded, "a factor of the world size"),
    "inner module": (mlp, lambda m, b: mean(m.module, b), DDP, "never reduced"),
    "no_sync": (mlp, accumulated_without_sync, DDP, "never reduced"),
    "per token": (mlp, per_token, DDP, "a count that differs by rank"),
    "no wrapper": (mlp, mean, lambda model: model, "started apart"),
    "constant": (mlp, lambda m, b: mean(m, b).detach(), DDP, "no parameter a gradient"),
}
UNFAIR = {
    "BatchNorm": (lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4)), 12),
    "dropout": (lambda: nn.Sequential(mlp(), nn.Dropout()), 12),
    "the split is uneven": (mlp, 7),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound(name):
    make_model, loss, wrap = SOUND[name]
    assert_matches_single_process(make_model, loss, make_batch(), wrap=wrap)


@pytest.mark.parametrize("name", BROKEN)
def test_broken(name):
    make_model, loss, wrap, cause = BROKEN[name]
    with pytest.raises(AssertionError, match=cause):
        assert_matches_single_process(make_model, loss, make_batch(), wrap=wrap)


@pytest.mark.parametrize("reason", UNFAIR)
def test_unfair(reason):
    make_model, rows = UNFAIR[reason]
    with pytest.raises(AssertionError, match=f"^the comparison .* is not fair.*: {reason}"):
        assert_matches_single_process(make_model, mean, make_batch(rows))


def test_the_fixture_follows_the_single_rank_world(ddp):
    def scaled_sum(model, batch):
        return errors(model, batch).sum() * ddp.world_size

    assert_matches_single_process(mlp, scaled_sum, make_batch())
    assert ddp.gather(ddp.rank) == list(range(dist.get_world_size()))


def test_bad_input():
    with pytest.raises(TypeError, match="make_model must be a function, got a Sequential"):
        assert_matches_single_process(mlp(), mean, make_batch())
    with pytest.raises(ValueError, match=r"a row for each of the \d ranks; got the sizes \[1\]"):
        assert_matches_single_process(mlp, mean, make_batch(1))
    with pytest.raises(TypeError, match="must return a scalar tensor, got float32"):
        assert_matches_single_process(mlp, errors, make_batch())
