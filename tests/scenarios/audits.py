"""Audits of one small script, which each test changes in a line or two."""

import re

import pytest

from pytest_ddp import Job
from pytest_ddp.checks import audit

SCRIPT = """
import argparse, os, sys
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--bs", type=int, default=4)
parser.add_argument("--restore")
args = parser.parse_args()
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.randn(16, 4)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, done = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 0
if args.restore:
    weights, moments, done = torch.load(args.restore)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for epoch in range(done, 2):
    for batch in DataLoader(data, args.bs, sampler=DistributedSampler(data, size, rank, False)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    if rank == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), epoch + 1), "new")
        os.replace("new", "last.pt")
dist.barrier()
"""
SLURM = 'int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])'
UNDER_SRUN = f"""dist.init_process_group("gloo", "file://" + os.environ["STORE"], rank={SLURM},
    world_size=int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"]))"""


@pytest.fixture
def audited(ddp_group, tmp_path):
    """Return the report of an audit as text, whether it has failed or not."""

    def report(only, *changes, **more):
        script = SCRIPT
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert script.count(old) == 1
            script = script.replace(old, new)
        (tmp_path / "train.py").write_text(script)
        job = Job(["train.py"], cwd=tmp_path, environ={"STORE": "{folder}/store"})
        try:
            text = str(audit(ddp_group, job, only=only, **more))
        except AssertionError as error:
            text = f"FAILED {error}"
        assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
        return text

    return report


def errors(report):
    found = re.findall(r"(?m)^error: .* \[([a-z-]+)\]$", report)
    assert report.startswith("FAILED") == bool(found), report
    return found


def test_the_batch_size_and_the_flag_that_resumes_are_found(audited):
    report = audited("world-sizes,preemption")
    assert errors(report) == []
    assert "with --bs as each rank's share" in report
    assert "resumed by --restore '{checkpoint}'" in report


def test_a_resume_by_that_flag_loses_the_momentum(audited):
    report = audited("preemption", "optimizer.load_state_dict(moments)", "pass")
    assert errors(report) == ["resume-differs"]
    assert "lost the optimizer's state" in report


def test_one_bug_is_one_finding(audited):
    report = audited("data,world-sizes", "data, size, rank,", "data, size, 0,")
    assert errors(report) == ["same-samples"]
    assert "Replay: pytest-ddp audit --only=data" in report


def test_a_job_that_trains_nothing_fails(audited):
    report = audited("sync", "range(done, 2)", "range(0)")
    assert errors(report) == ["no-training"]


def test_a_size_that_is_refused_on_purpose_is_no_finding(audited):
    report = audited("run,odd-ranks", "torch.manual_seed(0)", "assert 16 % size == 0")
    assert errors(report) == []
    assert re.search("odd-ranks +not checked +the script refuses to run on 3 ranks", report)


def test_uneven_shards_on_an_odd_size(audited):
    shards = "DistributedSampler(data, size, rank, False)", "range(rank, 13 + size % 2 - 1, size)"
    report = audited("run,odd-ranks", *shards)
    assert len(errors(report)) == 1
    assert re.search("run +passed", report)
    assert "different numbers of batches" in report


def test_the_local_rank_is_taken_for_the_global_one(audited):
    report = audited("nodes", "data, size, rank,", 'data, size, int(os.environ["LOCAL_RANK"]),')
    assert errors(report) == ["same-samples"]
    assert "over two nodes" in report


def test_each_task_of_srun_takes_itself_for_rank_0(audited):
    start = 'dist.init_process_group("gloo")', UNDER_SRUN
    shard = "data, size, rank,", 'data, size, int(os.environ.get("RANK", 0)),'
    report = audited("data,srun", *start, *shard)
    assert errors(report) == ["same-samples"]
    assert "under srun" in report


def test_a_missing_barrier(audited):
    report = audited("orders", "dist.barrier()", 'assert torch.load("last.pt")[2] == 2')
    assert errors(report) == ["file-race"]
    assert re.search("Replay: pytest-ddp audit --only=orders --order=", report)


def test_a_job_that_gpus_refuse_is_checked_on_the_cpu(audited):
    gpus = 'f"cuda:{rank}" if torch.cuda.is_available() else "cpu"'
    model = "torch.nn.Linear(4, 1))", f"torch.nn.Linear(4, 1).to({gpus}))"
    report = audited("data", *model, "data, size, rank,", "data, size, 0,")
    assert errors(report) == ["job-fails", "same-samples"]


def test_a_warning_fails_only_a_strict_audit(audited):
    dropout = (
        "torch.nn.Linear(4, 1)",
        "torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout())",
    )
    for strict in (False, True):
        report = audited("rng", *dropout, strict=strict)
        assert re.search(r"(?m)^warning: .*\[same-", report)
        assert report.startswith("FAILED") == strict


def test_a_run_for_each_rank(audited):
    start = "torch.manual_seed(0)", "import wandb; wandb.init(); torch.manual_seed(0)"
    report = audited("wandb", *start, "dist.barrier()", "wandb.log({'a': 1}); wandb.finish()")
    assert errors(report) == ["several-wandb-runs"]


def test_an_audit_that_can_make_no_check_fails(audited):
    assert audited("wandb").startswith("FAILED the audit has found no verdict")


def test_runs_side_by_side_give_the_same_report(ddp_group, tmp_path):
    script = SCRIPT.replace('"new")', '"last.pt")').replace('os.replace("new", "last.pt")', "pass")
    (tmp_path / "train.py").write_text(script + 'torch.load("last.pt")')
    job = Job(["train.py"], cwd=tmp_path, checkpoint="last.pt", resume=["--restore", "last.pt"])
    reports = []
    for count in (1, 3):
        with pytest.raises(AssertionError) as caught:
            audit(ddp_group.using(parallel_runs=count), job, only="preemption")
        reports.append(str(caught.value))
    assert errors(f"FAILED {reports[0]}") == ["resume-fails"]
    assert reports[0] == reports[1]


def test_orders_side_by_side_find_the_race(ddp_group, tmp_path):
    ending = "import time; time.sleep(rank); assert torch.load('last.pt')[2] == 2"
    (tmp_path / "train.py").write_text(SCRIPT.replace("dist.barrier()", ending))
    with pytest.raises(AssertionError, match=r"\[file-race\]"):
        audit(ddp_group.using(parallel_runs=3), Job(["train.py"], cwd=tmp_path), only="orders")
