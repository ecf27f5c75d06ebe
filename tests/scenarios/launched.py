import ctypes
import os
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import torch
import torch.distributed as dist
import wandb
from hypothesis import given, settings
from hypothesis import strategies as st


def test_ordinary():
    assert "RANK" not in os.environ
    Path("ordinary").touch(exist_ok=False)


def test_the_launcher_gives_the_size(ddp, ddp_tmp_path, record_property):
    dist.all_reduce(total := torch.tensor(1))
    (ddp_tmp_path / str(ddp.rank)).touch()
    nodes = ddp.gather(int(os.environ["GROUP_RANK"]))
    assert total == len(list(ddp_tmp_path.iterdir())) == 3
    record_property("nodes", nodes)


def test_crash(ddp):
    print("last words")
    if ddp.rank == 2:
        ctypes.string_at(0)
    dist.barrier()


def test_deadlock(ddp):
    if ddp.rank != 1:
        dist.barrier()


@pytest.mark.ddp(world_size=[2, 4])
def test_sizes(ddp):
    assert ddp.gather(ddp.rank) == [0, 1]
    dist.barrier(dist.new_group())


@pytest.mark.ddp(init=False)
def test_own_group(ddp):
    dist.init_process_group("gloo")
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    assert not isinstance(store, dist.TCPStore)
    listening = [one for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    assert int(os.environ["MASTER_PORT"]) not in [one.laddr.port for one in listening]


@settings(max_examples=5, database=None)
@given(number=st.integers())
def test_property(ddp, number):
    assert ddp.gather(number) == [number] * 3


def test_wandb(ddp, wandb_server):
    with wandb.init() as run:
        run.log_artifact(__file__, f"source-{ddp.rank}")
    dist.barrier()
    own = next(run for run in wandb_server.runs if run.rank == ddp.rank)
    assert list(own.artifacts[0].files.values()) == [Path(__file__).read_bytes()]
    assert len(wandb_server.runs) == 3
    with closing(HTTPConnection(urlsplit(wandb_server.url).netloc, timeout=60)) as stranger:
        stranger.request("GET", "/control/runs")
        assert stranger.getresponse().status == 404


def test_driven(ddp_group):
    assert ddp_group.run(dist.get_rank) == [0, 1]
