"""`explore=True` on real ranks: what it finds, what it lets pass, and what it tells the user."""

import multiprocessing
import re
import shlex

import pytest
from harness import described_tests, expect_as_described

pytestmark = pytest.mark.slow

CASES = described_tests("races")
#: Each of these is one more member of a kind that another stands for.
MORE_OF_A_KIND = (
    "test_broken_a_barrier_that_is_waited_for_too_late",
    "test_broken_an_early_look_could_come_in_the_middle",
    "test_broken_in_a_class",
    "test_broken_in_the_working_folder",
    "test_broken_lost_update",
    "test_sound_script",
)
RACE = """
    import time
    import pytest
    import torch

    def test_race(ddp, ddp_tmp_path):
        time.sleep(0.5) if ddp.rank else torch.save(1, ddp_tmp_path / "best")
        torch.load(ddp_tmp_path / "best")
"""
SHARED_FILES = """
    def test_files(ddp, ddp_tmp_path):
        (ddp_tmp_path / "a").write_text("same")
        (ddp_tmp_path / "b").write_text("same")
"""


@pytest.fixture(scope="module")
def run(new_project):
    return (
        new_project()
        .add("races")
        .run("--ddp-strict", "-k", "not " + " and not ".join(MORE_OF_A_KIND))
    )


@pytest.mark.parametrize("name", [name for name in CASES if name not in MORE_OF_A_KIND])
def test_scenario(run, name):
    expect_as_described(run, name, CASES[name])


def test_each_independent_finding_is_listed_once_and_the_first_cause_first(run):
    def findings(name):
        return re.findall(r"(?m)^(?:.*reads (\w+))?.* \[([a-z-]+)\]$", run[name].text)

    assert findings("test_broken_in_three_independent_ways") == [
        ("best", "file-race"),
        ("last", "file-race"),
        ("", "result-before-wait"),
    ]
    assert findings("test_broken_besides_an_accepted_race") == [("", "result-before-wait")]
    assert len(findings("test_broken_cleaning_up_too_early")) == 1


def spin():
    while True:
        pass


@pytest.mark.thorough
def test_every_scenario_on_a_busy_machine(project):
    load = [multiprocessing.get_context("fork").Process(target=spin) for _ in range(2)]
    try:
        for process in load:
            process.start()
        run = project.add("races").run("--ddp-strict")
    finally:
        for process in load:
            process.kill()
    for name in CASES:
        if CASES[name] and "race between ranks" in CASES[name]:
            # The first run may lose its race there, and the pair is then named as a suspect.
            found = [run[key] for key in run.results if name in key]
            assert all(one.outcome == "failed" and "race" in one.text for one in found), name
        else:
            expect_as_described(run, name, CASES[name])


def test_the_reported_command_replays_the_order(project):
    path = project.write("test_it.py", RACE)
    report = project.run("--ddp-explore").expect("test_race", "failed", "race between ranks").text
    _, *arguments = shlex.split(re.search(r"Replay just this order: (.*)", report)[1])
    replay = project.run(*arguments)
    replay.expect("test_race", "failed", report.splitlines()[0])
    assert "orders tried" not in replay.output
    path.write_text("def test_race(ddp): pass")
    project.run("--ddp-strict", *arguments).expect("test_race", "failed", "never came up")


def test_the_summary_counts_the_orders_that_were_left_also_under_xdist(project):
    project.write("test_it.py", SHARED_FILES)
    run = project.run("--ddp-explore", "--ddp-explore-limit=1", "-n1")
    run.expect_all_passed()
    assert re.search(r"explored 1 test; orders tried: 2.*, left: [1-9]", run.output)
    assert "test_it.py::test_files passed with" in run.output


def test_other_plugins_and_marks_see_one_test(project):
    project.write(
        "test_it.py",
        RACE.replace("def test_race", "@pytest.mark.xfail(strict=True)\n    def test_race")
        + """
    import os

    @pytest.mark.timeout(60)
    def test_each_run_has_its_fixtures(ddp, ddp_tmp_path, counted):
        assert not list(ddp_tmp_path.glob(f"*{ddp.rank}"))
        (ddp_tmp_path / f"mark{ddp.rank}").touch()

    @pytest.fixture
    def counted(ddp):
        with open(os.path.expandvars("$XDG_CACHE_HOME/log"), "a") as log:
            log.write("(" * (ddp.rank == 0))
            log.flush()
            yield
            log.write(")" * (ddp.rank == 0))
    """,
    )
    log = project.write("cache/log", "")  # Only in a cache does a repeat leave a trace.
    run = project.run(
        "--ddp-explore", "--junitxml=out.xml", env={"XDG_CACHE_HOME": str(log.parent)}
    )
    run.expect("test_race", "xfailed")
    run.expect("test_each_run_has_its_fixtures", "passed")
    assert re.fullmatch(r"(\(\)){2,}", log.read_text())
    assert (project.path / "out.xml").read_text().count("<testcase") == 2


def test_a_test_that_cannot_be_repeated_is_no_race_and_fails_if_it_asked(project):
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.fixture(scope="module")
        def tickets():
            return {"option": [1], "marker": [1]}

        def test_option(ddp_group, tickets):
            ddp_group.run(print, tickets["option"].pop())

        @pytest.mark.ddp(explore=True)
        def test_marker(ddp_group, tickets):
            ddp_group.run(print, tickets["marker"].pop())

        @pytest.mark.ddp(explore=True)
        def test_no_call(ddp_group):
            pass
        """,
    )
    run = project.run("--ddp-explore")
    run.expect("test_option", "passed")
    assert "UncheckedWarning: explore gave up" in run.output
    assert "race" not in run.expect("test_marker", "failed", "explore gave up").text
    run.expect("test_no_call", "failed", "explore tried no order")


@pytest.mark.parametrize(
    ("option", "phrase"),
    [("--ddp-explore-limit=0", "--ddp-explore-limit"), ("--ddp-replay-order=soon", "'soon'")],
)
def test_bad_options(project, option, phrase):
    run = project.run(option)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert phrase in run.output
