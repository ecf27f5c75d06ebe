"""How long a large timeline takes to write, and to open in a browser."""

import random
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))


def large_pages(folder, rounds):
    from timelines import browser, rows_for

    from pytest_ddp._timeline.drawing import render_page

    loops = {
        "a loop": list(range(1, 26)) * 128,
        "no repeat": random.Random(0).choices(range(1, 500), k=3200),
    }
    with browser() as opened:
        for name, lines in loops.items():
            start, path = time.perf_counter(), folder / "page.html"
            rows = rows_for([lines[:-1], *[lines] * 31], [(1, len(lines))])
            path.write_text(render_page("test", "headline", "", rows, 0))
            written, tab = time.perf_counter(), opened.new_page()
            tab.goto(path.as_uri())
            tab.wait_for_selector(".cell.marked")
            size, shown = path.stat().st_size / 1e6, time.perf_counter() - written
            print(f"32 ranks, 102,400 events, {name}: {size:.1f} MB", end="; ")
            print(f"written in {written - start:.1f} s, and opened in {shown:.1f} s")
