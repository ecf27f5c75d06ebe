"""Plugins that keep state of their own, or take the test protocol over."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from pytest_ddp._compat import plugins

pytestmark = pytest.mark.slow


def test_syrupy_writes_and_keeps_snapshots(project):
    pytest.importorskip("syrupy")
    source = """
        def test_plain(snapshot):
            assert snapshot == "plain"

        def test_on_ranks(ddp, snapshot):
            assert snapshot == {}
    """
    project.write("test_it.py", source.format("ddp.world_size"))
    for options in (["--snapshot-update"], ["--snapshot-update"], []):
        project.run(*options).expect_all_passed()
        assert "test_on_ranks\n  2\n" in (project.path / "__snapshots__/test_it.ambr").read_text()
    project.write("test_it.py", source.format("ddp.world_size + ddp.rank"))
    project.run().expect("test_on_ranks", "failed", "rank 1")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pytest_randomly_seeds_each_rank_apart(project, method):
    pytest.importorskip("pytest_randomly")
    project.write(
        "test_it.py",
        """
        import random
        import numpy

        def test_it(ddp, pytestconfig, record_property):
            assert len(set(ddp.gather(random.random()))) == 2
            assert len(set(ddp.gather(numpy.random.rand()))) == 2
            record_property("seed", pytestconfig.getoption("randomly_seed"))
        """,
    )
    run = project.run(f"--ddp-start-method={method}", env={"PYTEST_ADDOPTS": ""})
    run.expect_all_passed()
    ((_, seed),) = run["test_it"].properties
    assert f"--randomly-seed={seed}" in run.output


def test_pytest_forked_gives_a_test_new_ranks(project):
    pytest.importorskip("pytest_forked")
    project.write(
        "test_it.py",
        """
        import os
        import pytest

        SEEN = []

        @pytest.mark.parametrize("number", [1, 2])
        def test_it(ddp, number):
            SEEN.append(number)
            assert SEEN == [number]

        def test_broken(ddp):
            assert not ddp.rank

        def test_driven(ddp_group):
            assert ddp_group.run(int) == [0, 0]

        def test_plain():
            os._exit(3)
        """,
    )
    run = project.run("--forked")
    run.expect("test_broken", "failed", "rank 1: assert")
    assert "2 failed, 3 passed" in run.output


def test_suite_properties_reach_the_report(project, start_method):
    project.write(
        "test_it.py",
        """
        def test_it(ddp, record_testsuite_property):
            record_testsuite_property("size", ddp.world_size)
            record_testsuite_property("rank", ddp.rank)
        """,
    )
    project.run("--junitxml=junit.xml", "--ddp-strict", start_method).expect_all_passed()
    found = ElementTree.parse(project.path / "junit.xml").findall("testsuite/properties/property")
    pairs = sorted((each.get("name"), each.get("value")) for each in found)
    assert pairs == [("rank", "0"), ("rank", "1"), ("size", "2")]


def test_a_plugin_may_read_a_tests_fixtures_for_every_report(project):
    """pytest-benchmark does, also where a scope ends after its last test on these ranks."""
    project.write(
        "conftest.py",
        """
        import pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            item.funcargs.get("benchmark")
            return (yield)
        """,
    )
    project.write(
        "test_a.py",
        """
        import pytest

        @pytest.fixture(scope="module", autouse=True)
        def wide(): yield

        def test_on_ranks(ddp): pass
        def test_ordinary(): pass
        """,
    )
    project.run().expect_all_passed()


def test_a_plugin_that_copies_the_environment_is_not_taken_for_the_caller_of_pytest(project):
    project.write(
        "site-packages/pytest_it.py", "import os\ndef pytest_configure(): os.environ.copy()"
    )
    project.write("test_a.py", "def test_it(ddp): pass")
    project.write("conftest.py", "pytest_plugins = ['pytest_it']")
    run = project.run("-o", "pythonpath=site-packages")
    assert "ranks forked" in run.output


def test_a_result_that_ranks_cannot_save_is_not_lost_silently():
    config = SimpleNamespace(getoption={"benchmark_json": "out.json"}.get)
    item = SimpleNamespace(name="test_it", config=config, fixturenames=["ddp", "benchmark"])
    (warning,) = plugins.lost_results(item)
    assert "`benchmark` on ranks is not saved; take ddp_group" in warning
