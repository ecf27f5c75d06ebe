"""What a `Job` takes, and how a run finds its checkpoint, its files and its first step."""

import os
from pathlib import Path

import pytest

from pytest_ddp import Job
from pytest_ddp._common import disks
from pytest_ddp._probe.last_step import Mark, steps_before
from pytest_ddp._pytest.job_files import mirror_written, newest_match
from pytest_ddp._pytest.placeholders import with_world_size
from pytest_ddp._sandbox.view import FileView


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--batch-size={8/world_size}", "--batch-size=2"),
        ('{"ranks": {world_size}, "batch": {16 // world_size}}', '{"ranks": 4, "batch": 4}'),
        ("lr=${world_size} +tags={a:1} {} {0/size}", "lr=${world_size} +tags={a:1} {} {0/size}"),
    ],
)
def test_the_world_size_in_an_argument(text, expected):
    assert with_world_size(text, 4) == expected


def test_a_total_that_does_not_divide():
    with pytest.raises(ValueError, match=r"\{8/world_size\} in '-b.*' is no whole number .* 3"):
        with_world_size("-b{8/world_size}", 3)


@pytest.mark.parametrize(
    ("command", "arguments", "text"),
    [
        (["train.py"], {"steps": 0}, "steps must be a whole number"),
        (["train.py"], {"steps": True}, "steps must be a whole number"),
        (["train.py"], {"resume": "--resume"}, "resume must be a list"),
        (["train.py"], {"resume": ["--from={checkpoint}"]}, "needs a pattern"),
        (["train.py"], {"checkpoint": ["*.pt"]}, "checkpoint must be a path"),
        (["train.py"], {"environ": ["A=1"]}, "environ must map"),
        (["train.py", "{checkpoint}"], {"checkpoint": "*.pt"}, "move that to resume="),
        (print, {"resume": ["--resume"]}, "takes resume= for a script"),
    ],
)
def test_bad_arguments(command, arguments, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Job(command, **arguments)


def write(path, seconds):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.utime(path, (seconds, seconds))


def test_the_newest_checkpoint(tmp_path):
    for name, seconds in {"9/model.pt": 2, "10/model.pt": 2, "11/model.pt": 1}.items():
        write(tmp_path / f"step-{name}", seconds)
    assert newest_match("step-*", [tmp_path]) == "step-10"
    assert newest_match("**/*.pt", [tmp_path]) == "step-10/model.pt"
    assert newest_match("*.ckpt", [tmp_path, tmp_path / "absent"]) == ""


def test_only_what_a_run_has_written_is_mirrored(tmp_path):
    project, view = tmp_path.resolve() / "project", FileView(str(tmp_path / "view"))
    for name in ("train.py", "data/rows.txt", "runs/step-900.pt", "log.txt"):
        write(project / name, 1)
    view.create()
    view.open_up(str(project))
    view.copy_small_files(str(project / "data"))
    for name in ("runs/step-2.pt", "log.txt"):
        with view.changing(str(project / name), "contents") as on_disk:
            Path(on_disk).write_text("new")
    mirror_written(Path(view.tree + str(project)), project, tmp_path / "mirror")
    assert disks.listing(tmp_path / "mirror") == ["log.txt (3 bytes)", "runs/step-2.pt (3 bytes)"]


def marks(*sums, rate=0.1):
    return [Mark([own, 0, 0], [rate, 0]) for own in sums]


@pytest.mark.parametrize(
    ("resumed", "done"),
    [
        (marks(1, 10, rate=0), 0),
        (marks(1, 10), 1),  # The first step of a warm-up has left the weights alone.
        (marks(2, 30), 3),  # Rank 0's shard has not changed.
        (marks(22.001), 2),  # One rank holds both shards, which were saved with some rounding.
        (marks(12, 20, 12, 20), 3),  # Each has a replica.
        (marks(3, 10), 4),  # Rank 1 has not loaded its shard.
    ],
)
def test_where_a_run_has_resumed(resumed, done):
    first_run = [marks(1, 10, rate=0), marks(1, 10), marks(2, 20), marks(2, 30), marks(3, 40)]
    assert steps_before(resumed, first_run) == done
