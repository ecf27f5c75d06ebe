"""Jobs whose calls of `step()` are not one to a step, and `ddp_group.record`. All tests pass."""

import contextlib
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import Fault, RankError
from pytest_ddp.checks import assert_same_training, assert_survives_preemption

pytestmark = pytest.mark.ddp(backend="gloo", timeout=120)
ROWS = torch.arange(64.0).view(8, 4, 2).sin()


class Plain:
    """One optimizer. `scale` multiplies a step's loss."""

    kind = torch.optim.AdamW

    def __init__(self):
        torch.manual_seed(0)
        self.model = DistributedDataParallel(nn.Linear(2, 2))
        self.optimizer = self.kind(self.model.parameters(), lr=0.01)
        self.parts = [self.model, self.optimizer]

    def step(self, number, rows, scale):
        self.optimizer.zero_grad()
        (self.model(rows).square().mean() * scale).backward()
        self.update(number)

    def update(self, number):
        self.optimizer.step()


class Stateless(Plain):
    kind = torch.optim.SGD


class Looking(Stateless):
    """`get_state_dict` steps an optimizer that has no state at a rate of 0, each time."""

    def step(self, *args):
        self.optimizer.zero_grad()
        get_state_dict(self.model, self.optimizer)
        super().step(*args)


class Raising(Plain):
    def update(self, number):
        hook = self.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        with contextlib.suppress(ZeroDivisionError), hook:
            self.optimizer.step()
        self.optimizer.step()


class ByGroup(Plain):
    """DeepSpeed calls `step()` once for each parameter group."""

    def __init__(self):
        super().__init__()
        self.optimizer = self.kind([{"params": [p]} for p in self.model.parameters()], lr=0.01)
        self.parts = [self.model, self.optimizer]

    def update(self, number):
        groups = self.optimizer.param_groups
        for group in groups:
            self.optimizer.param_groups = [group]
            self.optimizer.step()
        self.optimizer.param_groups = groups


class Gan(Plain):
    """The generator is updated in every fifth step, and only its loss is scaled."""

    def __init__(self, interval=lambda: 5):
        super().__init__()
        self.generator, self.interval = DistributedDataParallel(nn.Linear(2, 2)), interval()
        self.second = torch.optim.SGD(self.generator.parameters(), 0.1, momentum=0.9)
        self.parts += [self.generator, self.second]

    def step(self, number, rows, scale):
        with torch.no_grad():
            fakes = self.generator(rows)
        super().step(number, fakes, 1)
        if number % self.interval == 0:
            self.second.zero_grad()
            (self.generator(rows).square().mean() * scale).backward()
            self.second.step()


def train(make, folder, *, steps=6, save_at=None, forget=None, wrong_at=None):
    trainer, path, done = make(), folder / "last.pt", 0
    if path.exists():
        states, done = torch.load(path)
        for position, (part, state) in enumerate(zip(trainer.parts, states, strict=True)):
            if position != forget:
                part.load_state_dict(state)
    rank, size = dist.get_rank(), dist.get_world_size()
    for number in range(done + 1, steps + 1):
        trainer.step(number, ROWS[number][rank::size], size if number == wrong_at else 1)
        if number == save_at and rank == 0:
            torch.save(([part.state_dict() for part in trainer.parts], number), folder / "part")
            os.replace(folder / "part", path)
            (folder / "saved").touch()


each_trainer = pytest.mark.parametrize("make", [Looking, Raising, ByGroup, Gan])


@each_trainer
def test_the_same_training_counts_steps(ddp_group, make):
    reference = partial(train, {Looking: Stateless, Gan: Gan}.get(make, Plain))
    assert_same_training(ddp_group, partial(train, make), reference=reference, world_sizes=[2])
    with pytest.raises(AssertionError, match=r"(?s)^step 5: parameter.*2 times too large"):
        assert_same_training(ddp_group, partial(train, make, wrong_at=5))


def test_an_interval_that_depends_on_the_world_size(ddp_group):
    make = partial(Gan, lambda: 6 // dist.get_world_size())
    with pytest.raises(AssertionError, match=r"^step 3: .* step 3 at world size 2, and in 6") as e:
        assert_same_training(ddp_group, partial(train, make))
    assert "wrong-gradient" not in str(e.value)


@each_trainer
def test_preemption_counts_steps(ddp_group, make):
    job = partial(train, make, steps=7, save_at=5)
    assert_survives_preemption(ddp_group, job)
    broken = partial(job, forget=2 if make is Gan else 0)
    with pytest.raises(AssertionError, match=r"(?s)other weights.*ended \d.*2 of the job's 7 "):
        assert_survives_preemption(ddp_group, broken)


def refused_step(model, optimizer):
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)


@pytest.mark.parametrize("before", [get_state_dict, refused_step])
def test_a_fault_fires_at_its_step(ddp_group, before):
    def step_at_signal():
        trainer, told = Plain(), []
        signal.signal(signal.SIGUSR1, lambda *_: told.append(True))
        before(*trainer.parts)
        for number in (1, 2, 3):
            trainer.step(number, ROWS[number], 1)
            if told:
                return number

    assert ddp_group.using(inject=Fault("SIGUSR1", step=2)).run(step_at_signal) == [2, 2]


def test_recording_a_function(ddp_group):
    trace = ddp_group.record(partial(train, Gan, save_at=2))
    assert [[step.number for step in rank.steps] for rank in trace.ranks] == [[*range(1, 7)]] * 2
    fourth, fifth = trace.ranks[1].steps[3:5]
    assert (fourth.learning_rates, fifth.learning_rates) == ([0.01], [0.01, 0.1])
    assert [call.name for call in fourth.collectives] == ["all_reduce"]
    assert [batch.size for batch in fourth.batches] == [2]
    renamed = [access.path for access in trace.ranks[0].files if access.kind == "rename"]
    assert [os.path.basename(path) for path in renamed] == ["last.pt"]
    with pytest.raises(RankError, match="ZeroDivisionError"):
        ddp_group.record(lambda folder: 1 / 0)
    with pytest.raises(TypeError, match=r"ddp_group\.record takes a function of a folder"):
        ddp_group.record("train.py")


SCRIPT = """
import pathlib, sys
import torch

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(int(sys.argv[1])):
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
pathlib.Path(*sys.argv[2:], "done").touch()
torch.distributed.destroy_process_group()
"""


def test_recording_a_script(ddp_group, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.py").write_text(SCRIPT)
    for job in (["short.py", 2, "{folder}"], ["-m", "short", 2]):
        assert [len(rank.steps) for rank in ddp_group.record(job).ranks] == [2, 2]
    assert not (tmp_path / "done").exists()
    assert "Exception ignored" not in capsys.readouterr().err
    with pytest.raises(RankError, match="IndexError"):
        ddp_group.record(["short.py"])


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("print('usage')", "never imported torch"),
        ("import torch, posix; posix._exit(0)", "left without its exit handlers"),
    ],
)
def test_an_incomplete_trace_is_refused(ddp_group, tmp_path, script, reason):
    (path := tmp_path / "idle.py").write_text(script)
    with pytest.raises(pytest.fail.Exception, match=f"no complete trace.*{reason}"):
        ddp_group.record([path])
