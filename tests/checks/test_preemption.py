"""`assert_survives_preemption` on jobs of our own, and on the savers of real libraries."""

import pytest
from harness import needs_gloo_average

pytestmark = pytest.mark.slow


def test_scenarios(project):
    project.add("preemption", "lost_state").run(
        "--ddp-strict", "-m", "not thorough"
    ).expect_all_passed()


@pytest.mark.thorough
def test_further_scenarios(project):
    project.add("preemption", "lost_state").run(
        "--ddp-strict", "-m", "thorough"
    ).expect_all_passed()


@needs_gloo_average
@pytest.mark.thorough
def test_the_savers_of_libraries(project):
    project.add("savers").run("--ddp-strict").expect_all_passed()
