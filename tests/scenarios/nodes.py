"""Code on two virtual nodes. A docstring lists the phrases of a broken test's report."""

import os
import platform
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_ddp.strategies import RankEnvironment

pytestmark = pytest.mark.ddp(nodes=2)
own_disks = pytest.mark.ddp(shared_disk=False)
HOST_ON_IMPORT = socket.gethostname()
NAME = "pytest-ddp-scenario-cache"


def from_rank_0(value):
    dist.broadcast_object_list(values := [value])
    return values[0]


def write_and_read(path, is_writer):
    if is_writer:
        path.parent.mkdir(exist_ok=True)
        torch.save(1, path)
    dist.barrier()
    assert torch.load(path) == 1


def test_names(ddp):
    names = {HOST_ON_IMPORT, socket.getfqdn(), platform.node(), os.uname().nodename}
    assert names == {os.environ["HOSTNAME"]} == {f"node0{ddp.rank + 1}"}
    assert (ddp.local_rank, os.environ["GROUP_RANK"]) == (0, str(ddp.rank))
    with socket.create_server((socket.gethostname(), 0)) as server:
        assert server.getsockname()[0] == socket.gethostbyname("node01") == "127.0.0.1"
        socket.create_connection(from_rank_0(("node01", server.getsockname()[1]))).close()
        dist.barrier()


def test_children_are_on_the_node(ddp):
    Path("/tmp", NAME).write_text(str(ddp.rank))
    dist.barrier()
    code = f"import socket; print(socket.gethostname(), open('/tmp/{NAME}').read())"
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.split() == [socket.gethostname(), str(ddp.rank)]
    assert subprocess.check_output(f"cat $TMPDIR/{NAME}", shell=True, text=True) == str(ddp.rank)
    assert NAME in os.listdir("/tmp")


def test_each_node_makes_its_cache(ddp):
    write_and_read(Path("/tmp", NAME, "tokens.pt"), ddp.local_rank == 0)


def test_only_rank_0_makes_the_cache(ddp):
    """rank 1 on node02 did not find /tmp/pytest-ddp-scenario-cache/tokens.pt; is on node01"""
    write_and_read(Path("/tmp", NAME, "tokens.pt"), ddp.rank == 0)


def test_a_temporary_path_is_broadcast(ddp):
    """The cause is the layout; weights.pt, which is on node01; its own temporary folders"""
    write_and_read(Path(from_rank_0(tempfile.mkdtemp()), "weights.pt"), ddp.rank == 0)


def test_native_code_at_a_literal_path():
    """a limit of virtual nodes: this node has /tmp/pytest-ddp-scenario-cache"""
    Path("/tmp", NAME).write_bytes(b"1")
    torch.from_file(f"/tmp/{NAME}", size=1, dtype=torch.uint8)


def test_a_failure_of_another_kind(ddp):
    """another bug"""
    for rank in range(2):
        if rank == ddp.rank and not (cache := Path("/tmp", NAME)).exists():
            cache.touch()
        dist.barrier()
    cache.unlink()
    raise ValueError(f"another bug, with /tmp/{NAME}")


def test_the_disk_is_shared(ddp, ddp_tmp_path):
    write_and_read(ddp_tmp_path / "last.pt", ddp.rank == 0)


@own_disks
def test_each_node_has_its_own_file(ddp, ddp_tmp_path):
    torch.save(ddp.rank, ddp_tmp_path / "last.pt")
    dist.barrier()
    assert torch.load(ddp_tmp_path / "last.pt") == ddp.rank


@own_disks
def test_only_rank_0_has_the_checkpoint(ddp, ddp_tmp_path):
    """rank 1 on node02 did not find; last.pt, which is on node01; shared_disk=False"""
    write_and_read(from_rank_0(ddp_tmp_path / "last.pt"), ddp.rank == 0)


@own_disks
def test_ranks_find_different_checkpoints(ddp, ddp_tmp_path):
    """The cause may be the layout; step-1.pt, which is on node01"""
    if ddp.rank == 0:
        (ddp_tmp_path / "step-1.pt").touch()
    dist.barrier()
    if list(ddp_tmp_path.glob("step-*.pt")):
        dist.barrier()


SCRIPT = """
import os, sys, pathlib, torch.distributed as dist
dist.init_process_group("gloo")
log, is_first = pathlib.Path("log.txt"), dist.get_rank() == 0
if is_first or sys.argv[1] == "all":
    os.remove("old.txt")
    log.write_text(log.read_text() + os.environ["RANK"])
    pathlib.Path("new.txt").touch()
dist.barrier()
print(log.read_text(), os.path.exists("old.txt"))
open("new.txt").close()
"""


def run_script(ddp_group, folder, writers, **arguments):
    for name, text in {"train.py": SCRIPT, "log.txt": "start", "old.txt": ""}.items():
        (folder / name).write_text(text)
    return ddp_group.run_script("train.py", writers, cwd=folder, **arguments)


@own_disks
def test_a_script_writes_on_each_node(ddp_group, tmp_path):
    results = run_script(ddp_group, tmp_path, "all")
    assert [result.stdout for result in results] == ["start0 False\n", "start1 False\n"]
    assert (tmp_path / "log.txt").read_text() == "start0"
    assert ddp_group.run((tmp_path / "log.txt").read_text) == ["start0", "start1"]


@own_disks
def test_a_script_writes_on_one_node(ddp_group, tmp_path):
    """new.txt, which is on node01"""
    run_script(ddp_group, tmp_path, "first")


@own_disks
def test_the_first_nodes_changes_stay_there(ddp_group, tmp_path):
    assert run_script(ddp_group, tmp_path, "first", check=False)[1].stdout == "start True\n"


def job(folder, by_rank_0=False):
    assert socket.gethostbyname("node02") == "127.0.0.1"
    write_and_read(Path(tempfile.gettempdir(), "cache.pt"), True)
    write_and_read(folder / "last.pt", dist.get_rank() == 0 or not by_rank_0)
    write_and_read(Path("relative.pt"), True)


@own_disks
def test_a_recorded_job(ddp_group):
    ddp_group.record(job)
    assert not Path("relative.pt").exists()


@own_disks
def test_a_recorded_job_that_saves_on_one_node(ddp_group):
    """job/last.pt, which is on node01"""
    ddp_group.record(lambda folder: job(folder, by_rank_0=True))


@pytest.mark.ddp(explore=True, shared_disk=False)
def test_repeats_have_nodes_too(ddp, ddp_tmp_path):
    for path in (ddp_tmp_path / "log", Path(tempfile.gettempdir(), "log")):
        with path.open("x"):
            pass


def test_with_srun(ddp_group):
    group = ddp_group.using(env=RankEnvironment("srun", [1, 1]), init=False)
    names = group.run(lambda: (socket.gethostname(), os.environ["SLURMD_NODENAME"]))
    assert names == [("node01", "node01"), ("node02", "node02")]


def test_a_nodes_name_as_the_master_address(ddp_group):
    def connect():
        os.environ["MASTER_ADDR"] = "node01"
        dist.init_process_group("gloo")
        dist.barrier()

    ddp_group.using(init=False).run(connect)
