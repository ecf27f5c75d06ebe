"""`assert_same_training` on what a job leaves, returns and logs."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "which", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_scenarios(project, which):
    project.add("job_outputs").run("--ddp-strict", "-m", which).expect_all_passed()
