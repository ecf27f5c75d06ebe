import ctypes
import math
import os
import random
import struct
import time
import unittest

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, assume, event, example, find, given, note, settings, target
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from torch.nn.parallel import DistributedDataParallel

seeded = settings(derandomize=True, database=None, max_examples=30)
settings.register_profile("seeded", seeded)
settings.load_profile("seeded")


def same_everywhere(ddp, value):
    assert len(set(ddp.gather(repr(value)))) == 1


# Sound properties.


@settings(derandomize=False)
@given(st.lists(st.integers()), st.text(st.characters()), st.binary(), st.floats(), st.randoms())
def test_same_example(ddp, numbers, text, data, number, generator):
    same_everywhere(ddp, [numbers, text, data, struct.pack("d", number), generator.random()])


@given(st.functions(returns=st.integers()), st.sets(st.integers(), min_size=3), st.data())
def test_draws_between_collectives(ddp, function, unique, data):
    size = data.draw(st.integers(1, 4))
    dist.all_reduce(torch.ones(size))
    same_everywhere(ddp, [function(), sorted(unique), data.draw(st.integers(0, size))])
    event("drawn")
    target(size)


@settings(max_examples=2)
@given(st.booleans())
@example(True)
def test_ranks_keep_their_own_randomness(ddp, flag):
    for draw in (random.random, numpy.random.rand, lambda: torch.rand(1).item()):
        assert len(set(ddp.gather(draw()))) == ddp.world_size


@given(st.integers(0, 20))
@example(3)
def test_assume_on_one_rank(ddp, number):
    if ddp.rank == 1:
        assume(number % 3)
    dist.barrier()
    assert number % 3


@pytest.fixture
def model():
    return DistributedDataParallel(torch.nn.Linear(2, 2))


@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 5))
def test_a_fixture_holds_the_group(ddp, model, number):
    assume(ddp.rank == 0 or number > 0)
    model(torch.randn(1, 2)).sum().backward()
    same_everywhere(ddp, model.module.weight.grad.tolist())


@pytest.mark.parametrize("offset", [1])
@pytest.mark.ddp(world_size=[2, 3])
class TestOwnFixtures:
    @settings(max_examples=2)
    @given(st.integers())
    def test_it(self, ddp_tmp_path, offset, number):
        time.sleep(0.3)
        assert ddp_tmp_path.is_dir()


@settings(max_examples=2)
@given(st.integers())
def test_driven(ddp_group, ddp_tmp_path, number):
    assert ddp_group.run(lambda: time.sleep(0.3) or number) == [number] * 2


@given(st.integers(min_value=0))
@example(-1).xfail(raises=ValueError)
def test_expected_example(ddp, number):
    if ddp.rank == 1:
        math.sqrt(min(number, 1))
    dist.barrier()


@pytest.mark.ddp(check_sync=True)
@settings(max_examples=5)
@given(st.integers(0, 3))
def test_replicas_are_watched(ddp, steps):
    train(steps, lambda model: model)


def train(steps, through):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        through(model)(torch.randn(2)).backward()
        optimizer.step()


def test_properties_inside_a_test(ddp):
    seen = []

    @given(st.integers(0, 10))
    def first(number):
        seen.append(number)

    first()
    first()
    same_everywhere(ddp, seen)
    assert len(seen) == 22
    assert ddp.rank == 0 or find(st.integers(), lambda n: n > 4) == 5


class Counter(RuleBasedStateMachine):
    limit = math.inf

    def __init__(self):
        super().__init__()
        self.total = 0

    @rule(amount=st.integers(0, 3))
    def add(self, amount):
        self.total += amount

    @invariant()
    def agree(self):
        assert dist.get_rank() == 0 or self.total < self.limit
        total = torch.tensor(self.total)
        dist.all_reduce(total)
        assert total == self.total * dist.get_world_size()


Counter.TestCase.settings = settings(max_examples=5, stateful_step_count=5)
TestCounter = pytest.mark.ddp(Counter.TestCase)


