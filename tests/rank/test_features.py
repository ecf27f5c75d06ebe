"""Real pytest inside real ranks, forked or spawned."""

from xml.etree import ElementTree

import pytest


@pytest.fixture(scope="module", params=["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def features(new_project, request):
    project = new_project().add("features")
    run = project.run(
        f"--ddp-start-method={request.param}", "--junitxml=junit.xml", env={"SLURM_PROCID": "0"}
    )
    run.path = project.path
    return run


def test_features_work(features):
    features.expect_all_passed()
    assert "ddp: world size 1, 2, gloo on CPU" in features.output


def test_ids_have_a_suffix_only_at_several_sizes(features):
    assert {"test_parameters[lock]", "TestCase::test_sizes[ws1]", "TestCase::test_sizes[ws2]"} <= (
        features.results.keys()
    )


def test_output_is_labelled_by_rank(features):
    sections = features["test_output"].sections
    assert "Captured stdout call\n[rank 0] printed by 0\n[rank 1] printed by 1\n" in sections
    assert "[rank 1] written below Python\n[rank 1] handled on 1\n" in sections
    assert "Captured log call\n[rank 0] WARNING" in sections


def test_a_warning_is_shown_once(features):
    assert features.output.count("FutureWarning: a warning from a rank") == 1


def test_module_fixture_is_torn_down_once_per_rank(features):
    assert [path.read_text() for path in features.path.glob("module-teardowns-*")] == ["x", "x"]


def test_junit_has_each_test_once(features):
    cases = ElementTree.parse(features.path / "junit.xml").findall(".//testcase")
    (case,) = (case for case in cases if case.get("name") == "test_output")
    assert [p.attrib for p in case.iter("property")] == [{"name": "ranks", "value": "2"}]


@pytest.mark.slow
def test_nothing_leaks_into_the_next_test(project, start_method):
    project.add("leaks").run(start_method).expect_all_passed()


@pytest.mark.slow
def test_ddp_group(project, start_method):
    project.add("driving").run(start_method).expect_all_passed()
