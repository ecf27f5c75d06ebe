"""A diagnosis names the work that a rank left out, lists every fault, and can accept some."""

import pytest
from harness import described_tests, expect_as_described, needs_gloo_average, phrases

pytestmark = pytest.mark.slow
DESCRIBED = described_tests("skipped_work")


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("skipped_work").run("--ddp-timeout=100")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[needs_gloo_average] * ("fsdp" in name)) for name in DESCRIBED],
)
def test_the_report_fits(run, name):
    says, never = phrases(DESCRIBED[name], "Says"), phrases(DESCRIBED[name], "Never")
    expect_as_described(run, name, "; ".join(says))
    if not any("These causes fit" in phrase for phrase in says):
        never.append("These causes fit")
    for key in (key for key in run.results if key.partition("[")[0] == name):
        assert not [phrase for phrase in [*never, "timed out"] if phrase in run[key].text]
