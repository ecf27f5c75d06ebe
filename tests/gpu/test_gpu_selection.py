"""Finding, requiring and leasing GPUs: real processes and locks, and stand-ins for the devices."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_for

from pytest_ddp._gpu import devices
from pytest_ddp._gpu.leases import GpuLocks

pytestmark = pytest.mark.slow

GPUS = [f"GPU-{number}" for number in range(8)]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
#: A driver with two devices, which honours the variable as far as the test needs.
DRIVER = """
    #include <stdlib.h>
    #include <string.h>
    static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES"); }
    int cuInit(int flags) { return !visible() ? 0 : !*visible() ? 100 : *visible() == '!' ? 3 : 0; }
    int cuDeviceGetCount(int *count) { *count = visible() ? 1 : 2; return 0; }
    int cuDeviceGet(int *device, int index) {
        *device = visible() ? visible()[strlen(visible()) - 1] - '0' : index; return 0;
    }
    int cuDeviceGetName(char *name, int size, int device) {
        strcpy(name, visible() && *visible() == 'M' ? "A100 MIG 1g" : "A100"); return 0;
    }
    int cuDeviceGetUuid_v2(char *id, int device) { memset(id, 0, 16); id[15] = device; return 0; }
"""
STAND_INS = f"""
    from pytest_ddp._gpu.placement import Inventory
    from pytest_ddp._gpu import devices
    from pytest_ddp._process import template
    from pytest_ddp._rank import gpu

    devices.take_inventory = lambda environ: Inventory({tuple(GPUS)})
    template.probe_fork = lambda cuda: ""
    gpu.bind = lambda device: None
"""
_forks = multiprocessing.get_context("fork")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_driver_is_asked_in_another_process(project):
    source = project.write("driver.c", DRIVER)
    command = ["cc", "-shared", "-fPIC", "-o", project.path / "libcuda.so.1", source]
    subprocess.run(command, check=True, timeout=120)

    def listed(**environ):
        found = devices.list_gpus({"LD_LIBRARY_PATH": str(project.path), **environ})
        return [name[:3] + name[-1] for name in found]

    assert listed() == ["GPU0", "GPU1"]
    assert listed(CUDA_VISIBLE_DEVICES="1") == listed(CUDA_VISIBLE_DEVICES="GPU-1") == ["GPU1"]
    assert listed(CUDA_VISIBLE_DEVICES="") == []
    assert listed(CUDA_VISIBLE_DEVICES="MIG-3,MIG-4") == ["MIG3", "MIG4"]
    broken = {"LD_LIBRARY_PATH": str(project.path), "CUDA_VISIBLE_DEVICES": "!"}
    assert str(devices.take_inventory(broken)) == "no GPUs found: the CUDA driver gave error 3"


def test_a_runner_without_gpus_is_never_green(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch

        @pytest.mark.ddp(backend="nccl")
        def test_nccl(): pass

        @pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
        def test_skipif(ddp): pass

        def test_auto(ddp): assert ddp.device.type == "cpu"

        @pytest.mark.ddp(backend="gloo")
        def test_gloo(): pass
        """,
    )
    run = project.run("-rs", env=NO_GPU)
    run.expect("test_nccl", "skipped", "test_it.py", "a GPU for each of 2 ranks; no GPUs found")
    run.expect("test_skipif", "skipped")
    assert run.code == 0
    run = project.run("--ddp-require-gpus", env=NO_GPU)
    for name in ("test_nccl", "test_skipif", "test_auto"):
        run.expect(name, "setup error", "--ddp-require-gpus", "no GPUs found")
    run.expect("test_gloo", "passed")


def test_eight_gpus_run_four_groups_at_once_and_never_share(project):
    project.write("conftest.py", STAND_INS)
    project.write(
        "test_it.py",
        """
        import os, pathlib, time, pytest

        @pytest.mark.parametrize("number", range(4))
        def test_it(ddp, number):
            own = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[ddp.device.index]
            pathlib.Path(own).touch(exist_ok=False)
            while len(list(pathlib.Path().glob("GPU-*"))) < 8:
                time.sleep(0.05)
        """,
    )
    leases = f"--ddp-lease-dir={project.path / 'leases'}"
    run = project.run("-n4", "--dist=load", "--maxschedchunk=1", leases, "--ddp-timeout=200")
    run.expect_all_passed()
    assert "gloo on GPU (8 GPUs found; this torch has no NCCL)" in run.output


def test_waiting_for_gpus_has_a_deadline(project):
    project.write("conftest.py", STAND_INS)
    project.write("test_it.py", "def test_it(ddp): pass")
    lease = GpuLocks(project.path / "leases").take(GPUS, 7, 0)
    run = project.run(f"--ddp-lease-dir={project.path / 'leases'}", "--ddp-gpu-wait=0.2")
    lease.close()
    run.expect("test_it", "setup error", "2 of 8 GPUs did not come free in 0.2 s")


def hold(folder, count, mark):
    lease = GpuLocks(folder).take(GPUS, count, 120)
    mark.write_text(" ".join(lease.gpus))
    time.sleep(120)


def compete(folder, count):
    for _ in range(10):
        lease = GpuLocks(folder).take(GPUS, count, 120)
        for gpu in lease.gpus:
            (folder / gpu).touch(exist_ok=False)
        time.sleep(0.005)
        for gpu in lease.gpus:
            (folder / gpu).unlink()
        lease.close()


@pytest.fixture
def start():
    started = []

    def start(target, *args):
        started.append(_forks.Process(target=target, args=args))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join(60)


def test_a_killed_holder_frees_its_lease(tmp_path, start):
    holder, locks = start(hold, tmp_path, 8, tmp_path / "held"), GpuLocks(tmp_path)
    wait_for((tmp_path / "held").exists)
    assert locks.take(GPUS, 1, 0) is None
    os.kill(holder.pid, signal.SIGKILL)
    locks.take(GPUS, 8, 120).close()


def test_small_groups_do_not_overtake_a_large_one(tmp_path):
    locks = GpuLocks(tmp_path)
    small = locks.take(GPUS, 2, 0)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(lambda: GpuLocks(tmp_path).take(GPUS, 8, 120).close())
        wait_for(lambda: locks.is_wanted(GPUS))
        assert locks.take(GPUS, 2, 0) is None
        small.close()
        large.result(120)


def test_groups_of_mixed_sizes_neither_share_nor_deadlock(tmp_path, start):
    for process in [start(compete, tmp_path, count) for count in (8, 5, 5, 2, 2, 1)]:
        process.join(200)
        assert process.exitcode == 0
