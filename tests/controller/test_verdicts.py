"""Mixed outcomes become one verdict."""

import re

import pytest
from harness import SCENARIOS

NAMES = re.findall(r"def (test_\w+)", (SCENARIOS / "verdicts.py").read_text())


@pytest.fixture(scope="module")
def verdicts(new_project):
    return new_project().add("verdicts").run("--ddp-timeout=60")


@pytest.mark.parametrize("name", NAMES)
def test_verdict(verdicts, name):
    (found,) = (key for key in verdicts.results if key.endswith(name))
    assert "timed out" not in verdicts.expect(found, name.rpartition("_")[2]).text


def test_equal_failures_are_folded(project):
    project.write(
        "test_it.py",
        """
        import torch.distributed as dist

        def test_it(ddp):
            dist.barrier()
            if ddp.rank:
                raise ValueError(object())
        """,
    )
    text = project.run("--ddp-world-size=4").expect("test_it", "failed").text
    assert text.startswith("ranks 1-3: ValueError")
    assert text.count("def test_it") == 1


def test_a_failed_subtest_fails_its_test(project):
    project.write(
        "test_it.py",
        """
        import os

        def test_it(ddp, subtests):
            for index in range(2):
                with subtests.test(index=index):
                    assert index * ddp.rank == 0

        def test_crash(ddp, subtests):
            with subtests.test("first"):
                assert ddp.rank == 0
            if ddp.rank == 1:
                os._exit(0)
        """,
    )
    run = project.run()
    run.expect("test_it (index=0)", "passed")
    run.expect("test_it (index=1)", "failed", "rank 1: ", "assert (1 * 1) == 0")
    run.expect("test_it", "failed", "rank 1: contains 1 failed subtest")
    run.expect("test_crash [first]", "failed", "assert 1 == 0")
    run.expect("test_crash", "failed", "rank 1: exited with code 0")


def test_exit_in_a_rank_stops_the_run(project):
    project.write(
        "test_it.py",
        """
        import pytest

        def test_first(ddp):
            if ddp.rank:
                pytest.exit("enough", returncode=0)

        def test_second(ddp):
            pass
        """,
    )
    run = project.run()
    assert run.code != 0
    assert list(run.results) == ["test_first"]


def test_wide_teardown_error_comes_at_the_end_of_its_scope(project):
    project.write(
        "test_a.py",
        """
        import pytest

        @pytest.fixture(scope="module")
        def wide(ddp):
            yield
            assert ddp.rank == 0

        def test_on_ranks(wide):
            pass

        def test_ordinary():
            pass
        """,
    )
    project.write("test_b.py", "def test_elsewhere(ddp): pass")
    run = project.run()
    run.expect("test_on_ranks", "passed")
    run.expect("test_ordinary", "teardown error", "rank 1: ")
    run.expect("test_elsewhere", "passed")
