"""What a GPU runner will run, on one, two and eight virtual GPUs that pass for real ones."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import REPOSITORY

from pytest_ddp._common.environment import VIRTUAL_GPUS

pytestmark = pytest.mark.slow

GPU_SCRIPT = REPOSITORY / ".ci" / "gpu"
WORKFLOW = (REPOSITORY / ".github" / "workflows" / "gpu.yml").read_text()
#: The arguments of the workflow's second step.
ARGUMENTS = re.search(r"tox -e tests -- (.*\n.*)", WORKFLOW)[1].split()
OPTIONS = [word for word in ARGUMENTS if word.startswith("-")]
each_runner = pytest.mark.parametrize("gpus", [1, 2, 8])


def rehearse(project, gpus, *arguments, plugins=("rehearsal",)):
    for name in plugins:
        shutil.copy(Path(__file__).with_name("stand_in") / f"{name}.py", project.path)
    project.write("conftest.py", f"pytest_plugins = {plugins}")
    variables = dict.fromkeys(("REHEARSED_GPUS", VIRTUAL_GPUS), str(gpus))
    return project.run("--ddp-lease-dir=leases", *arguments, env=variables)


def run_gpu_script(project, gpus, *parts):
    variables = {"PYTHON": sys.executable, "LIMIT": "1500", "PYTHONPATH": str(project.path)}
    for name in ("cryptography", "graphql", "wandb", "watchfiles"):  # The script needs none.
        project.write(f"{name}.py", "raise ImportError('not on this machine')")
    run = project.command(GPU_SCRIPT, "--virtual", gpus, *parts, env=variables, timeout=1600)
    assert run.returncode == 0, run.stdout
    return run.stdout


@each_runner
def test_scripts_parameters_and_messages(project, gpus):
    run = rehearse(project.add("gpu_runner"), gpus, *OPTIONS)
    run.expect_all_passed()
    run.expect(f"test_a_parameter_for_each_number_of_gpus[{gpus}]", "passed")


def test_lightning_on_one_gpu(project):
    shutil.copy(REPOSITORY / "docs/examples/test_lightning_module.py", project.path)
    run = rehearse(project, 1, *OPTIONS)
    run.expect_all_passed()
    assert "nccl on GPU (1 GPU found, shared)" in run.output


def test_a_lone_parameter_for_the_gpu_is_not_run_as_that_for_the_cpu(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch

        RANK = os.environ.get("RANK")  # So each rank has a template.

        @pytest.mark.parametrize("rank", [RANK])
        @pytest.mark.parametrize("device", ["cuda" if torch.cuda.is_available() else "cpu"])
        def test_it(ddp, device, rank):
            assert (torch.ones(1, device=device).is_cuda, rank) == (True, str(ddp.rank))
        """,
    )
    rehearse(project, 1).expect("test_it[cuda-None]", "passed")


def test_an_id_that_depends_on_the_rank_alone_leaves_the_ranks_on_the_cpu(project):
    project.write(
        "test_it.py",
        """
        import os, pytest

        @pytest.mark.parametrize("rank", [os.environ.get("RANK")])
        def test_it(ddp, rank):
            assert (ddp.device.type, rank) == ("cpu", str(ddp.rank))
        """,
    )
    rehearse(project, 1).expect_all_passed()


def test_a_number_of_gpus_is_never_run_as_another(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch

        RANK = os.environ.get("RANK")
        torch.cuda.get_device_capability()  # From here on, a rank counts only its own GPUs.

        @pytest.mark.parametrize("count", [torch.cuda.device_count()])
        def test_it(ddp, count): pass
        """,
    )
    rehearse(project, 4).expect("test_it[4]", "setup error", "did not find this one")


def test_a_parameter_for_the_one_gpu_runs_though_ranks_are_on_the_cpu(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch, torch.distributed as dist

        RANK = os.environ.get("RANK")  # So each rank has a template.

        @pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
        def test_it(ddp, device):
            dist.all_reduce(total := torch.ones(1, device=device))
            assert (total.item(), torch.cuda.is_available()) == (2, device == "cuda")
        """,
    )
    run = rehearse(project, 1)
    run.expect_all_passed()
    assert list(run.results) == ["test_it[cpu]", "test_it[cuda]"]
    assert "No CUDA GPUs" not in run.output


def test_the_scenarios_tensors_are_on_the_gpu_in_a_thread_too(project):
    plugins = "rehearsal", "cuda_by_default"
    run = rehearse(project.add("queued"), 1, *OPTIONS, "-k", "beside_a_pool", plugins=plugins)
    run.expect("test_a_skip_beside_a_pool_skipped", "skipped")


def test_the_gpu_script_takes_each_case_that_needs_only_torch():
    pattern = re.search(r"libraries='(.*)'", GPU_SCRIPT.read_text())[1]
    cases = sorted((REPOSITORY / "pytest_ddp" / "regressions").glob("test_*.py"))
    chosen = subprocess.run(["grep", "-LE", pattern, *cases], capture_output=True, text=True)
    left_out = [path for path in cases if str(path) not in chosen.stdout]
    assert {"test_ready_only_once.py", "test_gather_type_error.py"}.isdisjoint(
        path.name for path in left_out
    )
    assert all(
        "wandb" in text or 'package="torch"' not in text for text in map(Path.read_text, left_out)
    )


@each_runner
def test_the_gpu_scripts_own_tests(project, gpus):
    assert "devices: passed" in run_gpu_script(project, gpus, "devices")


@pytest.mark.thorough
@pytest.mark.timeout(1700)
@each_runner
def test_the_whole_gpu_script(project, gpus):
    assert "regressions-9: passed" in run_gpu_script(project, gpus)


@pytest.mark.thorough
@each_runner
def test_the_workflows_second_step(project, gpus):
    for folder in (word for word in ARGUMENTS if word not in OPTIONS):
        shutil.copytree(REPOSITORY / folder, project.path / Path(folder).name)
    run = rehearse(project, gpus, *OPTIONS, "-n2", "--ddp-world-size=2")
    assert run.code == 0, run.output
    assert len(run.results) > 100
