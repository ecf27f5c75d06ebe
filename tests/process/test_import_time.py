"""When collection reads a launcher's variable, each rank imports with its own."""

import os
import sys

import pytest

from pytest_ddp._config.launch import LauncherReads

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("import_time").run("--ddp-timeout=60", "--ddp-backend=gloo")


@slow
def test_each_rank_has_its_own_values(run):
    for name, result in run.results.items():
        assert result.outcome == ("failed" if "broken" in name else "passed"), result.text
    run.expect("test_broken_barrier_on_rank_0", "failed", "barrier")
    run.expect("test_broken_beyond_its_xfail_mark", "failed", "ValueError")
    assert len(run.results) == 11


@slow
def test_the_run_says_who_read_what_and_what_differs(run):
    assert "import with their own variables (test_import_time.py:11 read RANK;" in run.output
    assert "under one id: number is 0 on rank 0, 1 on rank 1" in run.output
    assert "does not run test_import_time.py::test_cases_by_size[1]" in run.output


@slow
def test_a_group_that_is_made_on_import(project):
    project.write(
        "test_it.py",
        """
        import os
        import torch.distributed as dist

        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            GROUP = dist.new_group()

        def test_it(ddp):
            assert ddp.gather(dist.get_rank(GROUP)) == [0, 1]

        def test_broken(ddp):
            if ddp.rank:
                dist.barrier(GROUP)
        """,
    )
    run = project.run("--ddp-timeout=60", "--ddp-backend=gloo")
    run.expect("test_it", "passed")
    assert "timed out" not in run.expect("test_broken", "failed", "barrier").text
    assert "collected again each time (collection makes a process group)" in run.output


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    watch = LauncherReads()
    watch.start()
    watch.reads.clear()  # This suite's own files name the variables.
    yield watch
    watch.stop()
    assert type(os.environ).__module__ == "os"


@pytest.mark.parametrize(
    ("read", "variable"),
    [
        (lambda: os.getenv("RANK"), "RANK"),
        (lambda: "WORLD_SIZE" in os.environ, "WORLD_SIZE"),
        (lambda: os.environb.get(b"LOCAL_RANK"), "LOCAL_RANK"),
        (lambda: os.path.expandvars("out-$RANK"), "RANK"),
        (lambda: os.environ["SLURM_PROCID"], "SLURM_PROCID"),
        (lambda: os.environ.copy(), "the whole environment"),
        (lambda: [name for name in os.environ if "RANK" in name], "the whole environment"),
    ],
)
def test_each_way_of_reading_is_noticed(reads, read, variable):
    read()
    assert [one.variable for one in reads.reads] == [variable]


def test_other_variables_are_not(reads):
    os.getenv("HOME")
    os.getenv("SLURM_NTASKS_THAT_NO_RANK_HAS")
    assert not reads.reads


@slow
def test_what_the_libraries_read(project):
    script = """
        from pytest_ddp._config.launch import LauncherReads

        (watch := LauncherReads()).start()
        import accelerate, hypothesis, torch._dynamo, torch.distributed.fsdp, transformers, wandb
        assert not watch.reads, watch.describe()
        import lightning
        assert "lightning read RANK" in watch.describe(), watch.describe()
    """
    project.write("reads.py", script)
    result = project.command(sys.executable, "-c", (project.path / "reads.py").read_text())
    assert result.returncode == 0, result.stdout
