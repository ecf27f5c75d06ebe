"""These tests cover the `ddp_case` marker, the `reproduces` block and the closing table."""

import re

import pytest
import torch

CASES = """
    import pytest

    def case(name, affected, fixed=None, package="pytest"):
        versions = {"package": package, "affected": affected, "fixed": fixed}
        return pytest.mark.ddp_case(name=name, report="https://example.com/1", **versions)

    @pytest.mark.parametrize("error", [
        pytest.param(KeyError, marks=case("open", ">=1")),
        pytest.param(None, marks=case("silent", ">=1")),
        pytest.param(None, marks=case("repaired", "<2", "2")),
        pytest.param(KeyError, marks=case("returned", "<2", "2")),
        pytest.param(None, marks=case("newer", "1.0")),
        pytest.param(OSError, marks=case("other", "1.0")),
        pytest.param(None, marks=case("absent", "1.0", package="no-such-package")),
    ])
    def test_it(ddp, ddp_case, error):
        with ddp_case.reproduces(KeyError, match="bug"):
            if error:
                raise error("bug")
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_the_table_gives_each_case_its_result(project, workers):
    project.write("test_it.py", CASES)
    run = project.run(workers)
    table = run.output.partition("regression cases")[2]
    assert dict(re.findall(r"^(\w+) +\S+ \S+  +(.+)$", table, re.MULTILINE)) == {
        "open": "reproduces",
        "silent": "FAILED: did not reproduce",
        "repaired": "fixed",
        "returned": "FAILED: the bug is back",
        "newer": "fixed (not yet declared so)",
        "other": "FAILED: test_it[OSError]",
        "absent": "skipped: no-such-package is not installed",
    }
    assert "3 failed, 3 passed, 1 skipped" in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('affected="1"', "it lacks report and package"),
        ('report="https://a.example", package="torch", affected=2.13', "got 2.13"),
        ('report="https://a.example", package="torch", affected="1", fixd="2"', "mean 'fixed'"),
    ],
)
def test_a_bad_declaration_is_a_usage_error(project, arguments, message):
    project.write("test_it.py", f"import pytest\n@pytest.mark.ddp_case({arguments})\ndef test(): 0")
    run = project.run()
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert message in run.output


@pytest.mark.slow
def test_the_batch_norm_case_reproduces_until_torchs_fix(project):
    run = project.run("--pyargs", "pytest_ddp.regressions.test_batch_norm_two_forwards")
    run.expect_all_passed()
    seen = "reproduced" if torch.__version__ < "2.13" else "did not reproduce"
    assert run["test_one_backward_follows_two_forwards"].properties == [["ddp_case", seen]]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has no fix to turn off")
def test_the_batch_norm_case_fails_without_torchs_fix(project):
    project.write(
        "conftest.py",
        """
        import contextlib, torch

        torch.autograd._unsafe_preserve_version_counter = contextlib.nullcontext
        """,
    )
    run = project.run("--pyargs", "pytest_ddp.regressions.test_batch_norm_two_forwards")
    assert "FAILED: the bug is back" in run.output
    assert "1 failed, 1 passed" in run.output
