"""`assert_in_sync` and `check_sync`, each on a bug and on sound training."""

import copy
import dataclasses
import gc
import random
import threading
from collections import OrderedDict

import numpy
import pytest
import torch
import torch.distributed as dist
from harness import expects_unchecked, needs_gloo_average
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_ddp import RankError
from pytest_ddp.checks import UncheckedWarning, assert_in_sync

pytestmark = pytest.mark.ddp(backend="gloo")


def mlp(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)


def step(model, optimizer, dtype=torch.float32):
    optimizer.zero_grad()
    model(torch.randn(3, 4, dtype=dtype)).square().mean().backward()
    optimizer.step()


def train(model, through=None, steps=2, dtype=torch.float32):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        step(through or model, optimizer, dtype)
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_replicas_in_any_dtype(dtype):
    model = DDP(mlp(dtype))
    assert_in_sync([model, train(model, dtype=dtype)])
    model.module(torch.randn(3, 4, dtype=dtype)).sum().backward()
    with pytest.raises(AssertionError, match=r"(?s)gradient of 0\.weight differs by.*never reduc"):
        assert_in_sync(model)
    assert_in_sync(model, gradients=False)


@pytest.mark.ddp(world_size=3)
def test_it_names_the_key_the_ranks_and_the_gap(ddp):
    value = {"loss": [torch.zeros(2), torch.tensor([1.0, 1.5 if ddp.rank == 2 else 1.0])]}
    expected = r"loss\[1\] differs by up to 0.5: 1 on ranks 0-1, 1.5 on rank 2 at \[1\]"
    with pytest.raises(AssertionError, match=expected):
        assert_in_sync(value)
    assert_in_sync(value, atol=0.5)
    assert_in_sync(value, ignore="loss[1]")


def test_usual_causes(ddp):
    with pytest.raises(AssertionError, match=r"a factor of the world size \(2\)"):
        assert_in_sync(torch.tensor([1.0, 3.0]) * (ddp.rank + 1))
    with pytest.raises(AssertionError, match="a NaN or an infinity"):
        assert_in_sync(torch.tensor([0.0, 1.0]) / ddp.rank)
    with pytest.raises(AssertionError, match=r"float32\[1\] on rank 0, float32\[2\] on rank 1"):
        assert_in_sync(torch.ones(ddp.rank + 1))
    model = DDP(mlp())
    model(torch.ones(1, 4)).sum().backward()
    if ddp.rank == 1:
        model.module[2].bias.grad = None
    with pytest.raises(AssertionError, match=r"(?s)2\.bias is .*missing on rank 1.*missing grad"):
        assert_in_sync(model)


def test_optimizers_and_buffers(ddp):
    model = DDP(nn.Sequential(nn.BatchNorm1d(4), mlp()))
    optimizer = train(model)
    assert_in_sync((model, optimizer))
    with pytest.raises(AssertionError, match=r"buffer 0\.running_mean differs"):
        assert_in_sync(model, buffers=True)
    optimizer.param_groups[0]["lr"] *= ddp.rank + 1
    with pytest.raises(AssertionError, match=r"param_groups\[0\]\.lr differs"):
        assert_in_sync(optimizer)


def test_only_digests_travel_while_all_is_equal(monkeypatch):
    sizes, original = [], dist.all_gather

    def gather(parts, tensor, group):
        sizes.append(tensor.nbytes)
        original(parts, tensor, group)

    monkeypatch.setattr(dist, "all_gather", gather)
    assert_in_sync(DDP(nn.Linear(1000, 1000)))
    assert 0 < sum(sizes) < 2000


@pytest.mark.ddp(world_size=4)
@needs_gloo_average
def test_shards_are_compared_with_their_replicas(ddp):
    torch.manual_seed(0)
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("r", "s")))
    torch.manual_seed(ddp.rank)
    assert_in_sync((model, train(model)))
    model[0].weight.detach().to_local().add_(ddp.rank == 3)
    with pytest.raises(AssertionError, match=r"0\.weight differs by.* on rank 1, .* on rank 3"):
        assert_in_sync(model)


def test_bad_input():
    with pytest.raises(pytest.fail.Exception, match="found nothing to compare in this ReLU"):
        assert_in_sync(nn.ReLU())
    with pytest.raises(ValueError, match="rtol must be a number, 0 or more, got -1"):
        assert_in_sync(1, rtol=-1)


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "Slotted"


