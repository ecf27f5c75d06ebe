"""A fault on one rank fails the right test, names its cause and leaves the next test sound."""

import pytest


@pytest.fixture(scope="module")
def faults(new_project, start_method):
    project = new_project().add("faults")
    run = project.run(start_method, "--ddp-timeout=60")
    run.path = project.path
    return run


@pytest.mark.parametrize(
    ("name", "outcome", "opening", "detail"),
    [
        ("assertion", "failed", "rank 1: assert [1] == [0] (test_faults.py:", "At index 0 diff"),
        ("unmet_raises", "failed", "rank 1: Failed: DID NOT RAISE", "with pytest.raises"),
        ("segfault", "failed", "rank 1: died of SIGSEGV", "ctypes.string_at(0)"),
        ("sigkill", "failed", "rank 0: died of SIGKILL", "rank 1: lost the connection"),
        ("os_exit", "failed", "rank 1: exited with code 0", ""),
        ("sys_exit", "failed", "rank 1: SystemExit: 0", "rank 0: stopped at test_faults.py:"),
        ("setup_error", "setup error", "rank 1: ValueError: no data here", "def bad_setup"),
        ("teardown_error", "teardown error", "rank 1: ValueError: could not", "def bad_teardown"),
        ("late_failure_beats_skip", "failed", "rank 1: ValueError: late", "rank 0: skipped"),
    ],
)
def test_report_opens_with_the_cause(faults, name, outcome, opening, detail):
    text = faults.expect(f"test_{name}", outcome, detail).text
    assert text.startswith(opening)
    assert "timed out" not in text
    assert "Connection closed by peer" not in text


def test_a_timeout_leads_with_the_late_rank_and_shows_every_stack(faults):
    text = faults.expect("test_timeout", "failed").text
    first, second = text.split("rank 0: timed out after 2 s, waiting in barrier for rank 1")
    assert first.startswith("rank 1: timed out after 2 s (test_faults.py:")
    assert "Holds the GIL" in first
    assert "dist.barrier()" in second
    assert "pluggy" not in text


def test_skip_on_one_rank_frees_the_others(faults):
    faults.expect("test_skip_on_one_rank", "skipped", "not on this rank")


def test_output_survives_a_crash(faults):
    assert "[rank 1] last words" in faults["test_segfault"].sections


def test_surviving_ranks_tear_their_fixtures_down(faults):
    assert sorted(path.name for path in faults.path.glob("*-torn-down-*")) == [
        "test_assertion-torn-down-0",
        "test_assertion-torn-down-1",
        "test_segfault-torn-down-0",
    ]


def test_the_run_goes_on(faults):
    faults.expect("test_last", "passed")
    assert faults.code == 1
