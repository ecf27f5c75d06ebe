"""Checks that repeat or kill a run leave the project as one plain run would."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
from harness import clean_environ, described_tests, expect_as_described, wait_for

from pytest_ddp._common import linux

pytestmark = pytest.mark.slow

CASES = described_tests("project_files")
UNCHANGED = dict.fromkeys(("best.pt", "job.csv", "checkpoints/b.pt"), "head\n")
LEFT = dict.fromkeys(("left.pt", "renamed.pt", "tokens.bin"), "weights")
CHANGED = ("ranks.csv", "driver.csv", "call.csv", "config", "checkpoints/a.pt")
WRITES_ON_IMPORT = """
    import logging

    logging.getLogger("train").addHandler(logging.FileHandler("train.log"))
    with open("imports.csv", "a") as file:
        file.write("row\\n")

    def log():
        logging.getLogger("train").warning("row")

    def test_logging(ddp_group):
        ddp_group.using(explore=True).run(log)
"""


@pytest.fixture(scope="module")
def project_and_run(new_project):
    project = new_project().add("project_files")
    for name, text in (UNCHANGED | LEFT | dict.fromkeys(CHANGED, "head\n")).items():
        project.write(name, text)
    project.write("test_then_imports.py", WRITES_ON_IMPORT)
    project.write("renamed.pt", "other weights")
    for command in (["init"], ["add", "config"]):
        assert project.command("git", *command).returncode == 0
    has_landlock = linux.landlock_version() >= 2
    return project, project.run("--ddp-strict", env={"LANDLOCK": "1"} if has_landlock else {})


@pytest.mark.parametrize("name", CASES)
def test_scenario(project_and_run, name):
    run = project_and_run[1]
    if "another_program" in name and linux.landlock_version() < 2:
        pytest.skip("needs Landlock")
    expect_as_described(run, name, CASES[name])


def test_the_project_is_as_one_plain_run_leaves_it(project_and_run):
    folder = project_and_run[0].path
    project_and_run[1].expect("test_logging", "passed")
    harness = ("tmp/", ".", "__pycache__", "test_", "pytest.ini", "output.log", "reports.jsonl")
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    assert {
        name: (folder / name).read_text() for name in names if not name.startswith(harness)
    } == {
        **UNCHANGED,
        **LEFT,
        "ranks.csv": "head\nrow\nrow\nrow\n",
        "driver.csv": "head\nrow\nrow\n",
        "call.csv": "head\nrow\n",
        "train.log": "row\nrow\n",
        "imports.csv": "row\n",
        "buffered.csv": "plain\nexplored\n",
        "replaced.log": "later\n",
        "evaluated.pt": "head\n",
        "config": "new",
    }


def test_nothing_of_the_repeats_is_left(project_and_run):
    kinds = ("repeat", "originals", "start", "job")
    assert not [one for kind in kinds for one in project_and_run[0].path.glob(f"tmp/ddp-{kind}-*")]


def test_the_ranks_of_repeats_count_for_coverage(project):
    project.write("library.py", "def only_in_a_job():\n    raise SystemError('ran')\n")
    project.write(
        "test_it.py",
        """
        import pytest, library
        from pytest_ddp.checks import assert_survives_preemption

        def test_job(ddp_group):
            with pytest.raises(AssertionError, match="SystemError: ran"):
                assert_survives_preemption(ddp_group, lambda folder: library.only_in_a_job())

        def test_explored(ddp_group):
            ddp_group.run(print)
        """,
    )
    run = project.run("--ddp-explore", "--ddp-strict", "--cov=library", "--cov-context=test")
    run.expect_all_passed()
    assert re.search(r"library.py +2 +0 +100%", run.output), run.output


HELD_IN_A_REPEAT = """
    import os, pathlib, shutil, time
    import pytest

    runs = []

    @pytest.mark.ddp(explore=True)
    def test_it(ddp_group):
        runs.append(1)
        pathlib.Path("made").write_text("in the first run")
        if runs[1:]:
            shutil.rmtree("checkpoints")
            pathlib.Path(os.environ["XDG_CACHE_HOME"], "ready").touch()
            time.sleep(300)
        ddp_group.run(print)
"""


@pytest.mark.parametrize(
    "name",
    ["SIGKILL", *(pytest.param(n, marks=pytest.mark.thorough) for n in ("SIGINT", "SIGTERM"))],
)
def test_pytest_may_end_at_any_moment_of_a_repeat(project, tmp_path, name):
    project.write("test_it.py", HELD_IN_A_REPEAT)
    checkpoint = project.write("checkpoints/a.pt", "a week of training")
    (tmp_path / "cache").mkdir()
    environ = clean_environ({"XDG_CACHE_HOME": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)})
    with subprocess.Popen(
        [sys.executable, "-m", "pytest"],
        cwd=project.path,
        env=environ,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            wait_for((tmp_path / "cache" / "ready").exists)
            child.send_signal(getattr(signal, name))
            child.wait(120)
        finally:
            child.kill()
    assert checkpoint.read_text() == "a week of training"
    assert (project.path / "made").read_text() == "in the first run"


FILLING = """
    import contextlib, os, pathlib
    import pytest, torch
    from pytest_ddp.checks import assert_survives_preemption

    def fill(path):
        if "HF_HUB_OFFLINE" in os.environ:  # This run is in a sandbox.
            torch.save(torch.ones(1 << 22), path)

    def test_job(ddp_group):
        assert_survives_preemption(ddp_group, lambda folder: fill(folder / "last.pt"))

    @pytest.mark.ddp(explore=True)
    def test_repeat_that_fails(ddp):
        try:
            fill(path := f"big-{ddp.rank}")
        finally:
            pathlib.Path(path).unlink(missing_ok=True)

    def test_repeat_that_hides_it(ddp_group):
        def quietly():
            with contextlib.suppress(Exception):
                fill("big")

        ddp_group.using(explore=True).run(quietly)
"""


def test_a_full_disk_is_named_and_never_passes(project, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m disk "$0" && exec "$@"',
        disk,
    ]
    if not shutil.which("unshare") or project.command(*mount, "true").returncode:
        pytest.skip("needs a mount namespace")
    project.write("test_it.py", FILLING)
    project.write("conftest.py", "import os\nos.environ.pop('HF_HUB_OFFLINE', None)")
    pytest_command = [sys.executable, "-m", "pytest", "-rf", f"--basetemp={disk}/base"]
    output = project.command(*mount, *pytest_command).stdout
    failures = [line for line in output.splitlines() if line.startswith("FAILED")]
    assert len(failures) == 3, output
    assert output.count("\nthe disk is full") == 3, output
