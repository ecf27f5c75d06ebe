"""Tests that break in one way each. Each begins with a collective, so it needs a sound group."""

import ctypes
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True)
def sound_group(ddp):
    total = torch.tensor(1)
    dist.all_reduce(total)
    assert total == ddp.world_size


@pytest.fixture
def leaves_a_mark(ddp, request):
    yield
    (request.config.rootpath / f"{request.node.name}-torn-down-{ddp.rank}").touch()


def test_assertion(ddp, leaves_a_mark):
    expected = [0]
    assert [ddp.rank] == expected
    dist.barrier()


def test_unmet_raises(ddp):
    with pytest.raises(ZeroDivisionError):
        1 / ddp.rank
    dist.barrier()


def test_segfault(ddp, leaves_a_mark):
    print("last words")
    if ddp.rank == 1:
        ctypes.string_at(0)
    dist.barrier()


def test_sigkill(ddp):
    if ddp.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def test_os_exit(ddp):
    if ddp.rank == 1:
        os._exit(0)


def test_sys_exit(ddp):
    if ddp.rank == 1:
        sys.exit(0)
    time.sleep(600)


@pytest.fixture
def bad_setup(ddp):
    if ddp.rank == 1:
        raise ValueError("no data here")
    dist.barrier()


def test_setup_error(bad_setup):
    raise AssertionError("the body must not run")


@pytest.fixture
def bad_teardown(ddp):
    yield
    if ddp.rank == 1:
        raise ValueError("could not clean up")
    dist.barrier()


def test_teardown_error(bad_teardown):
    pass


@pytest.mark.ddp(timeout=2)
def test_timeout(ddp):
    if ddp.rank == 1:
        ctypes.PyDLL(None).pause()  # Holds the GIL.
        ctypes.PyDLL(None).sleep(600)
    dist.barrier()


@pytest.fixture
def barrier_at_teardown():
    yield
    dist.barrier()


def test_skip_on_one_rank(ddp, barrier_at_teardown):
    if ddp.rank == 1:
        pytest.skip("not on this rank")
    dist.barrier()


def test_late_failure_beats_skip(ddp):
    if ddp.rank == 0:
        pytest.skip("not on this rank")
    time.sleep(1)
    raise ValueError("late")


def test_last(ddp):
    assert ddp.gather(ddp.rank) == [0, 1]
