"""`assert_resumes`, on a complete checkpoint and on checkpoints that each lack one thing."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import codes_in
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_ddp.checks import assert_resumes

pytestmark = pytest.mark.ddp(world_size=[2, 3], backend="gloo")


class Average:
    def __init__(self, model):
        self.shadow = {name: one.detach().clone() for name, one in model.named_parameters()}


class Trainer:
    def __init__(self):
        self.model = DDP(nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 1)))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3)
        self.position = self.start = self.seconds = 0
        self.average = Average(self.model)
        self.batches = itertools.repeat(1.0)

    def step(self, number):
        self.position += 1
        self.optimizer.zero_grad()
        loss = self.model(torch.full((3, 4), float(self.position))).square().mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        for name, parameter in self.model.named_parameters():
            self.average.shadow[name].lerp_(parameter.detach(), 0.1)
        self.seconds = time.perf_counter() * next(self.batches)
        return loss

    def save(self, path):
        parts = {n: getattr(self, n).state_dict() for n in ("model", "optimizer", "scheduler")}
        extras = {"position": self.position, "generator": torch.get_rng_state()}
        extras["average"] = self.average.shadow
        torch.save(parts | extras, path / f"{dist.get_rank()}.pt")

    def load(self, path, forget=()):
        saved = torch.load(path / f"{dist.get_rank()}.pt")
        for name in {"model", "optimizer", "scheduler"} - set(forget):
            getattr(self, name).load_state_dict(saved[name])
        if "position" not in forget:
            self.position = self.start = saved["position"]
        if "average" not in forget:
            self.average.shadow = saved["average"]
        if "generator" not in forget:
            torch.set_rng_state(saved["generator"])


def check(*forget, step=Trainer.step, **options):
    assert_resumes(Trainer, step, Trainer.save, lambda t, path: t.load(path, forget), **options)


def test_a_complete_checkpoint():
    check()
    check("generator", carry_rng=True)


@pytest.mark.parametrize(
    ("forget", "message"),
    [
        ("model", r"after the load, on ranks 0-\d parameter 0\.weight differs by up to"),
        ("optimizer", r"at step 3, after a resume from step 2.*step for 0\.weight is missing"),
        ("scheduler", "scheduler.last_epoch differs by 2: 0 resumed, 2 uninterrupted"),
        ("position", "attribute position differs by 2"),
        ("average", r"attribute average\.shadow\.module\.0\.weight differs"),
        ("generator", "does not restore this rank's generators"),
    ],
)
def test_a_checkpoint_that_lacks_something(forget, message):
    with pytest.raises(AssertionError, match=f"(?s){message}") as caught:
        check(forget)
    lost = "random-state-not-restored" if forget == "generator" else "state-not-restored"
    assert codes_in(caught.value) == [lost]


def test_each_thing_that_is_lost_is_a_finding():
    with pytest.raises(AssertionError, match=r"(?s)is missing.*attribute position") as caught:
        check("optimizer", "position", "generator")
    assert codes_in(caught.value) == [*["state-not-restored"] * 2, "random-state-not-restored"]


@pytest.mark.ddp(accept=["random-state-not-restored"])
def test_accepting_lost_generators_hides_nothing_else():
    check("generator")
    with pytest.raises(AssertionError, match=r"step for 0\.weight is missing"):
        check("generator", "optimizer")


def test_training_that_never_repeats_is_not_blamed_on_the_checkpoint():
    calls = itertools.count()

    def step(trainer, number):
        trainer.position = next(calls)
        trainer.step(number)

    with pytest.raises(AssertionError, match=r"^the comparison is not fair"):
        check(step=step)


def test_sharded_bf16():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def make():
        model = fully_shard(nn.Linear(4, 6).bfloat16(), mesh=mesh)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def step(state, number):
        state[0](torch.full((1, 4), number + 1).bfloat16()).square().sum().backward()
        state[1].step()
        state[1].zero_grad()

    def gather(state):
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(*state), strict=True)
        )

    def load(state, path):
        dcp.load(loaded := gather(state), checkpoint_id=path)
        set_state_dict(*state, **loaded)

    assert_resumes(
        make, step, lambda state, path: dcp.save(gather(state), checkpoint_id=path), load
    )


def test_bad_input():
    with pytest.raises(pytest.fail.Exception, match="2 steps changed nothing in this Trainer"):
        check(step=lambda trainer, number: None)
    with pytest.raises(ValueError, match="after must be a whole number of at least 1, got 0"):
        check(after=0)
