"""Existing suites run with their bodies unedited."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(new_project):
    pytest.importorskip("expecttest")
    return new_project().add("other_harnesses").run("--ddp-timeout=60", "--ddp-backend=gloo")


def test_outcomes(run):
    assert len(run.results) > 18, run.output
    for name, result in run.results.items():
        expected = "failed" if "broken" in name else "skipped" if "skipped" in name else "passed"
        assert result.outcome == expected, f"{name}\n{result.text}"


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("TestAsTorchWritesThem::test_broken_on_one_rank", "rank 2: AssertionError: planted"),
        ("TestAsTorchWritesThem::test_broken_ops", "reduce op"),
        ("TestAsTorchWritesThem::test_skipped_by_exit_code", "small world size"),
        ("TestAsTorchWritesThem::test_skipped_on_one_rank", "its own reason"),
        ("TestHalfMoved::test_broken_body_runs", "it ran"),
        ("test_broken_by_the_test_before", "(5, ['mesh']) == (5, [])"),
        ("test_broken_by_the_test_before", "first: test_other_harnesses.py::test_seed_off_leaves"),
        ("test_broken_by_the_test_before", "fresh=True"),
    ],
)
def test_reports(run, name, phrase):
    assert phrase in run[name].text


def test_every_test_on_ranks(project):
    project.write(
        "test_it.py",
        """
        import os
        import pytest

        def test_ordinary():
            assert os.environ["WORLD_SIZE"] == "2"

        def test_driving(ddp_group):
            assert "WORLD_SIZE" not in os.environ

        @pytest.mark.no_ddp
        class TestLeftOut:
            def test_it(self):
                assert "WORLD_SIZE" not in os.environ

            @pytest.mark.ddp
            def test_the_closer_marker_wins(self):
                assert os.environ["WORLD_SIZE"] == "2"
        """,
    )
    project.run("--ddp-all", "--strict-markers").expect_all_passed()
