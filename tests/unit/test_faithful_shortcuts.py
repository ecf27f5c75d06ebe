"""What saves time must change nothing that a job can see."""

import json
import os
from contextlib import closing
from types import SimpleNamespace

from pytest_ddp._cli.changes import Changes
from pytest_ddp._cli.file_log import Log, stamp
from pytest_ddp._common import disks
from pytest_ddp._compat import file_calls
from pytest_ddp._rules.dependence import Dependence


def test_a_copy_keeps_which_checkpoint_is_newest_by_ctime(tmp_path):
    (root := tmp_path / "root").mkdir()
    names, latest = ["c.pt", "a", "e.pt", "b.pt", "f", "d.pt"], 0
    for path in (root / name for name in names):
        path.touch() if path.suffix else path.mkdir()
        for _ in range(1_000_000):
            os.utime(path)
            if path.stat().st_ctime_ns > latest:
                break
        latest = path.stat().st_ctime_ns
    disks.copy_tree(root, copy := tmp_path / "copy")
    times = [(copy / name).stat().st_ctime_ns for name in names]
    assert times == sorted(set(times))
    assert all((copy / n).stat().st_mtime_ns == (root / n).stat().st_mtime_ns for n in names)


def test_undoing_half_a_line_keeps_what_another_rank_has_appended(tmp_path):
    with (log := tmp_path / "log").open("ab", 0) as own, log.open("ab", 0) as other:
        own.write(b"first\n")
        undo = file_calls._undoably(own.fileno(), lambda: own.write(b"ow"))
        other.write(b"other\n")
        undo()
        own.write(b"own\n")
    assert log.read_bytes() == b"first\nother\nown\n"


def test_undoing_half_a_shard_keeps_another_ranks_part_of_the_file(tmp_path):
    with (path := tmp_path / "shards").open("wb", 0) as own, path.open("r+b", 0) as other:
        undo = file_calls._undoably(own.fileno(), lambda: own.write(b"00"))
        other.seek(4)
        other.write(b"1111")
        undo()
        own.write(b"0000")
    assert path.read_bytes() == b"00001111"


def test_the_contents_of_a_file_matter_if_a_resume_appends_to_it_and_renames_it():
    accesses = [
        SimpleNamespace(kind="append", path="/job/log", source=""),
        SimpleNamespace(kind="append", path="/job/tmp", source=""),
        SimpleNamespace(kind="rename", path="/job/last.pt", source="/job/tmp"),
    ]
    dependence = Dependence([])
    dependence.learn_from(SimpleNamespace(ranks=[SimpleNamespace(events_of=lambda _: accesses)]))
    assert dependence.can_tell_apart({("", "/job/tmp"): "a"}, {("", "/job/tmp"): "b"})
    assert not dependence.can_tell_apart({("", "/job/log"): "a"}, {("", "/job/log"): "b"})


def test_watch_sees_a_change_to_a_file_that_a_link_leads_to(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (config := tmp_path / "config.yaml").write_text("old")
    (link := project / "config.yaml").symlink_to(config)
    (log := tmp_path / "log").write_text(json.dumps(["read", str(link), stamp(str(link))]))
    monkeypatch.chdir(project)
    with closing(Changes()) as changes:
        changes.during(Log.load(str(log)))
        assert str(config) not in changes.poll()
        config.write_text("newer")
        assert str(config) in changes.poll()
