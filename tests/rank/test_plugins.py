"""Pytest's options, and the plugins that people use beside this one."""

import json
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.slow

MIXED = """
    def test_good(ddp):
        print("hello from", ddp.rank)

    def test_bad(ddp):
        assert ddp.rank == 0, "<planted> & so on"

    def test_after(ddp):
        pass
"""


@pytest.fixture
def mixed(project):
    project.write("test_mixed.py", MIXED)
    return project


def test_exitfirst_then_last_failed(mixed):
    assert list(mixed.run("-x").results) == ["test_good", "test_bad"]
    assert list(mixed.run("--lf").results) == ["test_bad"]


@pytest.mark.parametrize("capture", ["no", "tee-sys"])
def test_output_without_capture(mixed, capture):
    output = mixed.run(f"--capture={capture}", "-k", "good").output
    assert "[rank 0] hello from 0\n" in output
    assert "[rank 1] hello from 1\n" in output


def test_live_logs(project):
    project.write("test_it.py", "import logging\ndef test_it(ddp): logging.warning('hi')")
    assert "[rank 1] WARNING  root:test_it.py:2 hi" in project.run("-o", "log_cli=1").output


@pytest.mark.parametrize("plugin", ["terminal", "capture", "cacheprovider", "tmpdir", "timeout"])
def test_without_a_builtin_plugin(mixed, plugin):
    mixed.write("pytest.ini", f"[pytest]\naddopts = -p no:{plugin}\n")
    run = mixed.run(basetemp=plugin != "tmpdir")
    assert [result.outcome for result in run.results.values()] == ["passed", "failed", "passed"]


@pytest.mark.parametrize("style", ["short", "line", "native", "no"])
def test_traceback_styles(mixed, style):
    assert "rank 1: AssertionError: <planted>" in mixed.run(f"--tb={style}").output


def test_pdb_without_a_terminal_explains_itself(mixed):
    run = mixed.run("--pdb")
    run.expect("test_bad", "failed", "--pdb opened no prompt", "pytest's own input is not one")
    run.expect("test_after", "passed")
    assert "(Pdb)" not in run.output


def test_setup_only(mixed):
    mixed.run("--setup-only").expect_all_passed()


def test_xdist_with_junit_and_coverage(project, start_method):
    project.write(
        "library.py",
        """
        def work(rank):
            if rank == 0:
                return "first"
            return "other"

        def before_a_crash():
            return "counted"

        def unused():
            return "never"
        """,
    )
    project.write(
        "test_it.py",
        """
        import os
        import library

        def test_good(ddp, worker_id):
            assert worker_id == "gw0"
            library.work(ddp.rank)
            if ddp.rank == 1:
                library.before_a_crash()

        def test_crash(ddp):
            if ddp.rank == 1:
                os._exit(0)
        """,
    )
    run = project.run(start_method, "-n1", "--cov=library", "--cov-report=json", "--junitxml=j.xml")
    run.expect("test_good", "passed")
    run.expect("test_crash", "failed", "rank 1: exited with code 0")
    assert "ddp: world size 2" in run.output
    (failure,) = ElementTree.parse(project.path / "j.xml").iter("failure")
    assert failure.get("message") == "rank 1: exited with code 0"
    report = json.loads((project.path / "coverage.json").read_text())
    assert report["files"]["library.py"]["missing_lines"] == [11]


def test_xdist_workers_run_groups_side_by_side(project):
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.ddp(fresh=True)
        @pytest.mark.parametrize("number", range(12))
        def test_it(ddp, number):
            assert ddp.gather(number) == [number, number]
        """,
    )
    project.run("-n2").expect_all_passed()


def test_coverage_counts_ranks_and_closures(project):
    project.write(
        "test_it.py",
        """
        def test_marked(ddp):
            if ddp.rank == 1:
                print("rank 1 alone")

        def test_driven(ddp_group):
            def closure():
                return 1
            assert ddp_group.run(closure) == [1, 1]
        """,
    )
    project.run("--cov=.", "--cov-branch", "--cov-fail-under=100").expect_all_passed()


def test_reruns_get_new_ranks(project, start_method):
    project.write(
        "test_it.py",
        """
        import os
        import pathlib

        def test_it(ddp):
            marker = pathlib.Path("tried")
            if ddp.rank == 1 and not marker.exists():
                marker.touch()
                os._exit(1)
            ddp.gather(None)
        """,
    )
    run = project.run(start_method, "--reruns=1", "--only-rerun=exited")
    assert (run.code, run["test_it"].outcome) == (0, "rerun")


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout_sets_the_limit(project, method):
    project.write(
        "test_it.py",
        """
        import time
        import pytest

        @pytest.mark.timeout(0.5)
        def test_slow(ddp):
            time.sleep(600)

        @pytest.mark.timeout(0.1)
        @pytest.mark.ddp(timeout=60)
        def test_marker_wins():
            time.sleep(0.3)
        """,
    )
    run = project.run(f"--timeout-method={method}")
    run.expect("test_slow", "failed", "ranks 0-1: timed out after 0.5 s")
    run.expect("test_marker_wins", "passed")


def test_pytest_timeout_of_a_driving_test_shows_stacks(project):
    project.write(
        "test_it.py",
        """
        import time
        import pytest

        def test_warm_up(ddp_group):
            ddp_group.run(int)

        @pytest.mark.timeout(1)
        def test_slow(ddp_group):
            ddp_group.run(lambda: time.sleep(600))

        def test_next(ddp_group):
            assert ddp_group.run(int) == [0, 0]
        """,
    )
    run = project.run()
    run.expect("test_slow", "failed", "ranks 0-1: timed out", "time.sleep(600)")
    run.expect("test_next", "passed")


def test_warnings_as_errors(project, start_method):
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error\n")
    project.write(
        "test_it.py",
        """
        import warnings

        def test_quiet(ddp):
            ddp.gather(None)

        def test_warns(ddp):
            if ddp.rank:
                warnings.warn("planted")
        """,
    )
    run = project.run(start_method, "-W", "ignore::pytest.PytestAssertRewriteWarning")
    run.expect("test_quiet", "passed")
    run.expect("test_warns", "failed", "rank 1: UserWarning: planted")
