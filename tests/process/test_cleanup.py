"""No process outlives its owner."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from harness import clean_environ, is_running, wait_for

pytestmark = pytest.mark.slow

DAEMON = """
    import os, pathlib, subprocess, sys, time
    import psutil, pytest

    def start_daemon(name):
        code = "import os, time; os.fork() and os._exit(0); print(os.getpid()); time.sleep(600)"
        parent = subprocess.Popen(
            [sys.executable, "-uc", code], start_new_session=True, stdout=subprocess.PIPE
        )
        pathlib.Path(f"{name}.tmp").write_bytes(parent.stdout.readline())
        os.rename(f"{name}.tmp", f"{name}.pid")
"""


@pytest.mark.parametrize(
    ("number", "method"),
    [
        (signal.SIGINT, "fork"),
        (signal.SIGTERM, "fork"),
        (signal.SIGKILL, "fork"),
        (signal.SIGKILL, "spawn"),
    ],
)
def test_nothing_outlives_pytest(project, number, method):
    project.write(
        "test_it.py",
        DAEMON
        + """
    @pytest.fixture
    def resource(ddp):
        yield
        pathlib.Path(f"torn-down-{ddp.rank}").touch()

    def test_it(ddp, resource):
        start_daemon(ddp.rank)
        time.sleep(600)
    """,
    )
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", f"--ddp-start-method={method}"],
        cwd=project.path,
        env=clean_environ({"TMPDIR": str(project.path)}),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_for(lambda: len(list(project.path.glob("*.pid"))) == 2)
            family = psutil.Process(process.pid).children(recursive=True)
            daemons = {int(path.read_text()) for path in project.path.glob("*.pid")}
            assert daemons < {member.pid for member in family}
            os.killpg(process.pid, number)
            assert process.wait(60) != 0
            wait_for(lambda: not any(map(is_running, family)), 30)
        finally:
            process.kill()
    assert not list(project.path.glob("pytest-ddp-*"))


def test_what_a_dead_rank_started_is_gone_before_the_next_test(project):
    project.write(
        "test_it.py",
        DAEMON
        + """
    def running(name):
        try:
            process = psutil.Process(int(pathlib.Path(f"{name}.pid").read_text()))
            process.wait(20 if name == "doomed" else 0)
        except psutil.TimeoutExpired:
            return True
        except psutil.NoSuchProcess:
            pass
        return False

    @pytest.mark.ddp(world_size=1)
    def test_keeps_a_daemon():
        start_daemon("kept")

    def test_crashes(ddp):
        if ddp.rank == 1:
            start_daemon("doomed")
            os._exit(1)

    @pytest.mark.ddp(world_size=1)
    def test_after():
        assert not running("doomed")
        assert running("kept")
    """,
    )
    project.run().expect("test_after", "passed")


def test_the_run_survives_its_fork_server_and_its_idle_ranks(project):
    project.write(
        "test_it.py",
        """
        import os, pathlib, time
        import psutil

        def test_notes_its_pid(ddp):
            pathlib.Path(f"{ddp.rank}.pid").write_text(str(os.getpid()))

        def test_kills_an_idle_rank():
            rank = psutil.Process(int(pathlib.Path("1.pid").read_text()))
            rank.kill()
            rank.wait(60)

        def test_gets_new_ranks(ddp):
            ddp.gather(None)

        def test_kills_the_fork_server(ddp):
            ddp.gather(None)
            if ddp.rank == 0:
                os.kill(os.getppid(), 9)
            time.sleep(600)

        def test_gets_a_new_fork_server(ddp):
            ddp.gather(None)
        """,
    )
    run = project.run()
    run.expect("test_gets_new_ranks", "passed")
    run.expect("test_kills_the_fork_server", "failed", "fork server, which was killed")
    run.expect("test_gets_a_new_fork_server", "passed")


def test_exit_handlers_run_where_they_were_registered(project):
    project.write(
        "test_it.py",
        """
        import atexit, os, pathlib, tempfile
        import pytest

        folder = tempfile.TemporaryDirectory(dir=".")

        @pytest.mark.ddp(fresh=True)
        def test_first(ddp):
            atexit.register(pathlib.Path(f"exited-{ddp.rank}").touch)

        def test_second():
            assert os.path.exists(folder.name)
            assert os.path.exists("exited-0") and os.path.exists("exited-1")
        """,
    )
    project.run().expect_all_passed()
