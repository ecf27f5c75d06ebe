"""`check_data` and `check_rng`, on loops that have no assertion of their own."""

import pytest
from harness import described_tests, expect_as_described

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
