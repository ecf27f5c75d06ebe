"""Taking turns, choosing how many runs go at once, and copying what a kill has left."""

import os
import select
import signal
import sys
import threading
from contextlib import redirect_stdout
from io import StringIO

import pytest

from pytest_ddp._common import disks, turns
from pytest_ddp._pytest.early_runs import how_many_fit


def wait_for(reading):
    poller = select.poll()
    poller.register(reading)
    return next(filter(None, (turns.poll(poller, 0.01) for _ in range(6000))))


def test_runs_wait_side_by_side_and_keep_their_own_output():
    pipes, stdout = [os.pipe(), os.pipe()], sys.stdout

    def run(number):
        with redirect_stdout(StringIO()) as output:
            os.write(pipes[1 - number][1], b".")
            wait_for(pipes[number][0])
            print(number, end="")
        return output.getvalue()

    assert turns.side_by_side([lambda: run(0), lambda: run(1), lambda: 1 / 0]) == ["0", "1", None]
    assert sys.stdout is stdout
    for fd in (*pipes[0], *pipes[1]):
        os.close(fd)


def test_an_interruption_unwinds_each_run(request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    (reading, writing), unwound = os.pipe(), []

    def run():
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_for(reading)
        finally:
            unwound.append(True)

    with pytest.raises(KeyboardInterrupt):
        turns.side_by_side([run])
    assert unwound
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize(
    ("cores", "free", "count"),
    [(2, 99, 1), (3, 99, 1), (8, 99, 4), (8, 5, 2), (8, 0, 1), (64, 99, 8)],
)
def test_as_many_runs_as_cores_and_memory_allow(cores, free, count):
    assert how_many_fit(cores, free, ranks=2, bytes_of_a_run=1) == count


def test_a_copy_keeps_links_and_times(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "last").write_text("weights")
    (root / "best").hardlink_to(root / "last")
    (root / "latest").symlink_to("last")
    os.mkfifo(root / "pipe")
    os.utime(root / "last", (1, 2))
    disks.copy_tree(root, copy := tmp_path / "copy")
    assert (copy / "best").samefile(copy / "last")
    assert not (copy / "last").samefile(root / "last")
    assert (str((copy / "latest").readlink()), (copy / "last").stat().st_mtime) == ("last", 2)
