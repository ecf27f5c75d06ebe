"""What a rank does about its device, as far as that can be seen without one."""

import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pytest_ddp._common import own_device
from pytest_ddp._compat.torch import unpickling
from pytest_ddp._probe.groups import Groups
from pytest_ddp._rank.isolation import Snapshot
from pytest_ddp.strategies.support import device_or_default


def as_if_on_a_gpu():
    torch.serialization.location_tag = lambda storage: "cuda:1"
    return {"loss": torch.tensor([3.0])}


@pytest.mark.ddp(fresh=True, device="cpu")
def test_a_functions_result_arrives_on_the_cpu(ddp_group):
    assert [one["loss"].tolist() for one in ddp_group.run(as_if_on_a_gpu)] == [[3.0], [3.0]]


def test_a_gathered_tensor_goes_to_the_readers_gpu(monkeypatch):
    plain = pickle.dumps(torch.ones(1))
    monkeypatch.setattr("torch.serialization.location_tag", lambda storage: "cuda:1")
    sent, moves = pickle.dumps(torch.ones(1)), []
    monkeypatch.setattr(torch.UntypedStorage, "cuda", lambda self, to: moves.append(to) or self)
    assert unpickling.loads(plain, "cuda:0") == unpickling.loads(sent, "cuda:0") == 1
    assert moves == ["cuda:0"]


def test_the_current_device_and_stream_are_restored(monkeypatch):
    first, second = (SimpleNamespace(device=f"cuda:{index}") for index in range(2))
    current = {"stream": first}
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.current_stream", lambda: current["stream"])
    monkeypatch.setattr("torch.cuda.set_stream", lambda stream: current.update(stream=stream))
    monkeypatch.setattr("torch.cuda.set_device", lambda device: current.update(device=device))
    before = Snapshot.take()
    current["stream"] = second
    before.restore()
    assert current == {"stream": first, "device": "cuda:0"}


@pytest.mark.ddp(device="cpu")
def test_the_default_device_is_the_ranks_whatever_its_backend(ddp, monkeypatch):
    assert device_or_default(None) == ddp.device
    monkeypatch.setattr(own_device, "_assigned", torch.device("cuda:1"))
    assert (dist.get_backend(), str(device_or_default(None))) == ("gloo", "cuda:1")


def test_under_another_launcher_nccl_is_known_without_its_name(monkeypatch):
    monkeypatch.setattr(dist, "get_backend", lambda: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr("torch.cuda.current_device", lambda: 3)
    assert str(device_or_default(None)) == "cuda:3"


def test_a_split_group_that_leaves_this_rank_out_is_not_recorded(monkeypatch):
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda group: [0])
    split = SimpleNamespace(group_name="split")
    assert (Groups(0).find(split).id.members, Groups(1).find(split)) == ((0,), None)
