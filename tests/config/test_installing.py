"""Installing the plugin changes nothing for a suite that does not use it."""

import math

import pytest
from harness import REPOSITORY

from pytest_ddp._config import settings, values

OWN_LABEL = "[pytest]\nmarkers = ddp: tests that start their own processes\n"
LABELLED = """
    import os
    import pytest
    {line}

    @pytest.mark.ddp({arguments})
    def test_it():
        assert os.environ.get("WORLD_SIZE") == {size}
"""


def test_a_projects_own_label_is_left_alone(project):
    project.write("pytest.ini", OWN_LABEL)
    project.write("test_it.py", LABELLED.format(line="", arguments="4, gpus=2", size=None))
    project.write(
        "test_more.py", "import pytest\n@pytest.mark.parametrize('ddp', [1])\ndef test_a(ddp): 1"
    )
    run = project.run("-q")
    run.expect_all_passed()
    assert "this project has a `ddp` marker of its own" in run.output


@pytest.mark.parametrize(
    ("line", "arguments", "options"),
    [
        ("", "", ["--ddp-world-size=2"]),
        ("", "world_size=2", []),
        ("from pytest_ddp import RankError", "", []),
        ("def test_other(ddp): pass", "", ["-k", "test_it and not other"]),
    ],
)
def test_any_other_sign_of_use_makes_it_ours(project, line, arguments, options):
    project.write("pytest.ini", OWN_LABEL)
    project.write("test_it.py", LABELLED.format(line=line, arguments=arguments, size='"2"'))
    project.run(*options).expect_all_passed()


def test_a_sign_in_a_file_that_is_not_selected_counts(project):
    project.write("pytest.ini", OWN_LABEL)
    project.write("test_it.py", LABELLED.format(line="", arguments="", size='"2"'))
    project.write("more/test_other.py", "def test_other(ddp): pass")
    project.run("test_it.py").expect_all_passed()


TORCHRUN = {"TORCHELASTIC_ERROR_FILE": "", "TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2"}


@pytest.mark.parametrize("rank", ["1", "first"])
def test_a_suite_with_no_ddp_test_runs_under_any_launcher(project, rank):
    project.write("test_it.py", f"import os\ndef test_it(): assert os.environ['RANK'] == '{rank}'")
    project.write("test_broken.py", "import missing")
    options = "--ddp-node-wait=1", "--continue-on-collection-errors"
    run = project.run(*options, env=TORCHRUN | {"RANK": rank})
    run.expect("test_it", "passed")
    assert "1 passed, 1 error" in run.output


def test_a_suite_that_needs_ranks_is_told_of_the_bad_variable(project):
    project.write("test_it.py", "def test_it(ddp): pass")
    run = project.run(env=TORCHRUN | {"RANK": "first"})
    assert (run.code, "RANK must be a whole number" in run.output) == (4, True)


@pytest.mark.parametrize(
    ("file", "option"),
    [("conftest", "--ddp-backend"), ("conftest", "--ddp_backend"), ("earlier", "--ddp-backend")],
)
def test_a_clash_of_options_names_the_way_out(project, monkeypatch, file, option):
    project.write(f"{file}.py", f"def pytest_addoption(parser): parser.addoption('{option}')")
    project.write("test_it.py", "def test_it(): pass")
    plugins = [] if file == "conftest" else ["-p", file]
    monkeypatch.syspath_prepend(project.path)  # The run inherits the path.
    run = project.run(*plugins)
    assert (run.code, "`-p no:ddp`" in run.output) == (4, True), run.output
    project.run(*plugins, "-p", "no:ddp").expect_all_passed()


def test_options_as_people_type_them():
    typed = {"backend": "NCCL", "device": "GPU", "timeout": "2 min"}
    expected = {"backend": ("nccl",), "device": "cuda", "timeout": 120}
    assert settings.parse_arguments(typed, 2) == expected
    assert [values.time_limit("it", text) for text in ("30s", "1.5h", "0")] == [
        30,
        5400,
        math.inf,
    ]
    with pytest.raises(values.SettingError, match="got '30 parsecs'"):
        values.seconds("it", "30 parsecs")


def test_a_temporary_folder_that_cannot_be_made(project):
    project.write("test_it.py", "def test_it(ddp): pass")
    run = project.run("--basetemp=/proc/ddp", basetemp=False)
    assert (run.code, "INTERNALERROR" in run.output) == (4, False)
    assert "pass --basetemp with a folder that you may write to" in run.output


def test_all_but_the_wandb_features_work_without_wandb(project, monkeypatch):
    project.write("absent.py", "import sys\nsys.modules.update(wandb=None, graphql=None)")
    monkeypatch.syspath_prepend(project.path)
    project.write(
        "test_it.py",
        """
        from pytest_ddp import checks

        def test_on_ranks(ddp):
            checks.assert_in_sync(1)

        def test_driven(ddp_group):
            assert ddp_group.run(int) == [0, 0]

        def test_logging(ddp, wandb_server):
            pass
        """,
    )
    cases = REPOSITORY / "pytest_ddp" / "regressions"
    files = cases / "test_init_before_the_rank.py", cases / "test_unused_layer.py"
    run = project.run("-p", "absent", "-c", "pytest.ini", "-rs", "test_it.py", *files)
    run.expect("test_logging", "setup error", "graphql")
    assert [name for name, one in run.results.items() if one.outcome != "passed"] == [
        "test_logging"
    ]
    assert len(run.results) > 3
    assert "ranks forked" in run.output
    assert "wandb is not installed" in run.output
