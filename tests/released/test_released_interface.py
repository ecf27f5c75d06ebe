"""A program written against a release keeps working: each record in this folder still holds.

A released example or regression case runs, unchanged, as part of the suite. To change one, first
copy the released text into `kept/` beside this file, where it goes on running: a page's example
into a Markdown file, and a Python file as it is.
"""

import json
from pathlib import Path

import pytest
from harness import REPOSITORY
from released import interface

HERE = Path(__file__).parent
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module", params=sorted(HERE.glob("*.json")), ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def accepts_the_same_calls(old, new):
    """Whether every call that fits the old parameters means the same with the new ones."""
    if old is None or new is None:
        return old == new
    old_positions, new_positions = ([p for p in each if p[1] in POSITIONAL] for each in (old, new))
    added = [parameter for parameter in new if parameter not in old]
    return (
        all(parameter in new for parameter in old)
        and new_positions[: len(old_positions)] == old_positions
        and all(default is not None or kind.startswith("VAR_") for _, kind, default in added)
    )


def test_every_name_is_there_and_accepts_the_same_calls(release):
    today = interface.exported_names()
    assert [name for name in release["names"] if name not in today] == []
    changed = {
        name: (parameters, today[name])
        for name, parameters in release["names"].items()
        if not accepts_the_same_calls(parameters, today[name])
    }
    assert changed == {}


def test_every_option_ini_key_marker_argument_and_fixture_is_there(release):
    today = interface.command_line()
    for kind, released in release["command line"].items():
        assert released
        assert set(released) - set(today[kind]) == set(), kind


def test_every_marker_argument_and_ini_key_is_accepted(project):
    """pytest's lists, which the test above reads, could name what the code refuses."""
    project.write(
        "pytest.ini",
        """
        [pytest]
        ddp_world_size = 3
        ddp_max_world_size = 8
        ddp_backend = gloo
        ddp_device = cpu
        ddp_timeout = 100
        ddp_start_method = fork
        ddp_fresh = false
        ddp_check_sync = false
        ddp_require_gpus = false
        ddp_share_gpu = false
        ddp_gpu_wait = 10
        ddp_lease_dir = leases
        ddp_launcher = none
        ddp_node_wait = 10
        ddp_releases = false
        ddp_release_cache = releases
        """,
    )
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.ddp_case(report="https://example.com/1", package="torch", affected="<1",
                              fixed="1", name="pinned", releases=["0.4"])
        @pytest.mark.ddp(world_size=2, backend="gloo", device="cpu", timeout=100, fresh=False,
                         init=True, env=None, check_sync=False, check_collectives=True)
        def test_marked(ddp):
            assert ddp.world_size == 2

        def test_unmarked(ddp):
            assert ddp.world_size == 3
        """,
    )
    project.run("--strict-config", "--strict-markers").expect_all_passed()


def test_the_manuals_examples_still_run_unchanged(release):
    pages = [*interface.manual_pages(REPOSITORY), *HERE.glob("kept/*.md")]
    today = interface.manual_examples(pages)
    assert [name for key, name in release["manual examples"].items() if key not in today] == []


def test_the_example_files_and_regression_cases_still_run_unchanged(release):
    paths = [*interface.example_paths(REPOSITORY), *HERE.glob("kept/*.py")]
    today = interface.example_files(paths)
    assert [name for key, name in release["example files"].items() if key not in today] == []


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a: None, False),
        (lambda a, b=2: None, False),
        (lambda a, renamed=1: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, required: None, False),
    ],
)
def test_a_break_would_be_noticed(new, compatible):
    old = interface.parameters_of(lambda a, b=1: None)
    assert accepts_the_same_calls(old, interface.parameters_of(new)) == compatible
