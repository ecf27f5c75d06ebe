"""`assert_matches_single_process`, on bugs, on sound training and on unfair comparisons."""

import importlib
from collections.abc import MutableMapping
from functools import partial

import pytest
import torch
import torch.distributed as dist
from harness import codes_in, expects_unchecked, with_fsdp_marked
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_ddp.checks import UncheckedWarning, assert_matches_single_process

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
    "summing hook": (
        mlp,
        mean,
        summing,
        "too large, a factor of the world size.*communication hook hook",
    ),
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


@pytest.mark.parametrize("name", with_fsdp_marked(SOUND))
def test_sound(name):
    make_model, loss, wrap = SOUND[name]
    assert_matches_single_process(make_model, loss, make_batch(), wrap=wrap)


@pytest.mark.parametrize("name", with_fsdp_marked(BROKEN))
def test_broken(name):
    make_model, loss, wrap, cause = BROKEN[name]
    with pytest.raises(AssertionError, match=cause):
        assert_matches_single_process(make_model, loss, make_batch(), wrap=wrap)


@pytest.mark.ddp(world_size=2, accept=["replicas-differ"])
def test_it_goes_on_past_replicas_that_started_apart():
    with pytest.raises(AssertionError, match="never reduced") as caught:
        assert_matches_single_process(mlp, mean, make_batch(), wrap=lambda model: model)
    assert codes_in(caught.value) == ["wrong-gradient"]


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


def scaled(loss, factor):
    return lambda model, batch: loss(model, batch) * (factor if dist.get_world_size() > 1 else 1)


#: A factor just past the tolerance of each sound case's least precise dtype.
JUST_PAST = {"autocast": 1.07, "bf16": 1.07, "fsdp2 bf16": 1.07, "compressed": 1.013}


@pytest.mark.ddp(world_size=2)
@pytest.mark.parametrize("name", with_fsdp_marked(SOUND))
def test_each_sound_case_fails_just_past_its_tolerance(name):
    make_model, loss, wrap = SOUND[name]
    wrong = scaled(loss, JUST_PAST.get(name, 1.0004))
    with pytest.raises(AssertionError, match="% is allowed for"):
        assert_matches_single_process(make_model, wrong, make_batch(), wrap=wrap)


class TwoBranches(nn.Module):
    """One branch computes in float32, and a much smaller one in bfloat16."""

    def __init__(self):
        super().__init__()
        self.main, self.aux = tied(), nn.Linear(4, 4)

    def forward(self, x, main=1.0, aux=1.0):
        with torch.autocast("cpu", torch.bfloat16):
            small = self.aux(x).float().square().mean()
        if dist.get_world_size() == 1:
            main = aux = 1.0
        rest = 5e-3 * (small.detach() if aux is None else aux * small)
        return main * self.main(x).square().mean() + rest


@pytest.mark.ddp(world_size=2)
@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"main": 1.01}, r"main\.0\.weight differs.*allowed for float32"),
        ({"aux": 2.0}, r"aux\.weight differs.*2 times too large"),
        ({"aux": 0.0}, r"aux\.weight is zero"),
        ({"aux": None}, r"aux\.weight is missing"),
    ],
)
def test_low_precision_widens_the_tolerance_of_its_own_path_only(factors, message):
    def check(**given):
        wrap = partial(DDP, find_unused_parameters=True)
        assert_matches_single_process(
            TwoBranches, lambda m, b: m(b["x"], **given), make_batch(), wrap=wrap
        )

    with pytest.warns(UserWarning, match=r"5% for aux\.weight, aux\.bias, whose .* bfloat16"):
        check()
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check(**factors)


def test_a_value_that_is_logged_in_low_precision_widens_nothing():
    def loss(model, batch):
        value = scaled(mean, 1.01)(model, batch)
        dist.all_reduce(value.detach().bfloat16())
        return value

    with pytest.raises(AssertionError, match="allowed for float32"):
        assert_matches_single_process(mlp, loss, make_batch())


@pytest.mark.filterwarnings("error")
@pytest.mark.ddp(world_size=2)
def test_the_recommended_collectives_work_and_are_not_deprecated():
    def contrastive(gather):
        return lambda model, batch: gather(model(batch["x"])).square().mean().square()

    def cutting(rows):
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.detach())
        parts[dist.get_rank()] = rows
        return torch.cat(parts)

    with pytest.raises(AssertionError, match="collectives of") as caught:
        assert_matches_single_process(mlp, contrastive(cutting), make_batch())
    assert "FSDP" not in str(caught.value)
    recommended = importlib.import_module(str(caught.value).split()[-1].rstrip("."))

    def gather(rows):
        if hasattr(recommended, "all_gather_single"):
            return recommended.all_gather_single(rows, 0, dist.group.WORLD)
        return torch.cat(recommended.all_gather(rows))

    assert_matches_single_process(mlp, contrastive(gather), make_batch())


def test_a_mapping_of_the_users_own_class_is_not_cut_in_place():
    class Batch(MutableMapping):
        def __init__(self, items):
            self.held = items

        __getitem__ = property(lambda self: self.held.__getitem__)
        __setitem__ = property(lambda self: self.held.__setitem__)
        __delitem__ = property(lambda self: self.held.__delitem__)
        __iter__ = property(lambda self: self.held.__iter__)
        __len__ = property(lambda self: self.held.__len__)

    batch = Batch(make_batch())
    assert_matches_single_process(mlp, mean, batch)
    assert len(batch["x"]) == 12


@expects_unchecked
@pytest.mark.ddp(world_size=1)
def test_one_rank_compares_nothing_without_a_reference():
    with pytest.warns(UncheckedWarning, match="compared one process with itself"):
        assert_matches_single_process(mlp, mean, make_batch())
    with pytest.raises(AssertionError, match="12 times"):
        assert_matches_single_process(
            mlp, lambda m, b: errors(m, b).sum(), make_batch(), reference=mean
        )
