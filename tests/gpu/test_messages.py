"""The orders of sends and recvs in one scenario, on virtual GPUs and on real ones."""

import os
import re

import pytest
from harness import described_tests, expect_as_described

from pytest_ddp._gpu.devices import take_inventory

pytestmark = pytest.mark.slow

SCENARIO = described_tests("messages")
#: On real NCCL these hangs depend on its buffers and communicators, which no journal shows.
UNPROVEN = ("large", "a_batch_for_a_single_recv", "a_send_behind_an_irecv")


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
    if device == "cuda" and any(part in name for part in UNPROVEN):
        assert re.match(r"deadlock|ranks? [-\d]+: timed out", run.expect(name, "failed").text)
    else:
        expect_as_described(run, name, SCENARIO[name])
