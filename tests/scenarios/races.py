"""Races that an ordinary run passes by luck, each with its mended twin.

A `test_broken` fails, and its docstring lists phrases of the report. A `test_sound` passes.
"""

import importlib
import json
import os
import shutil
import tempfile
import threading
import time
import unittest
import uuid
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from pytest_ddp import RankError

pytestmark = pytest.mark.ddp(explore=True, backend="gloo")

#: How long a rank lags, so that the first run is lucky on a busy machine too.
LAG = 0.25
DRAWN_AT_IMPORT = uuid.uuid4().int % 2**20
FORMATS = {
    "torch": (lambda path: torch.save(1, path), torch.load),
    "safetensors": (lambda path: save_file({"a": torch.ones(1)}, path), load_file),
    "text": (lambda path: path.write_text("1"), lambda path: json.loads(path.read_text())),
}


def save_then_load(folder, kind="torch", between=lambda: None):
    save, load = FORMATS[kind]
    if dist.get_rank() == 0:
        save(folder / "best")
    else:
        time.sleep(LAG)
    between()
    return load(folder / "best")


@pytest.mark.parametrize("kind", FORMATS)
def test_broken_load_without_a_barrier(ddp_tmp_path, kind):
    """race between ranks; rank 1 reads best (test_races.py:; before rank 0; barrier"""
    save_then_load(ddp_tmp_path, kind)


def test_sound_load_after_a_barrier(ddp_tmp_path):
    save_then_load(ddp_tmp_path, between=dist.barrier)


def test_broken_a_barrier_that_is_waited_for_too_late(ddp_tmp_path):
    """race between ranks; reads best"""
    work = []
    save_then_load(ddp_tmp_path, between=lambda: work.append(dist.barrier(async_op=True)))
    work[0].wait()


def test_broken_look_then_make(ddp, ddp_tmp_path):
    """race between ranks; rank 1 looks for logs; FileExistsError; exist_ok=True"""
    time.sleep(LAG * ddp.rank)
    if not (ddp_tmp_path / "logs").exists():
        (ddp_tmp_path / "logs").mkdir()


def test_broken_refusing_a_folder_that_all_ranks_make(ddp, ddp_tmp_path):
    """race between ranks; rank 0 looks for logs"""
    time.sleep(LAG * ddp.rank)
    assert ddp.rank or not (ddp_tmp_path / "logs").exists()
    os.makedirs(ddp_tmp_path / "logs", exist_ok=True)


def test_sound_look_then_exist_ok(ddp, ddp_tmp_path):
    time.sleep(LAG * ddp.rank)
    if not (ddp_tmp_path / "logs").exists():
        os.makedirs(ddp_tmp_path / "logs", exist_ok=True)


def test_sound_exist_ok(ddp_tmp_path):
    os.makedirs(ddp_tmp_path / "logs", exist_ok=True)


def poll_and_read(rank, folder, first_name):
    if rank == 0:
        (folder / first_name).write_text("whole")
        os.rename(folder / first_name, folder / "data")
        return
    time.sleep(LAG)
    while not (folder / "data").exists():
        time.sleep(0.01)
    assert (folder / "data").read_text() == "whole"


def test_broken_polling_for_a_file_that_is_written_in_place(ddp, ddp_tmp_path):
    """race between ranks; before rank 0 writes data; os.replace()"""
    poll_and_read(ddp.rank, ddp_tmp_path, "data")


def test_sound_polling_for_a_renamed_file(ddp, ddp_tmp_path):
    poll_and_read(ddp.rank, ddp_tmp_path, "part")


def test_broken_an_early_look_could_come_in_the_middle(ddp, ddp_tmp_path):
    """race between ranks; before rank 0 writes cache"""
    if ddp.rank == 0:
        time.sleep(LAG)
        torch.save(1, ddp_tmp_path / "cache")
    elif (ddp_tmp_path / "cache").exists():
        torch.load(ddp_tmp_path / "cache")


def count_ranks(folder):
    path = folder / "count"
    path.write_text(str(int(path.read_text()) + 1 if path.exists() else 1))


@pytest.mark.ddp(explore_limit=6)
def test_sound_under_a_lock(ddp, ddp_tmp_path):
    with FileLock(ddp_tmp_path / "lock"):
        count_ranks(ddp_tmp_path)
    dist.barrier()
    assert (ddp_tmp_path / "count").read_text() == "2"


