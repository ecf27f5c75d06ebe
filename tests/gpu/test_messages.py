"""Sends and recvs hang on virtual GPUs exactly where they do on real ones."""

import os

import pytest
from harness import described_tests, expect_as_described

from pytest_ddp._gpu.devices import take_inventory

pytestmark = pytest.mark.slow

SCENARIO = described_tests("messages")


@pytest.fixture(scope="module", params=["virtual", "cuda"])
def device(request):
    if request.param == "cuda" and not take_inventory(os.environ).nccl:
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="module")
def run(new_project, device):
    project = new_project().add("messages")
    project.write("conftest.py", "from pytest_ddp._run import monitor\nmonitor.PATIENCE = 2.0\n")
    return project.run(f"--ddp-device={device}", "--ddp-share-gpu", "--ddp-lease-dir=leases")


@pytest.mark.parametrize("name", SCENARIO)
def test_scenario(run, device, name):
    # How much real NCCL buffers depends on the machine, so nothing proves that deadlock.
    is_unproven = device == "cuda" and "large" in name
    expect_as_described(run, name, "timed out" if is_unproven else SCENARIO[name])
