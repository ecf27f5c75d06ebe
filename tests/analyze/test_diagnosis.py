"""Faults in communication are diagnosed without a timeout, and sound programs are left alone."""

import pytest
from harness import SCENARIOS

SOURCE = (SCENARIOS / "deadlocks.py").read_text().splitlines()
EXPECTED = {
    "skipped_collective": ["rank 1 left the test while rank 0 waited in all_reduce", "float32[4]"],
    "folding": ["rank 3 left the test while ranks 0-2 waited in all_gather_object", "\nranks 0-2 "],
    "uneven_batches": ["rank 0 left the test while rank 1 waited in DDP backward", "model.join()"],
    "evaluation_on_one_rank": ["ranks call different collectives: DDP forward's", "model.module"],
    "dtypes": ["ranks disagree on the dtype in all_reduce: float32[4] on rank 0, int32[4] on"],
    "reduce_ops": ["ranks disagree on the reduce op in all_reduce: SUM on", "collective number 3 "],
    "sizes": ["ranks disagree on the shape in all_reduce: float32[100] on rank 0, float32[200]"],
    "transposed": ["ranks disagree on the shape in broadcast: float32[2, 3] on rank 0"],
    "roots": ["ranks disagree on the root in broadcast: 0 on rank 0, 1 on rank 1"],
    "splits": ["ranks disagree on the shape in all_to_all_single: rank 0 gives float32[2] where"],
    "functional": ["ranks disagree on the reduce op in all_reduce"],
    "lone_recv": ["rank 0 left the test while rank 1 waited in recv"],
    "both_send": ["deadlock, ranks wait for each other: rank 0 in send", "post isend and irecv"],
    "tags": ["deadlock", "send (to 1, tag 1)", "recv (from 0, tag 2)"],
    "ring_of_subgroups": ["deadlock", "for rank 1; rank 1 in barrier", "ranks 0, 2 (no. 3)"],
    "new_group_on_one_rank": ["rank 1 left the test while rank 0 waited in new_group"],
    "gather_against_barrier": ["deadlock", "rank 1 in ddp.gather"],
    "async_left": ["rank 1 left an async all_reduce", "that rank 0 never matched"],
    "error_on_its_way_out": ["rank 1: AssertionError: the real cause", "barrier on rank 1"],
}


@pytest.fixture(scope="module")
def deadlocks(new_project):
    return new_project().add("deadlocks").run("--ddp-timeout=60")


@pytest.mark.parametrize("name", EXPECTED)
def test_fault_is_named(deadlocks, name):
    text = deadlocks.expect(f"test_{name}", "failed", *EXPECTED[name], "Remedy: ").text
    assert text.startswith(EXPECTED[name][0])
    for number, line in enumerate(SOURCE, 1):
        if line.endswith(f"# {name}"):
            assert f"test_deadlocks.py:{number}" in text.splitlines()[0]


def test_an_open_call_is_blamed_on_the_test_that_left_it(deadlocks):
    deadlocks.expect("test_after_async", "passed")
    deadlocks.expect("test_async_left_by_a_fixture", "teardown error", "rank 1 left an async")


def test_a_skip_is_no_deadlock(deadlocks):
    deadlocks.expect("test_skip_frees_a_rank_in_new_group", "skipped")


def test_it_can_be_turned_off(deadlocks):
    deadlocks.expect("test_unchecked", "passed")


def test_through_ddp_group(deadlocks):
    deadlocks.expect("test_driven", "passed")


@pytest.mark.slow
def test_in_spawned_ranks(project):
    run = project.add("deadlocks").run("--ddp-start-method=spawn", "-k", "skipped_collective")
    run.expect("test_skipped_collective", "failed", *EXPECTED["skipped_collective"])


@pytest.mark.slow
def test_no_false_alarms(project):
    project.add("sound").run("--ddp-timeout=200").expect_all_passed()
