"""These tests cover the `ddp_case` marker, the `reproduces` block and the closing table."""

import re

import pytest
import torch
from packaging.version import Version

from pytest_ddp._cases import declaration, handle, table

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
    rows = run.output.partition("regression cases")[2]
    assert dict(re.findall(r"^(\w+) +\S+ \S+  +(.+)$", rows, re.MULTILINE)) == {
        "open": "reproduces",
        "silent": "FAILED: did not reproduce",
        "repaired": "fixed",
        "returned": "FAILED: the bug is back",
        "newer": "fixed (not yet declared so)",
        "other": "FAILED: test_it[OSError]",
        "absent": "skipped: no-such-package is not installed",
    }
    assert "3 failed, 3 passed, 1 skipped" in run.output


def declared(affected, fixed):
    versions = {"package": "lib", "affected": affected, "fixed": fixed}
    return declaration._parse_marker({"name": "it", "report": "https://example.com/1", **versions})


@pytest.mark.parametrize(
    ("affected", "fixed", "with_bug", "with_fix"),
    [
        ("<0.3", "0.3", "0.2.9.dev1 0.2.post1 0.2+cpu", "0.3.0.dev0 0.3a0+gitabc 0.3b1 0.3rc1"),
        ("0.2", "0.3.0+cu126", "0.2.1rc1", "0.3rc1.dev2 0.3 0.3+cpu 0.3.post1 0.4.dev0"),
        (["<0.3", "==0.3.0.dev0"], "0.3", "0.3.0.dev0 0.3.0.dev0+gabc", "0.3.0.dev1 0.3rc1"),
        ("<=0.2.0", "0.3", "0.2.0 0.2.0+cpu", "0.2.1.dev4+gabc 0.2.0.post3+g1a2b3c4"),
        ("<0.3rc2", "0.3rc2", "0.3.dev0 0.3rc1", "0.3rc2 0.3"),
        ("<=0.3rc1", "0.3rc2", "0.3rc1", "0.3rc2.dev1"),
        ("==0.3", "0.3.post1", "0.3+cpu", "0.3.post1.dev0"),
    ],
)
def test_which_versions_must_have_the_fix(affected, fixed, with_bug, with_fix):
    case = declared(affected, fixed)
    assert {case.status(Version(each)) for each in with_bug.split()} == {"affected"}
    assert {case.status(Version(each)) for each in with_fix.split()} == {"fixed"}


def test_a_bug_that_is_back_on_a_development_version_fails(request):
    case, version = declared("<0.3", "0.3"), Version("0.3.0.dev0+gabc")
    block = handle.Replay(request.node, case, version, handle.Symptom(KeyError, "bug", None))
    with pytest.raises(pytest.fail.Exception, match=r"is back.*add '==0.3.0.dev0'"), block:
        raise KeyError("bug")
    row = table.blank_row(case, version)
    row.observations = [handle.NOT_REPRODUCED]
    assert row.result == "fixed"


def test_version_is_takes_a_pre_release_for_its_release():
    expected = {">=0.3": True, "<0.3": False, "==0.3": True, "<0.3rc1": True, ">=0.3rc1": False}
    version = Version("0.3.0.dev0")
    assert {
        key: declaration.parse_ranges("it", key).admits(version) for key in expected
    } == expected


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
