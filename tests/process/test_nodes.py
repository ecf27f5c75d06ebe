"""Virtual nodes: how ranks are spread over them, and what each has of its own."""

from pathlib import Path

import pytest
from harness import described_tests, expect_as_described

from pytest_ddp._config.settings import Options, merged, variants
from pytest_ddp._config.values import SettingError
from pytest_ddp._process.assignments import local_assignments
from pytest_ddp.strategies import RankEnvironment

SCENARIO = described_tests("nodes")


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().add("nodes")
    (temporary := project.path / "temporary").mkdir()
    run = project.run("--ddp-timeout=120", env={"TMPDIR": str(temporary)})
    assert not [*temporary.glob("ddp-*"), *Path("/tmp").glob("pytest-ddp-scenario-*")]
    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIO)
def test_scenario(run, name):
    expect_as_described(run, name, SCENARIO[name])


@pytest.mark.slow
def test_the_layout_is_not_blamed_without_evidence(run):
    assert "The cause" not in run["test_a_failure_of_another_kind"].text


@pytest.mark.slow
def test_the_header_names_them(run):
    assert "2 virtual nodes (1 on node01, 1 on node02) with no shared disk" in run.output


@pytest.mark.parametrize(
    ("options", "arguments", "seats"),
    [
        ({}, {}, "0 1"),
        ({}, {"world_size": 3, "nodes": 2}, "node01:0 node01:1 node02:0"),
        ({}, {"shared_disk": False}, "node01:0 node02:0"),
        ({"nodes": 4}, {}, "node01:0 node02:0"),
        ({"nodes": 2}, {"world_size": 1}, "0"),
        ({"world_sizes": (1,)}, {"nodes": 2}, "0"),
        ({}, merged({"world_size": 4, "nodes": 4}, {"world_size": 2}), "node01:0 node02:0"),
        ({}, {"env": RankEnvironment("srun", [1, 1])}, "0 0"),
        (
            {"nodes": 3},
            {"env": RankEnvironment("srun", [2, 1], cyclic=True)},
            "node01:0 node02:0 node01:1",
        ),
    ],
)
def test_where_the_ranks_are(options, arguments, seats):
    (settings,) = variants(Options(**options), arguments)
    found = [
        f"{rank.variables.get('HOSTNAME', '')}:{rank.local_rank}".lstrip(":")
        for rank in local_assignments(settings.layout, [])
    ]
    assert found == seats.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nodes": 0}, "nodes must be a whole number of at least 1, got 0"),
        ({"nodes": [2, 2]}, "nodes must be one number"),
        ({"nodes": 3}, "nodes is 3, but world_size is 2"),
        ({"nodes": 3, "env": RankEnvironment("srun", [2, 2])}, "nodes is 3, but env=.* has 2"),
        ({"shared_disk": "no"}, "shared_disk must be True or False"),
    ],
)
def test_bad_values(arguments, message):
    with pytest.raises(SettingError, match=message):
        variants(Options(), arguments)
