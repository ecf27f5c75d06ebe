"""How soon faults are reported and cleaned up, and what huge outputs cost."""

import re
import signal
import subprocess
import time

import psutil
from common import ENVIRON, OURS, TIMEOUT, family_pss, run, write

#: What rank 1 does while rank 0 enters an all_reduce.
FAULTS = {
    "assertion": "assert False",
    "segfault": "import ctypes; ctypes.string_at(0)",
    "sigkill": "os.kill(os.getpid(), 9)",
    "os_exit": "os._exit(0)",
    "sys_exit": "raise SystemExit(0)",
    "skipped_collective": "return",
    "dtype_mismatch": "tensor = tensor.int()",
    "wait_cycle": "dist.recv(tensor, 0)",
}


def latency(folder, rounds):
    tests = [
        f"def test_{name}(ddp):\n    tensor = torch.ones(1)\n    if ddp.rank:\n        {fault}\n"
        "    dist.all_reduce(tensor)\n"
        for name, fault in FAULTS.items()
    ]
    command = [*OURS, "--durations=0", "--durations-min=0", write(folder, "faults", "".join(tests))]
    for seconds, name in re.findall(
        r"([\d.]+)s call .*::test_(\w+)", run(folder, command, expect=1)[1]
    ):
        print(f"{name:20}reported after {seconds} s")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        print(f"{number.name:20}all gone after {_cleanup_time(folder, number):.2f} s")


def volume(folder, rounds):
    bodies = {
        "nothing": "def test_it(ddp): pass",
        "one rank prints 100 MB": "def test_it(ddp): ddp.rank and print('x' * 10**8)",
        "one rank returns 100 MB": "def test_it(ddp_group):\n"
        "    ddp_group.run(lambda: b'x' * 10**8 * dist.get_rank())",
    }
    for name, body in bodies.items():
        command = [*OURS, f"--basetemp={folder / 'tmp'}", write(folder, "volume", body)]
        peak, deadline = 0, time.monotonic() + TIMEOUT
        with subprocess.Popen(
            command, cwd=folder, env=ENVIRON, stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and time.monotonic() < deadline:
                peak = max(peak, family_pss(process.pid))
            process.kill()
        assert process.returncode == 0
        print(f"{name:26}peak PSS {peak:.0f} MB")


def _cleanup_time(folder, number):
    body = """
    import time

    def test_it(ddp):
        print("READY")
        time.sleep(600) if ddp.rank else dist.barrier()
    """
    command = [*OURS, "-s", write(folder, "cleanup", body)]
    with subprocess.Popen(
        command,
        cwd=folder,
        env=ENVIRON,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if "READY" in line)
        family, start = psutil.Process(process.pid).children(recursive=True), time.perf_counter()
        process.send_signal(number)
        while any(map(_is_running, family)):
            assert time.perf_counter() - start < 60
            time.sleep(0.01)
        return time.perf_counter() - start


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