def test_broken_lost_update(ddp, ddp_tmp_path):
    """race between ranks; count"""
    time.sleep(LAG * ddp.rank)
    count_ranks(ddp_tmp_path)
    dist.barrier()
    assert (ddp_tmp_path / "count").read_text() == "2"


def test_broken_listing_the_shards(ddp, ddp_tmp_path):
    """race between ranks; rank 0 lists; rank 1 creates shard1"""
    time.sleep(LAG * (1 - ddp.rank))
    (ddp_tmp_path / f"shard{ddp.rank}").write_text("")
    assert ddp.rank or len(os.listdir(ddp_tmp_path)) == 2


@pytest.fixture
def checkpoint(ddp, ddp_tmp_path):
    if ddp.rank == 0:
        (ddp_tmp_path / "old").mkdir()
        (ddp_tmp_path / "old" / "weights").write_text("1")
    return ddp_tmp_path / "old"


def test_broken_cleaning_up_too_early(ddp, checkpoint):
    """race between ranks; rank 0 deletes; rank 1 reads weights"""
    (checkpoint / "weights").read_text()
    if ddp.rank == 0:
        time.sleep(LAG)
        shutil.rmtree(checkpoint)


def test_broken_a_thread_outlasts_the_barrier(ddp, ddp_tmp_path):
    """race between ranks; rank 1 reads saved"""
    thread = threading.Thread(target=torch.save, args=(1, ddp_tmp_path / "saved"))
    if ddp.rank == 0:
        thread.start()
    dist.barrier()
    if ddp.rank == 0:
        thread.join()
    else:
        time.sleep(LAG)
        torch.load(ddp_tmp_path / "saved")


def test_broken_read_of_a_file_that_is_open_already(ddp, checkpoint):
    """race between ranks; rank 1 reads weights"""
    with open(checkpoint / "weights") as file:
        dist.barrier()
        time.sleep(LAG) if ddp.rank else (checkpoint / "weights").write_text("2")
        assert file.read() == "2"


def test_broken_import_of_a_generated_module(ddp, ddp_tmp_path, monkeypatch):
    """race between ranks; rank 1 reads generated.py; ModuleNotFoundError"""
    monkeypatch.syspath_prepend(ddp_tmp_path)
    time.sleep(LAG) if ddp.rank else (ddp_tmp_path / "generated.py").write_text("X = 1")
    assert importlib.import_module("generated").X == 1


def test_broken_in_the_working_folder():
    """race between ranks; reads best"""
    save_then_load(Path.cwd())


def test_broken_without_luck(ddp, ddp_tmp_path):
    """rank 1: FileNotFoundError; which may race; rank 1 reads best; barrier"""
    if ddp.rank == 0:
        time.sleep(LAG)
        torch.save(1, ddp_tmp_path / "best")
    else:
        try:
            torch.load(ddp_tmp_path / "best")
        finally:
            dist.barrier()
    dist.barrier()


class TestInUnittest(unittest.TestCase):
    def test_broken_in_a_class(self):
        """race between ranks; reads best"""
        names = [tempfile.mkdtemp(dir=".")]
        dist.broadcast_object_list(names)
        save_then_load(Path(names[0]))


def reduce_a_flag(finish):
    work = dist.all_reduce(flag := torch.ones(1), async_op=True)
    finish(work)
    seen = flag.item()
    work.wait()
    assert seen == 2


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def test_broken_result_read_before_wait():
    """the result of an async all_reduce (test_races.py:; call wait()"""
    reduce_a_flag(lambda work: (work.get_future(), time.sleep(LAG)))


def test_broken_message_read_before_wait(ddp):
    """the result of an async recv"""
    if ddp.rank == 0:
        dist.send(torch.ones(1), 1)
    else:
        work = dist.irecv(message := torch.zeros(1), 0)
        time.sleep(LAG)
        seen = message.item()
        work.wait()
        assert seen == 1


@pytest.mark.parametrize(
    "finish",
    [
        lambda work: work.wait(),
        poll,
        lambda work: dist.barrier(),
        lambda work: work.get_future().wait(),
        lambda work: work.get_future().then(print).wait(),
        lambda work: torch.futures.wait_all([work.get_future()]),
    ],
    ids=["wait", "poll", "barrier", "future", "then", "wait_all"],
)
def test_sound_ways_to_finish(finish):
    reduce_a_flag(finish)


