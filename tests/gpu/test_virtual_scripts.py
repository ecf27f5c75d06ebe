"""Unedited scripts on virtual GPUs."""

import pytest
from harness import described_tests, expect_as_described

SCENARIO = described_tests("virtual_scripts")


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("virtual_scripts").run("--ddp-timeout=120")


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIO)
def test_scenario(run, name):
    expect_as_described(run, name, SCENARIO[name])
