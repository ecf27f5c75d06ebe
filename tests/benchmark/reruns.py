"""The cost of the features that run a test or a job many times."""

import statistics

from common import OURS, marked, run, write
from harnesses import TORCHRUN

NOTHING_TO_EXPLORE = """
@pytest.mark.parametrize("number", range(51))
def test_step(ddp, number):
    step()
"""
CLOCK = """
import time

def pytest_runtest_logfinish():
    print("\\nCLOCK", time.perf_counter())
"""
NO_SEPARATE_RUN = """
from pytest_ddp._explore import plugin

plugin._TestRepeats._plan = lambda self, run: plugin.plan_orders(run)
"""
SIX_STEPS = """
import os, sys
from pathlib import Path
import torch
import torch.distributed as dist

def job(folder):
    torch.manual_seed(0)
    model, done = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if (folder / "last.pt").exists():
        weights, moments, done = torch.load(folder / "last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, 7):
        optimizer.zero_grad()
        model(torch.full((2, 4), step / 10 + dist.get_rank())).square().mean().backward()
        optimizer.step()
        if step % 2 == 0:
            if dist.get_rank() == 0:
                torch.save((model.state_dict(), optimizer.state_dict(), step), folder / "last.part")
                os.replace(folder / "last.part", folder / "last.pt")
            dist.barrier()

if __name__ == "__main__":
    dist.init_process_group("gloo")
    job(Path(sys.argv[1]))
    dist.destroy_process_group()
"""
PREEMPTING = """
import time
import six_steps
from pytest_ddp.checks import assert_survives_preemption

@pytest.mark.parametrize("job", [six_steps.job, ["six_steps.py", "{folder}"]])
def test_job(ddp_group, job):
    start = time.perf_counter()
    assert_survives_preemption(ddp_group, job)
    print("TOOK", time.perf_counter() - start)
"""


def exploring(folder, rounds):
    """The first test pays for the start of the separate interpreters, and so is left out."""
    (folder / "conftest.py").write_text(CLOCK)
    (folder / "no_separate_run.py").write_text(NO_SEPARATE_RUN)
    command = [*OURS, "-s", write(folder, "it", NOTHING_TO_EXPLORE)]
    ways = {
        "not explored": [],
        "explored, but for the separate run (target 3)": ["--ddp-explore", "-pno_separate_run"],
        "explored": ["--ddp-explore"],
    }
    times = {name: [] for name in ways}
    for _ in range(rounds):
        for name, options in ways.items():
            (first,), *_, (last,) = marked(run(folder, [*command, *options])[1], "CLOCK")
            times[name].append((last - first) / 50)
    plain = statistics.median(times["not explored"])
    for name, own in times.items():
        each = statistics.median(own)
        print(f"a test, {name}: {each * 1000:.1f} ms; ratio {each / plain:.2f}")


def preemption(folder, rounds):
    (folder / "six_steps.py").write_text(SIX_STEPS)
    launches, checks = [], []
    for number in range(rounds):
        (own := folder / f"run{number}").mkdir()
        launches.append(run(folder, [*TORCHRUN, "six_steps.py", own])[0])
        output = run(folder, [*OURS, "-s", write(folder, "it", PREEMPTING)])[1]
        checks.append([row[0] for row in marked(output, "TOOK")])
    launch = statistics.median(launches)
    print(f"one launch by torchrun: {launch:.1f} s")
    for name, times in zip(("a function", "a script"), zip(*checks, strict=True), strict=True):
        took = statistics.median(times)
        print(f"the check of {name}: {took:.1f} s, or {took / launch:.2f} launches (target 3)")
