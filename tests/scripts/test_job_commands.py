"""`Job` on scripts as people write them."""

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "which", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_scenarios(project, which):
    project.add("job_commands").run("--ddp-strict", "-m", which).expect_all_passed()
