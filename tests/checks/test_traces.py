"""Rules over the trace, ours and the user's, on real ranks."""

import pytest
from harness import described_tests, expect_as_described

CASES = described_tests("traces")

pytestmark = pytest.mark.slow

XFAILS = """
import pytest, torch

def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)).module
    model(torch.randn(4)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

@pytest.mark.ddp(check_sync=True)
class TestXfail:
    @pytest.mark.xfail(strict=True)
    def test_any(self): train()

    @pytest.mark.xfail(raises=AssertionError, strict=True)
    def test_assertion(self): train()

    @pytest.mark.xfail(raises=KeyError)
    def test_other(self): train()
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().add("traces")
    project.write("test_xfails.py", XFAILS)
    return project.run("--ddp-backend=gloo", "--ddp-strict")


@pytest.mark.parametrize("name", CASES)
def test_scenario(run, name):
    expect_as_described(run, name, CASES[name])


def test_a_finding_counts_as_an_assertion_for_xfail(run):
    run.expect("TestXfail::test_any", "xfailed")
    run.expect("TestXfail::test_assertion", "xfailed")
    run.expect("TestXfail::test_other", "failed", "[replicas-differ]")
