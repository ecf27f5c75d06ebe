"""`assert_same_training` on what a job leaves, returns and logs."""

import pytest

pytestmark = pytest.mark.slow


def test_scenarios(project):
    project.add("job_outputs").run("--ddp-strict").expect_all_passed()
