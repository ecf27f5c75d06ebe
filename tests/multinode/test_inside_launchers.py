"""Recognising a launch by what surrounds the process: its terminal, and its ancestors."""

import os
import shlex
import subprocess
import sys

from harness import clean_environ, run_pytest_in, server

PTY_SHELL = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}
PRINT_JOB = """
import os
from pytest_ddp._config.launch import detect
print(detect(os.environ, "auto").job)
"""


def pytest_with_redirected_output(folder, terminal):
    os.setsid()
    if terminal:
        os.open(terminal, os.O_RDWR)  # It becomes the controlling terminal of the session.
    with (folder / "output.log").open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    run_pytest_in(folder, [], clean_environ(PTY_SHELL))


def launch_seen(project, terminal):
    project.write(
        "test_it.py",
        """
        from pytest_ddp._config.keys import LAUNCH

        def test_it(request):
            launch = request.config.stash.get(LAUNCH, None)
            (request.config.rootpath / "seen").write_text(launch.launcher if launch else "none")
        """,
    )
    process = server.Process(target=pytest_with_redirected_output, args=(project.path, terminal))
    process.start()
    try:
        process.join(120)
    finally:
        process.kill()
    assert process.exitcode == 0, (project.path / "output.log").read_text()
    return (project.path / "seen").read_text()


def test_in_the_shell_of_srun_pty_a_pytest_is_alone_wherever_its_output_goes(project):
    master, slave = os.openpty()
    try:
        assert launch_seen(project, os.ttyname(slave)) == "none"
    finally:
        os.close(master)
        os.close(slave)


def test_a_task_that_only_inherits_the_variables_of_that_shell_is_launched(project):
    assert launch_seen(project, None) == "srun"


def test_hydras_processes_name_one_job_through_wrappers():
    python = shlex.join([sys.executable, "-c", PRINT_JOB])
    for rank, command in enumerate([f"exec {python}", f"{python}; exit $?"]):
        hydra = {"MPI_LOCALNRANKS": "2", "PMI_SIZE": "2", "PMI_RANK": str(rank)}
        job = subprocess.check_output(["sh", "-c", command], env=clean_environ(hydra), timeout=120)
        assert int(job) == os.getpid()
