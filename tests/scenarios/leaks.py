"""Each test leaves something behind, and checks that the one before it left nothing."""

import os
import random

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ddp
START = os.getcwd()
seen = []


@pytest.fixture(scope="module")
def wide():
    os.environ["WIDE"] = "set"
    torch.set_default_dtype(torch.float64)


@pytest.fixture(scope="module")
def late():
    os.environ["LATE"] = "set"


@pytest.fixture
def careless():
    os.environ["NARROW"] = "set"


@pytest.mark.parametrize("turn", range(3))
def test_state(turn, wide, request, tmp_path):
    assert len(seen) == turn, "the ranks were replaced"
    seen.append(turn)
    assert not {"BODY", "NARROW"} & os.environ.keys()
    assert (os.environ["WIDE"], os.environ.get("LATE")) == ("set", "set" if turn else None)
    assert (torch.get_default_dtype(), os.getcwd()) == (torch.float64, START)
    assert (torch.is_grad_enabled(), torch.empty(1).device.type) == (True, "cpu")
    os.environ["BODY"] = "set"
    del os.environ["WIDE"]
    request.getfixturevalue("careless")
    request.getfixturevalue("late")
    torch.set_default_dtype(torch.float16)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    os.chdir(tmp_path)


@pytest.mark.parametrize("turn", range(2))
def test_seed_in_a_body(turn, ddp):
    assert len(set(ddp.gather(torch.rand(1).item()))) == 2
    assert len(set(ddp.gather(random.random()))) == 2
    torch.manual_seed(0)
    random.seed(0)


class TestSeededByAFixture:
    @pytest.fixture(scope="class")
    @classmethod
    def seeded(cls):
        torch.manual_seed(7)

    @pytest.mark.parametrize("turn", range(2))
    def test_ranks_draw_alike(self, turn, seeded, ddp):
        assert len(set(ddp.gather(torch.rand(1).item()))) == 1
        torch.rand(ddp.rank * 100)


def test_destroys_the_group(wide):
    dist.barrier()
    dist.destroy_process_group()


def test_after_destruction(wide):
    dist.barrier()
    assert os.environ["WIDE"] == "set"
    seen.append("warm")


@pytest.mark.ddp(fresh=True)
def test_fresh():
    assert not seen
    seen.append("fresh")


def test_after_fresh():
    assert seen == ["warm"]
