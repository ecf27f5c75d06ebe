"""A rerun under `pytest-ddp watch`, from the edit to pytest's last line, against a cold run."""

import statistics
import subprocess
import sys
import threading
import time

from common import ENVIRON, OURS, PYTEST, TIMEOUT, run, write
from harnesses import IN_PROCESS, OWN

TARGET = 0.3


def read_until(process, text):
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, seen
        seen += line
    return seen


def rerun(folder, rounds):
    for name in ("cold", "watched"):
        (folder / name).mkdir()
    plain = write(folder / "cold", "it", IN_PROCESS.format(count=50))
    path = write(folder / "watched", "it", OWN.format(count=50))
    command = [sys.executable, "-m", "pytest_ddp", "watch", *OURS[3:], path]
    cold, warm = [], []
    with subprocess.Popen(
        command, cwd=path.parent, env=ENVIRON, stdout=subprocess.PIPE, text=True
    ) as process:
        deadline = threading.Timer(TIMEOUT, process.terminate)
        deadline.start()
        try:
            read_until(process, "waiting for a change")
            for number in range(1 + rounds):  # The first may wait for the libraries to load.
                start = time.perf_counter()
                path.write_text(f"{path.read_text()}# Edit {number}.\n")
                assert "50 passed" in (output := read_until(process, " passed")), output
                warm.append(time.perf_counter() - start)
                read_until(process, "waiting for a change")
                cold.append(run(plain.parent, [*PYTEST, plain])[0])
        finally:
            deadline.cancel()
            process.terminate()
    ours, theirs = statistics.median(warm[1:]), statistics.median(cold[1:])
    print(f"a cold run in one process {theirs:.2f} s; a rerun on two ranks {ours:.2f} s")
    verdict = "met" if ours / theirs <= TARGET else "MISSED"
    print(f"ratio: {ours / theirs:.2f} (target {TARGET}: {verdict})")
