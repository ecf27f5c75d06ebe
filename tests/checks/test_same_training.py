"""`assert_same_training` on jobs of our own; and the steps and the trace of any whole job."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "which", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_scenarios(project, which):
    project.add("same_training").run("--ddp-strict", "-m", which).expect_all_passed()


@pytest.mark.parametrize(
    "which", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_jobs_with_random_numbers_and_other_ordinary_traits(project, which):
    project.add("fair_training").run("--ddp-strict", "-m", which).expect_all_passed()


def test_steps_of_a_job_and_its_record(project):
    project.add("job_steps").run("--ddp-strict").expect_all_passed()
