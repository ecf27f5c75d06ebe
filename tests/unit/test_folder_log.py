"""Telling a rename within a folder from a move into it."""

import sys
from contextlib import closing

import pytest

from pytest_ddp._common.folder_log import FolderLog

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs inotify")


@pytest.mark.parametrize(
    ("staging", "kind"), [("job", "renamed"), ("job/new", "renamed"), ("tmp", "moved in")]
)
def test_where_a_file_has_come_from(tmp_path, staging, kind):
    (tmp_path / "job").mkdir()
    with closing(FolderLog(tmp_path / "job")) as log:
        (tmp_path / staging).mkdir(exist_ok=True)
        (tmp_path / staging / "part").write_text("weights")
        path = (tmp_path / staging / "part").rename(tmp_path / "job" / "last.pt")
    assert log.changes[-1] == (path, kind)


def test_a_new_folder_hides_no_move_from_a_watched_one(tmp_path):
    for name in ("job", "tmp"):
        (tmp_path / name).mkdir()
    with closing(FolderLog(tmp_path / "job")) as log:
        log.watch(tmp_path / "tmp")
        (tmp_path / "job" / "new").mkdir()
        (tmp_path / "tmp" / "part").write_text("weights")
        path = (tmp_path / "tmp" / "part").rename(tmp_path / "job" / "last.pt")
    assert log.changes == [(tmp_path / "job" / "new", "other"), (path, "moved in")]
