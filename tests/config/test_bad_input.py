"""Bad settings are refused before any rank starts; huge output and results do no harm."""

import re
from pathlib import Path

import pytest

UNKNOWN_CODE = "the unknown code 'same_sample' (did you mean 'same-samples'?)"


def refused(run, message):
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert message in run.output
    assert not run.results


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--ddp-world-size=0", "--ddp-world-size must be a whole number of at least 1, got 0"),
        ("--ddp-world-size=2,-1", "got -1"),
        ("--ddp-world-size=two", "got 'two'"),
        ("--ddp-world-size=65", "past the limit of 64 ranks; if this machine can take"),
        ("--ddp-backend=mpi", "--ddp-backend must be one of auto, gloo, nccl, got 'mpi'"),
        ("--ddp-timeout=nan", "--ddp-timeout must be a number of seconds, or 0 for no limit"),
        ("--ddp-start-method=frok", "did you mean 'fork'?"),
        ("-oddp_world_size=1.5", "ddp_world_size must be a whole number of at least 1, got '1.5'"),
        ("-oddp_fresh=maybe", "ddp_fresh"),
        ("--ddp-debug-rank=-1", "--ddp-debug-rank must be the number of a rank, from 0, got '-1'"),
        ("--ddp-accept=unchecked,same_sample", f"--ddp-accept has {UNKNOWN_CODE}"),
    ],
)
def test_bad_option(project, option, message):
    project.write("test_it.py", "def test_it(ddp): pass")
    refused(project.run(option), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("wordl_size=2", "unknown argument 'wordl_size' (did you mean 'world_size'?)"),
        ("world_size=[2, 0]", "world_size must be a whole number of at least 1, got 0"),
        ("4", "it takes keyword arguments only, got 4"),
        ("accept=['same_sample']", f"accept has {UNKNOWN_CODE}"),
        ("accept='same_sample', rules=[print]", f"accept has {UNKNOWN_CODE}"),
        ("accept=True", "accept must be a list of strings, got True"),
        ("rules=['check_sync']", "rules must be a list of functions that take a trace"),
        ("local_parameters=[1]", "local_parameters must be a list of strings, got [1]"),
    ],
)
def test_bad_marker(project, arguments, message):
    project.write(
        "test_it.py",
        f"import pytest\ndef test_a(ddp): pass\n@pytest.mark.ddp({arguments})\ndef test_it(): pass",
    )
    refused(project.run(), f"test_it.py::test_it: ddp marker: {message}")


@pytest.mark.slow
def test_bad_marker_under_xdist(project):
    project.write("test_it.py", "import pytest\n@pytest.mark.ddp(size=2)\ndef test_it(): pass")
    run = project.run("-n1")
    assert run.code not in (0, 5)
    assert "unknown argument 'size'" in run.output
    assert "INTERNALERROR" not in run.output


def test_an_unknown_code_in_the_ini_file(project):
    project.write("pytest.ini", "[pytest]\nddp_accept =\n  unchecked\n  same_sample")
    project.write("test_it.py", "def test_it(ddp): pass")
    refused(project.run("--ddp-accept=same-order"), f"ddp_accept has {UNKNOWN_CODE}")


def test_the_option_takes_the_code_of_a_rule_of_any_collected_test(project):
    project.write(
        "test_it.py",
        "import pytest\ndef test_a(): pass\n@pytest.mark.ddp(rules=[print])\ndef test_b(): pass",
    )
    project.run("--ddp-accept=my-own", "-k", "test_a").expect_all_passed()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"accept": ["same_sample"]}, f"accept has {UNKNOWN_CODE}"),
        ({"accept": ["my-own"]}, "accept has the unknown code 'my-own'"),
        ({"rules": [None]}, "rules must be a list of functions"),
        ({"local_parameters": 3}, "local_parameters must be a list of strings, got 3"),
    ],
)
def test_bad_arguments_of_using(ddp_group, arguments, message):
    with pytest.raises(pytest.UsageError, match=re.escape(f"ddp_group.using: {message}")):
        ddp_group.using(**arguments)


def test_both_fixtures_at_once(project):
    project.write("test_it.py", "def test_it(ddp, ddp_group): pass")
    refused(project.run(), "drop one of them")


def test_the_limit_can_be_raised(project):
    project.write("test_it.py", "def test_it(ddp): pass")
    run = project.run("--ddp-world-size=2,65", "--ddp-max-world-size=65", "--collect-only", "-q")
    assert "test_it[ws65]" in run.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "table",
    [
        pytest.param(
            "[tool.pytest]\nddp_world_size = [1, 3]\nddp_timeout = 30\nddp_fresh = true",
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="new in pytest 9"),
        ),
        "[tool.pytest.ini_options]\nddp_world_size = [1, 3]",
        '[tool.pytest.ini_options]\nddp_world_size = "1, 3"',
    ],
)
def test_settings_in_toml(project, table):
    (project.path / "pytest.ini").unlink()
    project.write("pyproject.toml", table)
    project.write("test_it.py", "def test_it(ddp): pass")
    assert list(project.run().results) == ["test_it[ws1]", "test_it[ws3]"]
    assert list(project.run("--ddp-world-size=2").results) == ["test_it"]


def test_a_run_is_selected_by_its_id(project):
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.parametrize("x", [pytest.param(1, marks=pytest.mark.ddp(world_size=[1, 3]))])
        def test_it(ddp, x):
            assert ddp.world_size == 3
        """,
    )
    project.run("test_it.py::test_it[1-ws3]").expect_all_passed()


@pytest.mark.slow
def test_a_hundred_megabytes(project):
    project.write(
        "test_it.py",
        """
        def test_prints(ddp):
            if ddp.rank == 1:
                print("first")
                for _ in range(100_000):
                    print("x" * 999)
                print("last")
                assert False

        def test_returns(ddp_group):
            assert [len(data) for data in ddp_group.run(bytes, 10**8)] == [10**8] * 2
        """,
    )
    run = project.run()
    run.expect("test_returns", "passed")
    shown = run.expect("test_prints", "failed").sections
    assert len(shown) < 2_000_000
    assert "[rank 1] first" in shown
    assert "[rank 1] last" in shown
    whole = Path(re.search(r"all of it is in (.*)", shown)[1])
    assert whole.stat().st_size == 10**8 + len("first\nlast\n")
    whole.unlink()
