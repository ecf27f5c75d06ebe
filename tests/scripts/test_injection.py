"""Faults that are injected into tests and into functions."""

import math
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import Fault, RankError

pytestmark = pytest.mark.ddp(backend="gloo")


def train(steps=3, make_optimizer=torch.optim.SGD):
    """Accumulate two batches in each step, and return the steps' largest gradients."""
    model, peaks = DistributedDataParallel(torch.nn.Linear(2, 1)), []
    optimizer = make_optimizer(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        with model.no_sync():
            model(torch.ones(2)).backward()
        model(torch.ones(2)).backward()
        peaks.append(model.module.weight.grad.max().item())
        optimizer.step()
    return peaks


@pytest.mark.ddp(inject=[Fault("inf", step=2, rank=0), Fault("NaN", step=3, rank=1)])
def test_bad_numbers_reach_one_rank_only(ddp):
    first, second = ddp.gather(train())
    assert first == [2, math.inf, 2]
    assert (second[:2], math.isnan(second[2])) == ([2, 2], True)


def test_a_signal_comes_as_the_step_ends(ddp_group):
    def steps_before_the_signal():
        def zero(parameters, lr):
            made.append(ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr))
            return made[0]

        def note(*_):
            seen.extend(int(state["step"]) for state in made[0].optim.state.values())

        made, seen = [], []
        before = signal.signal(signal.SIGUSR1, note)
        train(make_optimizer=zero)
        signal.signal(signal.SIGUSR1, before)
        return seen

    assert ddp_group.using(inject=Fault("SIGUSR1", step=2)).run(steps_before_the_signal) == [
        [2],
        [2],
    ]
    with pytest.raises(RankError, match="rank 1: died of SIGKILL"):
        ddp_group.using(inject=Fault("SIGKILL", step=1, rank=1)).run(train)
    assert ddp_group.run(dist.get_rank) == [0, 1]


def test_a_fault_that_never_fires_is_no_rank_error(ddp_group):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)never fired.*ZeroDivisionError"):
        ddp_group.using(inject=Fault("SIGKILL", step=1, rank=1)).run(lambda: 1 / 0)


def test_a_test_fails_if_its_fault_never_fires(project):
    project.write(
        "test_it.py",
        """
        import pytest
        from pytest_ddp import Fault

        @pytest.mark.ddp(inject=Fault("inf", step=1, rank=1))
        def test_it():
            pass
        """,
    )
    project.run().expect("test_it", "failed", "never fired on rank 1")


def test_bad_input(ddp_group):
    with pytest.raises(ValueError, match="such as 'SIGTERM', or 'inf' or 'nan'; got 'crash'"):
        Fault("crash", step=1)
    with pytest.raises(ValueError, match="step must be a whole number of at least 1, got 0"):
        Fault("inf", step=0)
    with pytest.raises(pytest.UsageError, match="a rank that a world of size 2 does not have"):
        ddp_group.using(world_size=2, inject=Fault("inf", step=1, rank=2))
    with pytest.raises(pytest.UsageError, match="must be a Fault or a list"):
        ddp_group.using(inject="SIGTERM")