def test_broken_in_three_independent_ways(ddp, ddp_tmp_path):
    """reads best; reads last; [file-race]; [result-before-wait]"""
    if ddp.rank == 0:
        torch.save(1, ddp_tmp_path / "best")
        torch.save(1, ddp_tmp_path / "last")
    else:
        time.sleep(LAG)
    torch.load(ddp_tmp_path / "best")
    torch.load(ddp_tmp_path / "last")
    reduce_a_flag(lambda work: time.sleep(2 * LAG))


@pytest.mark.ddp(accept=["file-race"])
def test_broken_besides_an_accepted_race(ddp_tmp_path):
    """[result-before-wait]"""
    save_then_load(ddp_tmp_path)
    reduce_a_flag(lambda work: time.sleep(2 * LAG))


@pytest.mark.ddp(explore=False)
def test_sound_call_with_an_accepted_race(ddp_group, tmp_path):
    ddp_group.using(explore=True, accept=["file-race"]).run(save_then_load, tmp_path)


def test_sound_async_calls_of_libraries(ddp):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model.register_comm_hook(None, allreduce_hook)
    model(torch.full((1,), float(ddp.rank))).backward()
    assert model.module.weight.grad == 0.5
    with torch.inference_mode():
        parts = [torch.zeros(1), torch.zeros(1)]
        work = dist.all_gather(parts, torch.ones(1), async_op=True)
    work.wait()
    assert sum(parts) == 2


def reduce_metrics(order):
    names = ["loss", "acc", "f1", "auc", "recall", "precision", "bleu", "rouge"]
    metrics = {name: torch.tensor(float(number)) for number, name in enumerate(names)}
    for name in order(metrics):
        dist.all_reduce(metrics[name])
    assert list(map(float, metrics.values())) == [2.0 * number for number in range(8)]


def test_broken_order_of_a_set():
    """the test fails if each rank has its own hash seed; sorted()"""
    reduce_metrics(set)


def test_sound_sorted_order():
    reduce_metrics(sorted)


def test_broken_value_drawn_at_import(ddp):
    """the test fails if each rank is an interpreter of its own; made at import"""
    assert len(set(ddp.gather(DRAWN_AT_IMPORT))) == 1


def test_broken_driven(ddp_group, tmp_path):
    """race between ranks; rank 1 reads best; RankError"""
    ddp_group.run(save_then_load, tmp_path)


def test_sound_driven(ddp_group, tmp_path, caplog, capsys):
    ddp_group.run(lambda: dist.get_rank() or (tmp_path / "made").mkdir())
    assert ddp_group.run(save_then_load, tmp_path / "made", between=dist.barrier) == [1, 1]


@pytest.mark.ddp(explore=False)
def test_sound_one_call_raises_for_its_race(ddp_group, tmp_path):
    with pytest.raises(RankError, match=r"(?s)^race between ranks.*FileNotFoundError.*Replay"):
        ddp_group.using(explore=True).run(save_then_load, tmp_path)
    assert os.listdir(tmp_path) == ["best"]


@pytest.mark.ddp(explore=False)
def test_broken_result_that_only_the_test_can_judge(ddp_group, tmp_path):
    """race between ranks; looks for flag; assert"""

    def look(rank):
        time.sleep(LAG * rank)
        return (tmp_path / "flag").exists() if rank else (tmp_path / "flag").mkdir()

    assert ddp_group.using(explore=True).run(lambda: look(dist.get_rank()))[1]


SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(1) if dist.get_rank() else torch.save(1, sys.argv[1])
if sys.argv[2:]:
    dist.barrier()
torch.load(sys.argv[1])
dist.barrier()
os._exit(0)
"""


def test_broken_script(ddp_group, tmp_path):
    """race between ranks; rank 1 reads best (train.py:7) before rank 0 creates best (train.py:4)"""
    (tmp_path / "train.py").write_text(SCRIPT)
    ddp_group.run_script(tmp_path / "train.py", tmp_path / "best")


@pytest.mark.ddp(explore=False)
def test_sound_script(ddp_group, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    group = ddp_group.using(explore=True)
    group.run_script(tmp_path / "train.py", tmp_path / "best", "with a barrier")
