"""A failure's last events in its report, and its page in a real browser."""

import random
import re
from pathlib import Path

import pytest
from timelines import CHROMIUM, browser, rows_for

from pytest_ddp._timeline.drawing import render_page

pytestmark = pytest.mark.slow
MARKUP = "</script><img src=x onerror=\"document.title='run'\">$data"


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("timelines").run("--ddp-strict", "--ddp-timeline=pages")


def page_of(run, name):
    (result,) = (one for key, one in run.results.items() if key.startswith(f"test_{name}"))
    return Path(re.search(r"Timeline: (.*?\.html)", result.text)[1])


@pytest.fixture(scope="module")
def look_at():
    if CHROMIUM is None:
        pytest.skip("no Chromium is installed")
    problems = []

    def look_at(path):
        tab = opened.new_page(viewport={"width": 1280, "height": 640})
        tab.on("pageerror", problems.append)
        tab.on("request", lambda request: request.url == path.as_uri() or problems.append(request))
        tab.goto(path.as_uri())
        return tab

    with browser() as opened:
        yield look_at
    assert not problems


def marks_in_view(tab):
    """Return the first line of each marked or missing cell that is wholly in view."""
    view, found = tab.locator("#view").bounding_box(), []
    for cell in tab.locator(".row.marked .cell").all():
        box = cell.bounding_box()
        sides = ("x", "width"), ("y", "height")
        if all(0 <= box[at] - view[at] <= view[size] - box[size] for at, size in sides):
            found.append(cell.inner_text().splitlines()[0])
    return found


def test_each_failure_has_a_page_and_a_pass_has_none(run):
    names = [
        key.partition("[")[0][5:] for key, one in run.results.items() if one.outcome == "failed"
    ]
    pages = {page_of(run, name) for name in names}
    assert len(pages) == 8
    assert set(page_of(run, "race").parent.iterdir()) == pages


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "deadlock",
            ["optimizer step 40", r"> all_reduce \(SUM\).*never makes this call"],
        ),
        ("race", ["> reads best.pt", "> FileNotFoundError", "> creates best.pt"]),
        ("overflow", ["injected inf", "waits for all_reduce", r"> assert tensor\(False\)"]),
        ("driven", [r"> all_reduce \(SUM\).*> all_reduce \(MAX\)"]),
        ("script", ["finished", r"never makes this call\) +> barrier \(line 3\)"]),
    ],
)
def test_the_report_shows_the_last_events(run, name, lines):
    events = run[f"test_{name}"].text.partition("the ranks' last events")[2]
    assert re.search(r"[\s\S]*".join(lines), events), events


def test_the_option_changes_no_verdict_and_says_what_it_lacks(project):
    project.write(
        "test_it.py",
        """
        import os, pickle, pytest, torch, torch.distributed as dist

        EARLY = open

        def test_pickling(ddp):
            assert pickle.loads(pickle.dumps([open, EARLY, os.stat])) == [open, EARLY, os.stat]

        def test_both_send(ddp):
            dist.send(torch.ones(1), 1 - ddp.rank)

        @pytest.mark.ddp(check_collectives=False)
        def test_unchecked():
            assert False
        """,
    )
    run = project.run("--ddp-timeline=pages")
    run.expect("test_pickling", "passed")
    assert run["test_both_send"].text.count("(no matching recv)") == 2
    run.expect("test_unchecked", "failed", "No events were recorded")


def test_without_the_option_and_under_xdist(project):
    project.write(
        "test_it.py", "import torch\ndef test_it(ddp): ddp.rank or torch.distributed.barrier()"
    )
    assert "Timeline:" not in project.run().expect("test_it", "failed", "> barrier (line 2)").text
    project.write("pytest.ini", "[pytest]\nddp_timeline = my pages")
    assert page_of(project.run("-n1"), "it").parent == project.path / "my pages"
    project.write("test_it.py", "def test_it(ddp): pass")
    project.run().expect_all_passed()
    assert not list((project.path / "my pages").iterdir())
    run = project.run("--ddp-timeline=test_it.py/pages")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "--ddp-timeline must be a folder that can be written to" in run.output


def test_a_deadlock_opens_at_the_missing_call_with_the_loop_folded(run, look_at):
    tab = look_at(page_of(run, "deadlock"))
    assert marks_in_view(tab) == ["all_reduce (SUM)"] * 2 + ["never makes this call"]
    assert "dist.all_reduce(loss.detach())" in tab.inner_text("#selected")
    tab.keyboard.press("ArrowUp")
    assert "optimizer step 40" in tab.inner_text("#selected")
    tab.locator(".cell", has_text="DDP backward").last.click()
    assert re.search(r"(?s)loss.backward\(\).*float32\[5\]", tab.inner_text("#selected"))
    tab.click("#to-start")
    folded = tab.locator("#rows").bounding_box()["height"]
    tab.get_by_text(re.compile(r"3 rows come 3\d times")).click()
    assert tab.locator("#rows").bounding_box()["height"] > 5 * folded


def test_a_race_and_a_pipeline(run, look_at):
    first, error, second = marks_in_view(look_at(page_of(run, "race")))
    assert (first, error[:17], second) == ("reads best.pt", "FileNotFoundError", "creates best.pt")
    tab = look_at(page_of(run, "pipeline"))
    assert any(text.startswith("no matching") for text in marks_in_view(tab))
    assert tab.locator(".join.leftwards").count()


def test_the_users_text_stays_text(run, look_at):
    tab = look_at(page_of(run, "markup"))
    assert MARKUP in tab.inner_text("#headline")
    assert "opens <b>1" in tab.inner_text("#rows")
    assert (tab.locator("img").count(), tab.title().endswith("timeline")) == (0, True)


def test_many_ranks_and_events_with_no_repeat(tmp_path, look_at):
    lines = random.Random(0).choices(range(1, 500), k=3200)
    rows = rows_for([lines[: -1 if rank == 27 else None] for rank in range(32)], [(0, 3200)])
    (path := tmp_path / "large.html").write_text(render_page("test", "headline", "", rows, 0))
    tab = look_at(path)
    assert "never makes this call" in marks_in_view(tab)
    assert tab.locator(".cell").count() < 1000