class Trainer:
    def __init__(self, step):
        self.model, self.step, self.rank = DDP(nn.BatchNorm1d(4)), step, dist.get_rank()
        self.model(torch.randn(3, 4))

    def state_dict(self):
        return {"model": self.model.state_dict(), "step": self.step}


class WithExtraState(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return {"scale": self.value}


@dataclasses.dataclass
class WithMoreThanItsFields:
    number: dataclasses.InitVar[int]

    def __post_init__(self, number):
        self.weights = torch.full((2,), number)


def late_in_a_long_tensor(number):
    return torch.zeros(100_000).index_fill(0, torch.tensor([70_000]), number)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda n: {"cfg": Holder(inner=Holder(lr=n))}, r"cfg\.inner\.lr"),
        (lambda n: [Slotted(n)], r"\[0\]\.value"),
        (lambda n: Holder(model=DDP(mlp()), epoch=n), "epoch"),
        (Trainer, "value step"),
        (WithMoreThanItsFields, "weights"),
        (lambda n: numpy.ma.array([0, 0], mask=[n == 1, n == 2]), "mask"),
        (lambda n: {"a": 1, "b": [{}] * n}, r"b\[1\]"),
        (lambda n: {"call": Slotted(n).__repr__}, "__self__"),
        (WithExtraState, r"_extra_state\.scale"),
        (lambda n: {"rng": random.Random(n)}, "rng"),
        (lambda n: {"rng": numpy.random.default_rng(n)}, "rng"),
        (lambda n: {"schedule": lambda step: step * n}, r"schedule\.n"),
        (lambda n: OrderedDict(a=late_in_a_long_tensor(n)).values(), r"at \[70000\]"),
        (lambda n: f"<thing at 0x{n:012x}>", "the value"),
    ],
)
def test_any_object_is_compared_by_value(ddp, make, name):
    assert_in_sync(make(1))
    with pytest.raises(AssertionError, match=f"out of sync: .*{name}"):
        assert_in_sync(make(1 + ddp.rank))


def test_an_object_that_cannot_be_read_is_refused():
    value = Holder(lock=threading.Lock(), step=1)
    with pytest.raises(TypeError, match=r"cannot compare lock by value.*ignore="):
        assert_in_sync(value)
    assert_in_sync(value, ignore="lock", rtol=None)


@expects_unchecked
def test_it_says_when_it_compared_nothing(ddp_group):
    with pytest.warns(UncheckedWarning, match="only one rank"):
        ddp_group.using(world_size=1).run(assert_in_sync, 1)
    with pytest.warns(UncheckedWarning, match="each rank holds another shard"):
        ddp_group.run(
            lambda: assert_in_sync(fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,))))
        )


# The rest of this file tests check_sync.


def accumulate():
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.no_sync():
        model(torch.randn(3, 4)).sum().backward()
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()