# Broken ones.


@given(st.lists(st.integers()))
def test_shrinks_while_peers_wait(ddp, numbers):
    note(f"seen by rank {ddp.rank}")
    if ddp.rank == 1:
        assert sum(numbers) < 100
    dist.barrier()


@given(st.data())
def test_shrinks_draws(ddp, data):
    first = data.draw(st.integers(0, 50), label="first")
    dist.barrier()
    second = data.draw(st.integers(0, 50), label="second")
    assert ddp.rank == 0 or first < 3 or second < 5
    dist.barrier()


@given(st.integers(0, 7))
def test_mismatch(ddp, size):
    dist.all_reduce(
        torch.ones(2), op=dist.ReduceOp.MAX if size * ddp.rank > 4 else dist.ReduceOp.SUM
    )


@pytest.mark.ddp(check_sync=True)
@given(st.integers(0, 3))
def test_replicas_diverge(ddp, steps):
    train(steps, lambda model: model.module)


@given(st.integers(0, 3))
def test_crash(ddp, number):
    if ddp.rank == 1 and number >= 2:
        ctypes.string_at(0)
    dist.barrier()


@given(st.just(7))
@example(9)
def test_exit_in_an_explicit_example(ddp, number):
    if ddp.rank == 1 and number == 9:
        os._exit(0)


@given(st.integers())
@example(5).xfail()
def test_expected_example_passes(ddp, number):
    pass


@pytest.mark.ddp(timeout=5)
@given(st.just(41))
def test_hang(ddp, number):
    time.sleep(600 * ddp.rank)


@pytest.mark.ddp(timeout=1)
@settings(max_examples=10**9)
@given(st.integers())
def test_endless(ddp, number):
    pass


@given(st.just(0))
def test_a_failure_beats_a_rejection(ddp, number):
    assume(ddp.rank == 1)
    time.sleep(0.1)
    raise KeyError("late")


@given(st.booleans())
def test_fails_once(ddp, ddp_tmp_path, flag):
    mark = ddp_tmp_path / str(ddp.rank)
    first = not mark.exists()
    mark.touch()
    assert not first


@pytest.fixture
def complaints(model):
    yield (found := [])
    assert not found


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.just(1))
@example(0)
def test_a_teardown_between_examples_counts(ddp, complaints, number):
    if number == 0:
        complaints.append("early")
        assume(ddp.rank == 0)
    dist.barrier()


@given(st.booleans())
def test_never_satisfied(ddp, flag):
    assume(ddp.rank == 0)


@given(st.data())
def test_ranks_draw_differently(ddp, data):
    data.draw(st.integers(0, ddp.rank + 1))


@given(st.data())
def test_one_rank_draws_more(ddp, data):
    if ddp.rank == 0:
        data.draw(st.booleans())
    same_everywhere(ddp, data.draw(st.booleans()))


def test_one_rank_calls_a_property(ddp):
    if ddp.rank == 0:
        given(flag=st.booleans())(lambda flag: None)()
    dist.barrier()


@given(st.booleans())
def test_generator(ddp, flag):
    return (1 / 0 for _ in "1")


@given(st.booleans())
def test_users_own_fixture(ddp, tmp_path, flag):
    pass


@given(st.booleans())
def test_skip(ddp, flag):
    if ddp.rank == 1:
        pytest.skip("not here")
    dist.barrier()


@pytest.mark.xfail(strict=True)
@given(st.booleans())
def test_xfail(ddp, flag):
    assert not (flag and ddp.rank)


def test_machine(ddp):
    run_state_machine_as_test(type("Small", (Counter,), {"limit": 3}), settings=seeded)


@pytest.mark.ddp
class TestUnittest(unittest.TestCase):
    @given(st.integers(0, 9))
    def test_it(self, number):
        assert number * dist.get_rank() < 4


def test_the_next_test_is_sound(ddp):
    assert ddp.gather(ddp.rank) == [0, 1]
