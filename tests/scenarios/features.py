"""Pytest's features inside ranks. Every test here passes."""

import logging
import os
import socket
import sys
import threading
import unittest
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

logger = logging.getLogger("made-at-import")
logger.addHandler(logging.StreamHandler(sys.stderr))
setups = []


@pytest.fixture(scope="session")
def session_value(ddp):
    setups.append("session")
    return threading.Lock()  # Cannot be pickled.


@pytest.fixture(scope="module")
def module_value(ddp, request):
    setups.append("module")
    yield
    dist.barrier()
    with (request.config.rootpath / f"module-teardowns-{ddp.rank}").open("a") as file:
        file.write("x")


@pytest.fixture(scope="class")
def class_value():
    setups.append("class")


@pytest.mark.parametrize("unpicklable", [threading.Lock(), lambda: 0], ids=["lock", "lambda"])
def test_parameters(ddp, unpicklable, session_value, module_value):
    total = torch.tensor(ddp.rank + 1, device=ddp.device)
    dist.all_reduce(total)
    assert total == 3
    assert setups == ["session", "module"]


def test_ordinary():
    assert not dist.is_initialized()
    assert "RANK" not in os.environ
    assert setups == []


@pytest.mark.parametrize("ddp", [True])
def test_parameter_named_ddp(ddp):
    assert not dist.is_initialized()


@pytest.mark.ddp
class TestClass:
    @pytest.mark.parametrize("repeat", range(2))
    def test_scopes(self, repeat, class_value, module_value, session_value):
        assert setups == ["session", "module", "class"]


def test_identity(ddp):
    assert (ddp.backend, ddp.device.type) == ("gloo", "cpu")
    assert ddp.rank == ddp.local_rank == dist.get_rank() == int(os.environ["RANK"])
    assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "2"
    assert "SLURM_PROCID" not in os.environ
    assert len(set(ddp.gather(os.getpid()))) == 2
    assert ddp.gather("x" * ddp.rank) == ["", "x"]


def test_folders(ddp, ddp_tmp_path, tmp_path):
    assert len(set(ddp.gather(ddp_tmp_path))) == 1
    assert len(set(ddp.gather(tmp_path))) == 2
    assert not list(ddp_tmp_path.iterdir())
    dist.barrier()
    (ddp_tmp_path / str(ddp.rank)).touch()


def test_shared_folder_is_new(ddp, ddp_tmp_path):
    assert not list(ddp_tmp_path.iterdir())


def test_capture(ddp, capsys, caplog, monkeypatch):
    monkeypatch.setattr("json.dumps", None)
    print(ddp.rank)
    logging.getLogger("other").warning("logged on %s", ddp.rank)
    assert capsys.readouterr().out == f"{ddp.rank}\n"
    assert caplog.messages == [f"logged on {ddp.rank}"]


def test_capfd(ddp, capfd):
    os.write(1, b"raw")
    assert capfd.readouterr().out == "raw"


def test_output(ddp, record_property):
    print(f"printed by {ddp.rank}")
    os.write(2, b"written below Python\n")
    logger.warning("handled on %s", ddp.rank)
    warnings.warn("a warning from a rank", FutureWarning, stacklevel=1)
    record_property("ranks", ddp.world_size)


def test_subtests(ddp, subtests):
    for index in range(2):
        with subtests.test(index=index):
            assert ddp.gather(index) == [index, index]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_loader_workers(ddp, context):
    loader = DataLoader(range(4), batch_size=2, num_workers=1, multiprocessing_context=context)
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]


def test_models_start_unequal(ddp):
    assert len(set(ddp.gather(torch.nn.Linear(1, 1).weight.item()))) == 2


def test_listens_on_loopback_only(ddp):
    ddp.gather(None)
    for process in (psutil.Process(), *psutil.Process().parents()[:2]):
        hosts = {c.laddr.ip for c in process.net_connections() if c.family != socket.AF_UNIX}
        assert hosts <= {"127.0.0.1"}


@pytest.mark.ddp(world_size=[1, 2])
class TestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.size = dist.get_world_size()

    def test_sizes(self):
        assert f"[ws{self.size}]" in os.environ["PYTEST_CURRENT_TEST"]


@pytest.mark.ddp(init=False)
def test_own_init(ddp):
    assert ddp.gather(ddp.rank) == [0, 1]
    for _ in range(2):
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        dist.barrier()
        test_listens_on_loopback_only(ddp)
        dist.destroy_process_group()
