"""FSDP1 and DeepSpeed's ZeRO under the watchers and the checks of a whole job. All tests pass."""

import importlib.util
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler

from pytest_ddp import Job, RankError
from pytest_ddp.checks import assert_same_training, assert_survives_preemption

if has_deepspeed := importlib.util.find_spec("deepspeed") is not None:
    import deepspeed

    # Otherwise it compiles an all_reduce for inference as it starts.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

pytestmark = pytest.mark.ddp(backend="gloo", timeout=120)
ROWS = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))


def network(dropout):
    """Its sizes are odd, so that partitions end in the middle of rows, and are padded."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, 2))


class Plain:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters(), 0.01)

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


class Fsdp(Plain):
    def __init__(self, model, **options):
        super().__init__(FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options))

    def save(self, folder):
        shards = [parameter.detach() for parameter in self.model.parameters()]
        torch.save((shards, self.optimizer.state_dict()), folder / str(dist.get_rank()))

    def load(self, folder, with_optimizer):
        shards, state = torch.load(folder / str(dist.get_rank()))
        for parameter, shard in zip(self.model.parameters(), shards, strict=True):
            parameter.data.copy_(shard)
        if with_optimizer:
            self.optimizer.load_state_dict(state)


class Zero:
    def __init__(self, model, stage):
        groups = [{"params": model[0].parameters()}, {"params": model[3].parameters()}]
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        }
        optimizer = torch.optim.Adam(groups, 0.01)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(self, loss):
        self.model.backward(loss)
        self.model.step()

    def save(self, folder):
        self.model.save_checkpoint(folder, "all", save_latest=False)

    def load(self, folder, with_optimizer):
        self.model.load_checkpoint(folder, "all", load_optimizer_states=with_optimizer)


FLAT = partial(Fsdp, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]))
ORIGINAL = partial(Fsdp, use_orig_params=True)
ZEROS = {f"zero{stage}": partial(Zero, stage=stage) for stage in (1, 2, 3) if has_deepspeed}
SETUPS = {"fsdp1": FLAT, "fsdp1-orig": ORIGINAL, **ZEROS}
each_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


def train(setup, folder=None, *, splits=True, divides=False, dropout=0.0, seeds=False):
    trainer, size = setup(network(dropout)), dist.get_world_size()
    torch.manual_seed(dist.get_rank() * seeds)
    sampler = DistributedSampler(ROWS, shuffle=False) if splits else None
    for rows in DataLoader(ROWS, 12 // size, sampler=sampler):
        trainer.step(trainer.model(rows).square().mean() / (size if divides else 1))


def resumable(setup, folder, with_optimizer=True):
    trainer, done = setup(network(0.0)), 0
    if (folder / "whole").exists():
        trainer.load(folder / "whole", with_optimizer)
        done = 1
    for step in range(done + 1, 100):
        rows = ROWS.roll(step, 0)[dist.get_rank() :: dist.get_world_size()]
        trainer.step(trainer.model(rows).square().mean())
        if step == 1:
            (folder / "part").mkdir(exist_ok=True)
            trainer.save(folder / "part")
            dist.barrier()
            if dist.get_rank() == 0:
                os.rename(folder / "part", folder / "whole")


@each_setup
def test_samples_and_dropout(ddp_group, setup):
    watched = ddp_group.using(check_data=True, check_rng=True)
    watched.run(train, setup, dropout=0.5, seeds=True)
    with pytest.raises(RankError, match="no DistributedSampler"):
        watched.run(train, setup, splits=False)
    with pytest.raises(RankError, match="same-dropout"):
        watched.run(train, setup, dropout=0.5)


def clamping(setup, ranks):
    trainer = setup(network(0.0))
    for rows in ROWS.split(8):
        trainer.step(trainer.model(rows + dist.get_rank()).square().mean())
        if dist.get_rank() in ranks:
            trainer.model.module[0].weight.data.clamp_(-0.1, 0.1)


if has_deepspeed:

    @pytest.mark.parametrize("name", ["zero1", "zero2"])
    def test_replicas_under_zero(ddp_group, name):
        watched = ddp_group.using(check_sync=True)
        watched.run(clamping, ZEROS[name], [0, 1])
        with pytest.raises(RankError, match=r"0\.weight"):
            watched.run(clamping, ZEROS[name], [0])


@each_setup
def test_same_training(ddp_group, setup):
    job, plain = partial(train, setup), partial(train, Plain)
    assert_same_training(ddp_group, job, world_sizes=[3], reference=plain)
    with pytest.raises(AssertionError, match=r"(?s)[03]\.weight.*divided by the world size"):
        assert_same_training(ddp_group, partial(job, divides=True))


@pytest.mark.thorough
@each_setup
def test_preemption(ddp_group, setup):
    assert_survives_preemption(ddp_group, Job(partial(resumable, setup), steps=3))
    forgetful = partial(resumable, setup, with_optimizer=False)
    with pytest.raises(AssertionError, match="resume-differs"):
        assert_survives_preemption(ddp_group, Job(forgetful, steps=3))
