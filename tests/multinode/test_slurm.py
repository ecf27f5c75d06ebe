"""pytest under a real Slurm."""

import shlex
import sys

import pytest
import slurm
from harness import without_secret

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not slurm.IS_AVAILABLE, reason="needs root, Slurm and munge"),
]
PYTEST = [sys.executable, "-m", "pytest", "--ddp-backend=gloo"]


@pytest.fixture(scope="module")
def cluster():
    with slurm.running() as variables:
        yield variables


def test_srun_on_two_nodes(project, cluster):
    project.write(
        "test_it.py",
        """
        import os

        def test_ordinary():
            open("once", "x").close()

        def test_exit(ddp):
            if ddp.rank == 1:
                os._exit(0)

        def test_cyclic(ddp):
            assert ddp.gather((os.environ["GROUP_RANK"], ddp.local_rank)) == [
                ("0", 0), ("1", 0), ("0", 1)
            ]
        """,
    )
    env = cluster | without_secret(project.path / "config")
    run = project.command("srun", "-N2", "-n3", "-m", "cyclic", *PYTEST, env=env)
    assert run.stdout.count("1 failed, 2 passed") == 1, run.stdout
    assert "3 processes of srun on 2 nodes" in run.stdout
    assert "rank 1: exited with code 0" in run.stdout
    assert run.returncode == 1


def test_a_lone_pytest_in_a_batch_script_and_the_duplicate_runs(project, cluster):
    """The children of a batch script really inherit SLURM_PROCID=0, as in the report."""
    pytest.importorskip("lightning")
    project.write(
        "train.py",
        """
        import os, subprocess, sys

        rank = int(sys.argv[1])
        if rank == 0:
            child = subprocess.Popen([sys.executable, __file__, "1"])
        import torch, wandb
        from lightning.pytorch.loggers import WandbLogger

        os.environ["RANK"] = str(rank)
        WandbLogger().watch(torch.nn.Linear(1, 1))
        wandb.finish()
        sys.exit(child.wait(300) if rank == 0 else 0)
        """,
    )
    project.write(
        "test_it.py",
        """
        import os, subprocess, sys

        def test_ranks(ddp):
            assert ddp.gather(os.environ["RANK"]) == ["0", "1"]
            assert "SLURM_PROCID" not in os.environ

        def test_runs(wandb_server):
            assert (os.environ["SLURM_PROCID"], os.environ["SLURM_NTASKS"]) == ("0", "4")
            subprocess.run([sys.executable, "train.py", "0"], check=True, timeout=300)
            assert len(wandb_server.runs) == 2
        """,
    )
    sbatch = ["sbatch", "--wait", "-n4", "--output=job.log", f"--wrap={shlex.join(PYTEST)}"]
    run = project.command(*sbatch, env=cluster)
    output = (project.path / "job.log").read_text()
    assert run.returncode == 0, output
    assert "2 passed" in output