def with_zero_redundancy():
    model = DDP(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    for _ in range(2):
        step(model, optimizer)


def with_uneven_inputs():
    model = DDP(mlp())
    with model.join():
        train(model, steps=2 + dist.get_rank())


def with_a_private_model():
    model = DDP(mlp())
    train(model)
    train(copy.deepcopy(model.module), steps=1 + dist.get_rank())


def tied_and_compiled():
    inner = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    inner[1].weight = inner[0].weight
    train(torch.compile(DDP(inner), backend="eager"))


@pytest.mark.ddp(check_sync=True)
@pytest.mark.parametrize(
    "training",
    [accumulate, with_zero_redundancy, with_uneven_inputs, tied_and_compiled],
)
def test_sound_training_passes(training):
    training()


@pytest.mark.ddp(check_sync=True, accept=["unwrapped-parameter"])
def test_a_leftover_model_is_not_taken_for_the_one_in_training(ddp_group):
    def leave_one_behind():
        pair = DDP(mlp()), DDP(mlp())
        torch.leftover = pair[dist.get_rank() % 2]

    ddp_group.using(fresh=True).run(leave_one_behind)
    ddp_group.using(fresh=True).run(with_a_private_model)


def through_the_module_later():
    model = DDP(mlp(torch.bfloat16))
    optimizer = train(model, dtype=torch.bfloat16)
    optimizer.param_groups[0]["lr"] = 0.1
    step(model.module, optimizer, torch.bfloat16)


def step_under_no_sync():
    model = DDP(mlp())
    with model.no_sync():
        train(model)


def own_learning_rate():
    model = DDP(mlp())
    step(model, torch.optim.SGD(model.parameters(), lr=0.1 * (dist.get_rank() + 1)))


def load_on_one_rank():
    model = DDP(mlp())
    if dist.get_rank() == 0:
        model.module.load_state_dict(mlp().state_dict())
    train(model)


def step_on_one_rank():
    model = DDP(mlp())
    model(torch.randn(3, 4)).sum().backward()
    if dist.get_rank() == 0:
        torch.optim.SGD(model.parameters(), lr=0.1).step()


def master_copies(scale=1):
    model = DDP(mlp(torch.bfloat16))
    masters = [one.detach().float() for one in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1 * (1 + scale * dist.get_rank()))
    model(torch.randn(3, 4).bfloat16()).sum().backward()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad = parameter.grad.float()
    optimizer.step()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        parameter.detach().copy_(master)


@pytest.mark.ddp(check_sync=True)
def test_equal_master_copies_pass():
    master_copies(scale=0)


def with_a_parameter_outside_ddp(start):
    model, scale = DDP(mlp()), nn.Parameter(start)
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    step(lambda batch: model(batch) * scale, optimizer)


@pytest.mark.ddp(check_sync=True, local_parameters=["*number 4*"])
def test_a_ranks_own_shard_may_share_the_optimizer():
    with_a_parameter_outside_ddp(torch.randn(2))


def equal_mlp():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return mlp()


def wrapper_dropped():
    DDP(model := mlp())
    gc.collect()
    train(model)


def hook_that_reduces_nothing():
    model = DDP(mlp())
    model.register_comm_hook(None, noop_hook)
    train(model)


def by_hand(reduced):
    model, own = equal_mlp(), nn.Parameter(torch.randn(2))
    optimizer = torch.optim.SGD([own, *model.parameters()], lr=0.1)
    (model(torch.randn(3, 4)) * own).sum().backward()
    for parameter in list(model.parameters())[:reduced]:
        dist.all_reduce(parameter.grad)
    optimizer.step()


@pytest.mark.ddp(check_sync=True, local_parameters=["*number 0*"])
def test_gradients_that_are_reduced_by_hand_pass():
    by_hand(reduced=4)


@expects_unchecked
@pytest.mark.ddp(check_sync=True)
def test_check_sync_only_warns_at_world_size_one(ddp_group):
    with pytest.warns(UncheckedWarning, match="check_sync compared nothing"):
        ddp_group.using(world_size=1).run(accumulate)


def unseeded_hybrid_shards():
    train(fully_shard(mlp(), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("r", "s"))))


@pytest.mark.ddp(check_sync=True)
@pytest.mark.parametrize(
    ("training", "message"),
    [
        (through_the_module_later, r"after optimizer step 3 .*0\.weight differs by.*never reduced"),
        (step_under_no_sync, r"after optimizer step 1 \(test_replicas.py:.*never reduced"),
        (own_learning_rate, "lr is 0.1 on rank 0 and 0.2 on rank 1"),
        (load_on_one_rank, "before optimizer step 1.*started apart"),
        (step_on_one_rank, "rank 0 took 1 and rank 1 took 0"),
        (
            lambda: with_a_parameter_outside_ddp(torch.ones(2)),
            "the optimizer's number 4> differs",
        ),
        (master_copies, "replicas differ"),
        (wrapper_dropped, "no DDP wrapper that still exists"),
        (hook_that_reduces_nothing, "communication hook noop_hook"),
        (lambda: by_hand(reduced=3), r"these differ: <the optimizer.s number 0>, 2\.bias\."),
        pytest.param(
            unseeded_hybrid_shards,
            "before optimizer step 1.*broadcasts nothing",
            marks=needs_gloo_average,
        ),
    ],
)
def test_diverged_replicas_fail(ddp_group, training, message):
    with pytest.raises(RankError, match=f"(?s){message}"):
        ddp_group.run(training)
    ddp_group.using(check_sync=False).run(training)
