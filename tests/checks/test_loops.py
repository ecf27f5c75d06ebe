"""`check_data` and `check_rng`, on loops that have no assertion of their own."""

import random

import pytest
from harness import described_tests, expect_as_described

from pytest_ddp._rules.samples import shared_samples

CASES = described_tests("loops")


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("loops").run("--ddp-strict")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_scenario(run, name):
    expect_as_described(run, name, CASES[name])


@pytest.mark.slow
def test_the_options_check_what_trains_and_leave_the_rest_alone(project):
    project.write(
        "test_it.py",
        """
        import torch

        def test_idle(ddp):
            pass

        def test_one_seed(ddp):
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            model(torch.randn(2, 4)).sum().backward()
        """,
    )
    for option, phrase in ("data", "the same samples"), ("rng", "the same random numbers"):
        run = project.run(f"--ddp-check-{option}", "--ddp-strict")
        run.expect("test_idle", "passed")
        run.expect("test_one_seed", "failed", phrase)


@pytest.mark.parametrize("values", [2, 10, 100, 10_000])
@pytest.mark.parametrize("count", [16, 64, 500])
def test_ranks_that_draw_at_random_seldom_seem_to_overlap(values, count):
    source = random.Random(0)
    draws = [[source.randrange(values) for _ in range(count)] for _ in range(400)]
    assert sum(map(bool, map(shared_samples, draws[::2], draws[1::2]))) <= 1
    assert shared_samples(draws[0], draws[0])
