"""Tests that change the project's own files, under checks that repeat or kill them.

A `test_broken` fails, and its docstring lists phrases of the report. A `test_sound` passes.
"""

import logging
import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_ddp.checks import assert_same_training, assert_survives_preemption

PROJECT = Path(__file__).parent
explored = pytest.mark.ddp(explore=True)


def add_row(path):
    with open(path, "a") as file:
        file.write("row\n")


def on_rank_0(function, *args):
    if dist.get_rank() == 0:
        function(*args)


@explored
def test_sound_rows_from_ranks(ddp):
    if ddp.rank == 0:
        add_row("ranks.csv")
        add_row(PROJECT / "ranks.csv")
        assert not os.system("echo row >> ranks.csv && mkdir made-by-a-shell")
        assert Path("ranks.csv").read_text() == "head\n" + "row\n" * 3


@explored
def test_sound_rows_from_the_test_itself(ddp_group, monkeypatch):
    monkeypatch.setattr(os, "system", lambda command: "mocked")
    add_row("driver.csv")
    ddp_group.run(on_rank_0, add_row, "driver.csv")
    assert (Path("driver.csv").read_text(), os.system("")) == ("head\nrow\nrow\n", "mocked")


def test_sound_rows_from_one_call(ddp_group):
    ddp_group.using(explore=True).run(on_rank_0, add_row, "call.csv")


@pytest.fixture(scope="module")
def results():
    with open("buffered.csv", "a") as file:
        yield file


def test_sound_a_row_waits_in_a_buffer(results):
    results.write("plain\n")


@explored
def test_sound_rows_through_files_that_stay_open(ddp_group, results, tmp_path):
    results.write("explored\n")
    logging.getLogger("replaced").handlers[:] = [logging.FileHandler("replaced.log")]
    logging.getLogger("added").addHandler(logging.FileHandler(tmp_path / "added.log"))
    ddp_group.run(print)


def test_sound_a_later_test_logs():
    logging.getLogger("replaced").warning("later")


@pytest.fixture(scope="module")
def database():
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as connection:
        connection.execute("create table runs (loss)")
        yield connection
        (rows,) = connection.execute("select count(*) from runs").fetchone()
    os.remove("runs.db")
    assert rows == 1


@explored
def test_broken_a_database_stays_open(ddp_group, database):
    """did not repeat the test; runs.db; function-scoped"""
    database.execute("insert into runs values (?)", ddp_group.run(int)[:1])


@pytest.fixture(scope="module")
def own_folder(ddp):
    os.mkdir(name := f"out-{ddp.rank}")
    yield
    os.rmdir(name)


@explored
@pytest.mark.parametrize("turn", [1, 2])
def test_sound_a_wide_fixture_makes_a_folder(own_folder, turn):
    pass


@pytest.fixture
def no_checkpoints():
    os.rename("checkpoints", "checkpoints.bak")
    yield
    shutil.rmtree("checkpoints")
    os.rename("checkpoints.bak", "checkpoints")


@explored
def test_sound_a_fixture_moves_the_checkpoints(no_checkpoints, ddp_group):
    ddp_group.run(on_rank_0, os.mkdir, "checkpoints")


@explored
def test_sound_a_checkpoint_is_used_up(ddp):
    on_rank_0(os.rename, "checkpoints/a.pt", "evaluated.pt")


def save_then_load(path, first_name):
    if dist.get_rank() == 0:
        Path(first_name).write_text("weights")
        os.replace(first_name, path)
    else:
        time.sleep(0.25)
    assert Path(path).read_text().endswith("weights")


@explored
def test_broken_race_on_a_file_that_was_left(ddp):
    """race between ranks; rank 1 reads left.pt"""
    save_then_load(PROJECT / "left.pt", PROJECT / "left.pt")


@explored
def test_broken_race_that_a_file_which_was_left_hides(ddp):
    """race between ranks; did not have; renamed.pt; FileNotFoundError"""
    save_then_load("renamed.pt", "part")


@explored
def test_broken_race_on_a_cache_that_was_left(ddp):
    """race between ranks; did not have; tokens.bin"""
    if ddp.rank == 0 and not os.path.exists("tokens.bin"):
        Path("tokens.bin").write_text("weights")
    time.sleep(0.25 * ddp.rank)
    Path("tokens.bin").read_text()


@pytest.mark.ddp(explore=True, explore_limit=4)
def test_sound_either_version_of_a_committed_file_will_do(ddp):
    if ddp.rank == 0:
        Path("config.new").write_text("new")
        os.replace("config.new", "config")
    assert Path("config").read_text() in ("head\n", "new")


def job(folder, export=lambda: None):
    torch.manual_seed(0)
    model, path, done = torch.nn.Linear(2, 1), folder / "last.pt", 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if path.exists():
        weights, done = torch.load(path)
        model.load_state_dict(weights)
    for step in range(done + 1, 3):
        optimizer.zero_grad()
        model(torch.ones(2)).square().backward()
        optimizer.step()
        dist.barrier()
        if dist.get_rank() == 0:
            export()
            torch.save((model.state_dict(), step), folder / "next.pt")
            (folder / "next.pt").replace(path)


def export_in_many_ways():
    torch.save(1, PROJECT / "best.pt")
    assert torch.load("best.pt") == 1
    shutil.rmtree("checkpoints", ignore_errors=True)
    subprocess.run("echo row >> job.csv; touch litter", shell=True, check=True)


@pytest.mark.ddp(world_size=1)
def test_sound_a_killed_job_writes_beside_its_folder(ddp_group):
    assert_survives_preemption(ddp_group, lambda folder: job(folder, export_in_many_ways))


def test_sound_a_script_writes_beside_its_folder(ddp_group, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.manual_seed(0)\n"
        "torch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.Linear(1, 1)\n"
        "model(torch.ones(1)).backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
        "torch.save(1, 'best.pt')\n"
        "torch.distributed.barrier()\n"
    )
    assert_same_training(ddp_group, [tmp_path / "train.py"])


@pytest.mark.skipif("LANDLOCK" not in os.environ, reason="needs Landlock")
def test_broken_another_program_is_told_to_overwrite_a_real_file(ddp_group):
    """best.pt; has a sandbox; by a relative path"""
    command = ["sh", "-c", f"echo row > {PROJECT}/best.pt"]
    assert_survives_preemption(
        ddp_group, lambda folder: job(folder, lambda: subprocess.run(command, check=True))
    )
