"""What a rank does about its device, as far as that can be seen without one."""

import itertools
import pickle
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from pytest_ddp._common import own_device
from pytest_ddp._compat.torch import gpus, operators, unpickling
from pytest_ddp._compat.torch.operators import OPERATORS
from pytest_ddp._probe.groups import Groups
from pytest_ddp._process.assignments import NCCL_VARIABLES
from pytest_ddp._protocol import pickling
from pytest_ddp._rank import gpu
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
    monkeypatch.setattr(torch.UntypedStorage, "to", lambda it, device: moves.append(device) or it)
    assert unpickling.loads(plain, "cuda:0") == unpickling.loads(sent, "cuda:0") == 1
    assert moves == [torch.device("cuda:0")]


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


@pytest.mark.parametrize("busy", [None, "default", (0, 31), (-1, 5)])
def test_work_on_any_stream_counts(monkeypatch, busy):
    turns = defaultdict(itertools.count)

    def stream(name):
        return SimpleNamespace(query=lambda: name != busy)

    monkeypatch.setattr("torch.cuda.default_stream", lambda device: stream("default"))
    monkeypatch.setattr("torch.cuda.Stream", lambda _, pool: stream((pool, next(turns[pool]) % 32)))
    assert gpu.is_busy(torch.device("cuda")) == (busy is not None)
    assert all(next(turn) % 32 == 0 for turn in turns.values())


def test_a_gpus_tensor_is_waited_for_before_it_is_pickled(monkeypatch):
    waits = []
    stream = SimpleNamespace(synchronize=lambda: waits.append(True))
    monkeypatch.setattr("torch.cuda.current_stream", lambda device: stream)
    pickling.dumps([torch.ones(1)])
    assert not waits
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    pickling.dumps([torch.ones(1)])
    assert waits


@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy", "gloo"])
def test_each_name_of_nccl_is_aborted(monkeypatch, name):
    group = Mock(**{"_get_backend.return_value.name.return_value": name})
    monkeypatch.setattr(gpus.c10d, "_world", Mock(pg_map=[group], pg_group_ranks={}))
    assert len(gpus.queueing_backends()) == (name != "gloo")


def test_torch_reads_the_variables_that_ranks_get_for_its_watchdog():
    header = (
        Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    )
    names = [name for name in NCCL_VARIABLES if name.startswith("TORCH_")]
    assert [name for name in names if f'"{name}"' in header.read_text()] == names != []


def test_each_of_c10ds_operators_is_observed():
    """If torch has gained one, add it to `OPERATORS`, and to the table of `_probe/sites.py`."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    present = {name for namespace, _, name in names if namespace == "c10d"}
    assert "allreduce_" in present
    assert present - OPERATORS.keys() <= {"check_for_nan"}  # It sends nothing.


def test_a_gather_into_one_tensor_is_read_as_a_gather():
    def read(output):
        arguments = {"output_tensor": output, "input_tensor": torch.ones(3), "root_rank": 1}
        return operators.read("gather_into_tensor_", arguments, (4, 5))

    part = (((torch.float32, (3,)),),)
    assert read(torch.ones(2, 3)) == ("gather", part, part, "", 5)
    assert read(torch.ones(0)) == ("gather", part, (), "", 5)
