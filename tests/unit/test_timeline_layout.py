"""Joining lanes into rows, and folding the rows, with no process."""

import pytest
from timelines import rows_for

from pytest_ddp._rules.recording import Collector, Recording
from pytest_ddp._timeline import plugin
from pytest_ddp._timeline.drawing import last_events
from pytest_ddp._timeline.lanes import lanes_of
from pytest_ddp._timeline.rows import Fold, folds_in
from pytest_ddp.trace.events import OptimizerStepped, RequestEnded


def test_calls_still_meet_once_the_earliest_are_dropped():
    rows = rows_for([[1] * 1000 + [2], [1] * 1000, [1] * 401], [(0, 1001)], is_full=False)
    (marked,) = (row for row in rows if row.is_marked)
    assert ([item.rank for item in marked.items], marked.missing) == ([0], (1, 2))
    assert len(rows) < 1000


def test_the_longest_repeat_is_folded_and_a_marked_row_never():
    lap = [1, 1, 1, 2, 3]
    assert folds_in(rows_for([[9, *lap * 10]] * 2)) == [Fold(1, 5, 10)]
    assert folds_in(rows_for([[1] * 9] * 2, [(1, 5)])) == [Fold(0, 1, 4), Fold(5, 1, 4)]
    assert folds_in(rows_for([list(range(50))] * 2)) == []


def test_ranks_that_did_the_same_share_a_column():
    rows = rows_for([[1, 1, 1, 2]] * 7 + [[1, 1, 1]], [(0, 4)])
    assert last_events(rows).splitlines() == [
        "  ranks 0-6              rank 7",
        "  all_reduce (line 1)    all_reduce (line 1)      3 times",
        "                         finished",
        "> all_reduce (line 2)    (never makes this call)",
        "  finished",
    ]


def test_a_step_that_two_optimizers_share_has_one_row():
    log = Collector.for_timeline(1, is_for_page=False)
    updates = [OptimizerStepped(1, n, False, f"gan.py:{line}") for n in (1, 2) for line in (5, 9)]
    list(log.tap(0, [*updates, RequestEnded(2), OptimizerStepped(3, 2, False, "gan.py:20")]))
    (lane,) = lanes_of(Recording(log, {}, set(), True)).values()
    shown = [(item.note, item.description.place) for item in lane]
    assert shown == [("1", "gan.py:9"), ("2", "gan.py:9"), ("2", "gan.py:20")]


def test_only_a_page_is_replaced_or_removed(tmp_path):
    ours, theirs, link = (tmp_path / f"{name}.html" for name in ("ours", "theirs", "link"))
    report = pytest.TestReport("test_it", ("", 0, ""), {}, "failed", "it failed", "call")
    theirs.write_text("notes")
    link.symlink_to(theirs)
    for path in (ours, ours, theirs, link):
        plugin._add_timeline(report, Recording(Collector(0), {}, set(), True), path)
    assert "it failed" in ours.read_text()
    for path in (ours, theirs, link):
        plugin._remove_page(path)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {
        theirs: "notes",
        link: "notes",
    }
