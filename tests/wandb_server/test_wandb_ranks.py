"""These tests use `wandb_server` from ranks: in a ddp test, through `ddp_group`, and in scripts."""

import os

import pytest
import torch.distributed as dist
import wandb

from pytest_ddp import RankError


def log_own_rank(**init):
    with wandb.init(**init) as run:
        run.log({"rank": dist.get_rank()})


def leave_a_run_unfinished():
    wandb.init()


def crash_during_a_run():
    wandb.init()
    os._exit(1)


def logged_by_rank(server):
    """Map the rank that made each run to the ranks that were logged in it."""
    return {run.rank: [row["rank"] for row in run.history] for run in server.runs}


@pytest.mark.parametrize("repeat", range(2))
def test_each_run_knows_its_rank(ddp, wandb_server, repeat):
    assert (wandb.run, wandb_server.runs) == (None, [])
    dist.barrier()
    log_own_rank()
    dist.barrier()
    assert logged_by_rank(wandb_server) == {0: [0], 1: [1]}
    dist.barrier()
    # The next test must not see this run, which one rank leaves open and the other kills.
    wandb.init()
    if ddp.rank == 1:
        wandb_server.kill_client_service()


def test_ranks_write_to_one_run_in_shared_mode(ddp, wandb_server):
    primary = ddp.rank == 0
    settings = wandb.Settings(mode="shared", x_primary=primary, x_update_finish_state=primary)
    if not primary:
        dist.barrier()
    with wandb.init(id="one", settings=settings) as run:
        if primary:
            dist.barrier()
        for step in range(3):
            run.log({f"from_{ddp.rank}": step})
        dist.barrier()  # An init after the primary has finished would reopen the run.
    dist.barrier()
    seen = wandb_server.assert_single_run()
    assert (seen.rank, seen.ranks, len(seen.history)) == (0, [0, 1], 6)
    assert (seen.summary["from_0"], seen.summary["from_1"]) == (2, 2)
    assert (seen.exit_code, wandb_server.lost_requests, wandb_server.unanswered) == (0, [], [])


def test_two_writers_of_one_run_lose_rows_outside_shared_mode(ddp, wandb_server):
    with wandb.init(id="same") as run:
        dist.barrier()
        for _ in range(2):
            run.log({f"from_{ddp.rank}": 1})
    dist.barrier()
    (seen,) = wandb_server.runs
    assert len(seen.history) == 2
    assert len({"from_0", "from_1"} & seen.summary.keys()) == 1
    assert "of same, overwritten by rank" in wandb_server.lost_requests[0]
    assert "shared mode" in wandb_server.lost_requests[0]
    with pytest.raises(AssertionError, match=r'(?s)overwrote each other.*mode="shared"'):
        wandb_server.assert_single_run()


def test_a_writer_that_logs_nothing_can_take_the_summary_and_the_exit_code(ddp, wandb_server):
    run = wandb.init(id="same")
    dist.barrier()
    if ddp.rank == 0:
        run.log({"loss": 0.5})
        run.finish(exit_code=1)
    dist.barrier()
    if ddp.rank == 1:
        run.summary["other"] = 1
        run.finish()
    dist.barrier()
    assert ("loss" in wandb_server.runs[0].summary, wandb_server.runs[0].exit_code) == (False, 0)
    with pytest.raises(AssertionError, match=r"(?s)0: the summary's loss of same.*the exit code 1"):
        wandb_server.assert_single_run()


def test_ranks_that_resume_a_run_in_turn_lose_nothing(ddp, wandb_server):
    for turn in range(2):
        if ddp.rank == turn:
            log_own_rank(id="same", resume="allow")
        dist.barrier()
    seen = wandb_server.assert_single_run()
    assert (seen.ranks, [row["rank"] for row in seen.history]) == ([0, 1], [0, 1])


@pytest.mark.parametrize("repeat", range(2))
def test_through_ddp_group_with_a_fault_on_one_rank(ddp_group, wandb_server, repeat):
    wandb.init().finish()
    wandb_server.fail("file_stream", 409, rank=1)
    ddp_group.run(log_own_rank)
    assert logged_by_rank(wandb_server) == {None: [], 0: [0], 1: []}
    assert wandb_server.lost_requests[0].startswith("file_stream from rank 1")
    assert ddp_group.run(lambda: len(wandb_server.runs)) == [3, 3]
    ddp_group.run(leave_a_run_unfinished)


def test_a_crashed_ranks_run_stays_unfinished(ddp_group, wandb_server):
    with pytest.raises(RankError, match="exited with code 1"):
        ddp_group.using(world_size=1).run(crash_during_a_run)
    assert wandb_server.assert_single_run().exit_code is None


def test_each_script_logs_as_its_rank(ddp_group, wandb_server, tmp_path):
    script = tmp_path / "train.py"
    # With no finish, wandb 0.32 can hang at an exit that comes this soon after its start.
    script.write_text(
        "import os, wandb\nwith wandb.init() as run: run.log({'rank': int(os.environ['RANK'])})"
    )
    assert [result.returncode for result in ddp_group.run_script(script)] == [0, 0]
    assert logged_by_rank(wandb_server) == {0: [0], 1: [1]}


def test_many_rows_arrive_in_order(ddp_group, wandb_server):
    def log_rows():
        with wandb.init() as run:
            for step in range(2000):
                run.log({"x": step})

    ddp_group.run(log_rows)
    for run in wandb_server.runs:
        assert [row["x"] for row in run.history] == list(range(2000))
