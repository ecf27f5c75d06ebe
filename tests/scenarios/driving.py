"""Tests that drive ranks through `ddp_group`. Every test here passes."""

import os
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from pytest_ddp import RankError

SCRIPT = """
import os, sys, time
rank = int(os.environ["RANK"])
print("rank", rank, "of", os.environ["WORLD_SIZE"], sys.argv[1:])
if sys.argv[1] == "train":
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
elif sys.argv[1] == "fail" and rank == 1:
    sys.exit(7)
else:
    time.sleep(600)
"""


def total(value):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor)
    return tensor


def test_results(ddp_group):
    offset = 10
    assert ddp_group.run(lambda: dist.get_rank() + offset) == [10, 11]
    assert ddp_group.run(total, value=2) == [4, 4]
    assert not dist.is_initialized()


def test_state_lasts_within_a_test(ddp_group):
    ddp_group.run(torch.set_default_dtype, torch.float64)
    assert ddp_group.run(torch.get_default_dtype) == [torch.float64] * 2


def test_state_ends_with_the_test(ddp_group):
    assert ddp_group.run(torch.get_default_dtype) == [torch.float32] * 2


def test_ranks_follow_the_test(ddp_group, monkeypatch, tmp_path, capsys):
    ddp_group.run(print, "hello")
    assert capsys.readouterr().out == "[rank 0] hello\n[rank 1] hello\n"
    monkeypatch.setenv("LEARNING_RATE", "3")
    monkeypatch.chdir(tmp_path)
    seen = ddp_group.run(lambda: (os.environ["LEARNING_RATE"], os.getcwd()))
    assert seen == [("3", str(tmp_path))] * 2
    with pytest.warns(FutureWarning, match="soon"):
        ddp_group.run(warnings.warn, "soon", FutureWarning)


def test_what_cannot_cross(ddp_group):
    with pytest.raises(TypeError, match="create that object inside the function"):
        ddp_group.run(print, threading.Lock())
    with pytest.raises(pytest.UsageError, match=r"'worldsize' .did you mean 'world_size'"):
        ddp_group.using(worldsize=3)
    with pytest.raises(RankError, match="the result, a lock, cannot be sent"):
        ddp_group.run(lambda: threading.Lock())


def test_error(ddp_group):
    def train():
        if dist.get_rank() == 1:
            raise KeyError("planted")
        dist.barrier()

    with pytest.raises(RankError, match=r"^rank 1: KeyError: 'planted'") as caught:
        ddp_group.run(train)
    error = caught.value
    assert (error.rank, list(error.failures)) == (1, [1])
    assert isinstance(error.__cause__, KeyError)
    assert 'raise KeyError("planted")' in error.failures[1].traceback
    assert "raise KeyError" not in str(error)


def test_exit(ddp_group):
    with pytest.raises(RankError, match="rank 1: exited with code 0") as caught:
        ddp_group.run(lambda: dist.get_rank() and os._exit(0))
    assert caught.value.__cause__ is None


@pytest.mark.ddp(world_size=1)
def test_marker_gives_the_settings(ddp_group):
    assert ddp_group.run(dist.get_world_size) == [ddp_group.world_size] == [1]
    with pytest.raises(RankError, match=r"(?s)timed out after 1 s.*time.sleep\(600\)"):
        ddp_group.using(timeout=1).run(lambda: time.sleep(600))


def test_scripts(ddp_group, tmp_path):
    script = tmp_path / "a script.py"
    script.write_text(SCRIPT)
    results = ddp_group.run_script(script, "train", "$HOME; x")
    assert [result.returncode for result in results] == [0, 0]
    assert results[1].stdout.startswith("rank 1 of 2 ['train', '$HOME; x']")
    assert [one.returncode for one in ddp_group.run_script(script, "fail", check=False)] == [-15, 7]
    with pytest.raises(RankError, match=r"(?s)timed out after 2 s.*time.sleep\(600\)"):
        ddp_group.using(timeout=2).run_script(script, "hang")
    with pytest.raises(FileNotFoundError, match=r"absent\.py"):
        ddp_group.run_script("absent.py")
