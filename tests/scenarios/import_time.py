"""Code that reads its rank as it is imported. Only the tests named `broken` fail."""

import os
import random

import numpy
import pytest
import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.getenv("WORLD_SIZE", 1))
PORT = os.environ.get("MASTER_PORT")
IMPORTED_BY = os.getpid()
DRAWN = random.random(), numpy.random.rand(), torch.rand(1).item()
CHANGED = 0
os.environ.setdefault("CACHE_FOLDER", f"cache-{RANK}")


def test_broken_barrier_on_rank_0(ddp):
    if RANK == 0:
        dist.barrier()


@pytest.mark.ddp(world_size=[1, 2])
def test_constants(ddp):
    assert (ddp.rank, ddp.world_size, os.environ["MASTER_PORT"]) == (RANK, WORLD_SIZE, PORT)
    assert os.environ["CACHE_FOLDER"] == f"cache-{ddp.rank}"


def test_an_ordinary_test():
    assert (RANK, WORLD_SIZE) == (0, 1)


def imported_by():
    return IMPORTED_BY


def test_new_ranks_do_not_import_again(ddp_group):
    first = ddp_group.run(lambda: (os.getpid(), imported_by()))
    with pytest.raises(Exception, match="exited with code 1"):
        ddp_group.run(os._exit, 1)
    for (pid, importer), again in zip(first, ddp_group.run(lambda: (os.getpid(), imported_by()))):  # noqa: B905
        assert again[0] != pid
        assert again[1] == importer


def test_a_lambda_sees_its_ranks_constants(ddp_group, monkeypatch):
    monkeypatch.setitem(globals(), "CHANGED", 5)
    assert ddp_group.run(lambda: (RANK, CHANGED, DRAWN)) == [(0, 5, DRAWN), (1, 5, DRAWN)]


@pytest.mark.skipif(WORLD_SIZE < 2, reason="needs a launcher")
def test_broken_although_pytest_itself_would_skip(ddp):
    assert ddp.rank == 0


@pytest.mark.xfail(RANK == 0, reason="known on rank 0")
def test_broken_beyond_its_xfail_mark(ddp):
    raise ValueError


@pytest.mark.parametrize("number", [RANK, RANK + 1])
def test_ids_by_rank(ddp, number):
    assert ddp.gather(number) in ([0, 1], [1, 2])


@pytest.mark.parametrize("source", range(WORLD_SIZE))
def test_cases_by_size(ddp, source):
    assert source < ddp.world_size
