"""Made-up recordings, and a browser to look at their pages."""

import shutil
from contextlib import contextmanager

from pytest_ddp._common.stacks import Frame
from pytest_ddp._rules.recording import Collector, Ending, Recording
from pytest_ddp._timeline.lanes import lanes_of
from pytest_ddp._timeline.rows import rows_of
from pytest_ddp.trace.calls import DEFAULT_GROUP, Call, GroupId
from pytest_ddp.trace.events import CallBegan

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
_QUIET = ("background-networking", "component-update", "quic", "sync")


def rows_for(lines_by_rank, blamed=(), is_full=True):
    """Let each rank call all_reduce from these lines in turn, and lay the calls out."""
    size = len(lines_by_rank)
    log, calls = Collector.for_timeline(size, is_for_page=is_full), {}
    group = GroupId(DEFAULT_GROUP, 0, tuple(range(size)))
    for rank, lines in enumerate(lines_by_rank):
        for line in lines:
            calls.setdefault(line, Call("all_reduce", group, site=Frame("train.py", line, "main")))
        list(log.tap(rank, (CallBegan(n, 0, n, calls[line]) for n, line in enumerate(lines, 1))))
    endings = dict.fromkeys(range(size), Ending("finished", "finished", None, 0.0, False))
    recording = Recording(log.copy(), endings, set(blamed), has_failed=True)
    return rows_of(lanes_of(recording), are_whole=not any(log.dropped))


@contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        arguments = [
            *(f"--disable-{name}" for name in _QUIET),
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        launched = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        try:
            yield launched
        finally:
            launched.close()
