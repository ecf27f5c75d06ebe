"""Who really waits, and for what, on real ranks."""

import re

import pytest
from harness import described_tests, phrases

pytestmark = pytest.mark.slow

#: The unit tests hold the real patience, on a fake clock.
IMPATIENT = """
    from pytest_ddp._run import monitor

    monitor.PATIENCE = 2.0
"""
FAULTS = described_tests("hidden_waits")


@pytest.fixture(scope="module")
def faults(new_project):
    project = new_project().add("hidden_waits")
    project.write("conftest.py", IMPATIENT)
    return project.run("--ddp-timeout=60")


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found_and_told_truly(faults, name):
    results = [faults[key] for key in faults.results if re.sub(r".*::|\[.*", "", key) == name]
    assert results, faults.output
    if all(result.needs_newer_torch for result in results):
        pytest.skip("the scenario needs a newer torch")
    says, never = phrases(FAULTS[name], "Says"), phrases(FAULTS[name], "Never")
    for result in results:
        assert result.outcome in ("failed", "teardown error")
        assert result.text.startswith(says[0]), result.text
        for phrase in [*says, "check_collectives=False"]:
            assert phrase in result.text
        for phrase in [*never, "timed out after"]:
            assert phrase not in result.text


def test_no_false_deadlock(project):
    project.write("conftest.py", IMPATIENT)
    project.add("sound_waits").run("--ddp-timeout=100").expect_all_passed()


@pytest.mark.parametrize("check", [True, False])
def test_a_timeout_leads_with_the_rank_that_the_others_wait_for(project, check):
    project.write(
        "test_it.py",
        f"""
        import time, pytest, torch, torch.distributed as dist

        @pytest.mark.ddp(world_size=3, timeout=1.5, check_collectives={check})
        def test_it(ddp):
            if ddp.rank == 2:
                time.sleep(600)
            dist.recv(torch.ones(1), ddp.rank + 1)
        """,
    )
    text = project.run().expect("test_it", "failed").text
    assert text.startswith("rank 2: timed out after 1.5 s (test_it.py:7)")
    assert ("rank 0: timed out after 1.5 s, waiting in recv for rank 1" in text) == check


def test_a_timeout_leads_with_the_rank_that_the_others_poll_for(project):
    project.write(
        "test_it.py",
        """
        import time, pytest, torch.distributed as dist

        @pytest.mark.ddp(timeout=1.5)
        def test_it(ddp):
            time.sleep(600 * ddp.rank)
            work = dist.barrier(async_op=True)
            while not work.is_completed():
                time.sleep(0.01)
        """,
    )
    assert project.run().expect("test_it", "failed").text.startswith("rank 1: timed out")


def test_a_dropped_work_cannot_hang_the_next_test(project):
    project.write(
        "test_it.py",
        """
        import torch, torch.distributed as dist

        def test_drops(ddp):
            work = dist.irecv(torch.ones(1), 0) if ddp.rank else None
            del work
            dist.barrier()
            if ddp.rank == 0:
                dist.send(torch.ones(1), 1)

        def test_next(ddp):
            dist.all_reduce(torch.ones(1))
        """,
    )
    project.run("--ddp-timeout=30").expect("test_next", "passed")
